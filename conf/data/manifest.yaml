# The clips that the CSV, JSON, JSONL, Parquet or videos.txt file at data.path lists.
source: manifest
