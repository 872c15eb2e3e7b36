"""The run folder and the files in it. Nothing in this package imports torch.

- `folder` has `Run`, which knows the folder's layout, and the functions that lock, start and resume a run.
- `records` reads and writes the held-out losses, the index of sample videos and a sweep's `job.json`.
- `versions` has the version of every stored format, and the migrations from older versions.
"""
