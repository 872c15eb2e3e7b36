"""Keeping tensors on the host until the device needs them."""
