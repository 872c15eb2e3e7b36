# Streams tar shards from the folder, glob, brace pattern or URL in data.path.
source: webdataset
