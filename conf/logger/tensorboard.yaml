# Event files in the run folder's tensorboard/.
name: tensorboard
