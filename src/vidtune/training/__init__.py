"""The training loop and its parts. Start with `trainer.py`; `jobs/train.py` builds the parts and hands them to it."""
