# metrics.jsonl in the run folder.
name: local
