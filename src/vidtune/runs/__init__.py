"""The run folder and the records in it. Nothing here imports torch."""
