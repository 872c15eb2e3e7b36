"""Held-out loss and sample videos. Nothing here changes what a run learns."""
