"""The network that is trained: which parts train, how it is built and made fast, and the batches that it is given."""
