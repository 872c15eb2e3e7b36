"""EasyAnimate V3, the one family whose networks diffusers does not have."""
