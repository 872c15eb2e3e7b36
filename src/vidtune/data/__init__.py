"""Datasets: how a file on disk becomes an item of a batch. Nothing in this package names a model.

A clip goes through these steps, in this order:

1. **Listing.** `sources` reads a folder, a manifest or WebVid's tables, and gives one `DatasetEntry` (a file or a span
   of one, with its captions) for each clip. It opens no video. For tar shards it only finds their addresses, and
   `streams.tar` makes the entries while the tar shards are read.
2. **Probing.** `items.Prober` hashes the file, measures it with `video.probe`, finds the clip's frames with `spans`,
   and asks `buckets` for the clip size (frames, height, width) to train it at. The entry becomes a `DatasetItem`, or is
   skipped with a reason. `holdout` decides which clips are held out for validation. `ranks` divides the probing among
   a job's ranks.
3. **Ordering.** `order.Order` shuffles the items of a `map_dataset.MapDataset` into global batches, and
   `streams.dataset.StreamOrder` does the same for a `StreamingDataset` of tar shards. Each position of each batch gets
   a *draw*, which is a `SampleSpec`: an item, the window of frames to cut from it, and a caption. The draws follow from
   the seed, and never from the hardware.
4. **Encoding.** `store.SampleStore` turns a draw into tensors: latents, text embeddings and conditions. It finds them
   in the `cache` or in an encoded shard (`streams.encoded`). Failing that, it decodes the window with `video.read` and
   runs the model's frozen encoders.

`vidtune.training` then adds noise to those tensors, and collates the samples of one bucket into a micro-batch.

A clip may have *named inputs*, such as a control video or a mask. Listing finds their files, probing lines them up with
the clip in `inputs`, and encoding decodes them with the same window.

`datasets.Datasets` is the place to start reading: it opens all the datasets that a config names. `contact_sheet` draws
the picture that `vidtune data` saves, `clip_warnings` finds cuts, enlarging and unused footage, and `fingerprint` tells
whether a dataset has changed.
"""
