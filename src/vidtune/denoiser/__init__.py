"""Builds the network that is trained, and the batches that it is trained on."""
