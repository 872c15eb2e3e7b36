# Logs only to metrics.jsonl in the run folder.
name: local
