"""Turns a picture of a mask into its values, in whichever of the usual ways a tool has saved it.

This happens at the picture's own size, since scaling would blur the labels and colors that tell the ways apart.
"""

import numpy as np
from PIL import Image

# A gray picture with no value above this holds the numbers of objects, as a 0/1 array that was saved as it is does.
_LARGEST_LABEL = 15
# Compression moves black and white by up to this much. So does a video whose range of levels is tagged wrongly.
_NOISE = 31
# A pixel whose channels differ by more than this has a color. The darkest color of DAVIS's palette has 64.
_COLOR = 48


def mask_of_image(image: Image.Image, lossy: bool) -> Image.Image:
    """Return the mask in an image of any mode as a gray image. `lossy` says whether its format changes values."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image, np.float32))
        # Wider numbers may hold shares of 1, labels or 8-bit values as well as the whole 16 bits.
        scale = 255 if image.mode == "F" and values.max() <= 1 else 1 / 257 if values.max() > 255 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    return Image.fromarray(mask_of_pixels(np.asarray(image.convert("RGBA")), lossy))


def mask_of_pixels(rgba: np.ndarray, lossy: bool) -> np.ndarray:
    """Return the mask in uint8 RGBA [H, W, 4] as uint8 [H, W], with 255 for white.

    In a picture with transparency the opaque part is white. In one with colors, every color but black is white.
    """
    red, green, blue, alpha = np.moveaxis(rgba, -1, 0)
    brightest = np.maximum(np.maximum(red, green), blue)
    if alpha.min() < 255 - _NOISE:
        is_drawn = _is_black_and_white(brightest[alpha > 127])
        mask = np.minimum(alpha, brightest) if is_drawn else alpha
    elif (brightest - np.minimum(np.minimum(red, green), blue)).max() > _COLOR:
        mask = np.where(brightest > _COLOR, 255, 0)
    elif not lossy and brightest.max() <= _LARGEST_LABEL:
        mask = np.where(brightest > 0, 255, 0)
    else:
        mask = brightest
    if lossy:
        mask = np.where(mask <= _NOISE, 0, np.where(mask >= 255 - _NOISE, 255, mask))
    return mask.astype(np.uint8)


def _is_black_and_white(values: np.ndarray) -> bool:
    """Return whether opaque pixels are themselves a mask, and not a cut-out subject or a stroke of one color."""
    black, white = np.count_nonzero(values <= _NOISE), np.count_nonzero(values >= 255 - _NOISE)
    return bool(black and white and black + white >= 0.95 * values.size)
