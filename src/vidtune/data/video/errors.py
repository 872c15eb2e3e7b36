"""The one way in which reading a video fails."""


class UnusableVideo(Exception):
    """A file cannot be read as video. The message is the reason, worded to follow the file's name."""
