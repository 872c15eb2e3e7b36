# Reads the clips that are listed in the CSV, JSON, JSONL, Parquet or videos.txt file at data.path.
source: manifest
