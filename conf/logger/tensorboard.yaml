# Also writes TensorBoard event files to tensorboard/ in the run folder.
name: tensorboard
