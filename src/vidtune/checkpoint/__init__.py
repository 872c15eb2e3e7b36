"""Saves the state of a run, and resumes from it under any strategy and on any number of GPUs.

`Trainer.save_validate_or_stop` decides when to save. `checkpointer.py` manages a run's checkpoints, `writer.py` writes
one in the background, `state.py` converts between local shards and whole tensors, and `format.py` defines the files.
`resume.py` checks that a job has the model and the data that its checkpoint was trained with.
"""
