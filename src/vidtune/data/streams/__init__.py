"""Streaming datasets: tar shards in the WebDataset layout, which are read front to back as training goes.

`tar` reads the samples of one tar shard, from disk or over HTTP, and `dataset` shuffles them into global batches.
`encoded` is the format of encoded shards, which are tar shards that hold latents and embeddings in place of videos.
`shard_writer` encodes a whole dataset into them.
"""
