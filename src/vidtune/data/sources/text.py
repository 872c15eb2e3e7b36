"""The decoder of captions and manifests."""

from vidtune.utils.text import Decoder

__all__ = ["Decoder"]
