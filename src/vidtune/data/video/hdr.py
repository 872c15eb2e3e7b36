"""Turns PQ and HLG pictures (ITU-R BT.2100) into ordinary BT.709 ones.

FFmpeg's scaler can do this too, but takes seconds to set up and shifts mid-tones visibly.
"""

from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_WHITE_NITS = 203  # Where BT.2408 puts paper white.
_HLG_PEAK_NITS = 1000
_KNEE = 0.75  # Light up to this share of white is kept as it is; the rest of the range holds the highlights.
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_sdr(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts uint16 HDR RGB to uint8 RGB."""
    light = (_pq_table() if transfer == ColorTrc.SMPTE2084 else _hlg_table())[pixels]
    if primaries != ColorPrimaries.BT709:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    return (255 * _roll_off(light) ** (1 / 2.4) + 0.5).astype(np.uint8)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Eases highlights into [0, 1], scaling a pixel's channels together so that its hue stays."""
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess, room = peak - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


@cache
def _pq_table() -> np.ndarray:
    """Displayed light, relative to white, for each 16-bit code."""
    power = np.linspace(0, 1, 2**16) ** (32 / 2523)
    nits = 10000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _hlg_table() -> np.ndarray:
    """The same for HLG. Like zimg, it applies the display gamma to each channel where BT.2100 uses luminance."""
    code = np.linspace(0, 1, 2**16)
    bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
    nits = _HLG_PEAK_NITS * np.where(code <= 0.5, code**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS).astype(np.float32)
