"""The loop and what it keeps. Nothing here names a model or a backend."""
