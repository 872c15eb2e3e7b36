# A local copy of WebVid, at data.path, else $WEBVID_ROOT, else ./data/webvid.
source: webvid
