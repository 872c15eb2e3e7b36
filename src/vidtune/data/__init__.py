"""From videos and captions to encoded samples. Nothing here names a model."""
