# Reads a local copy of WebVid from data.path, or else from $WEBVID_ROOT, or else from ./data/webvid.
source: webvid
