"""Reads runs, ranks them by held-out loss, and shows the outcome as a table or a page. It needs no torch."""
