"""Finds clips that are copies of each other, such as a re-encoded, resized or brightened one, by perceptual hashes."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

_PARTS = 4
_SIDE = 16
_FREQUENCIES = 8
_BITS = _PARTS * _FREQUENCIES**2
# Unrelated clips differ in about half of their bits.
_MAX_DIFFERING_BITS = 48
# The rows are the lowest cosines of the discrete cosine transform.
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
_ORDERS = 48
_NEIGHBORS = 16


def perceptual_hash(gray: np.ndarray) -> str | None:
    """Hash a clip's brightness [frames, height, width] to hexadecimal digits, or return None if it is blank.

    Each quarter of the clip gives the 64-bit DCT hash of its mean frame, so the frame rate does not matter.
    """
    if gray.std(axis=(1, 2)).mean() < 2:
        return None
    bits = []
    for part in np.array_split(gray.repeat(_PARTS, axis=0) if len(gray) < _PARTS else gray, _PARTS):
        mean = Image.fromarray(part.mean(axis=0)).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        coefficients = _COSINES @ np.asarray(mean) @ _COSINES.T
        bits.append(coefficients > np.median(coefficients))
    return np.packbits(bits).tobytes().hex()


def similar_pairs(hashes: Sequence[str]) -> list[tuple[int, int]]:
    """Return pairs of indices, the lower first, of hashes that differ in few bits.

    The hashes are sorted by many random choices of their bits, and each is compared with its neighbors in each order.
    That takes n log n time. It can miss a pair near the limit in a large set, and links a crowd of copies by a chain.
    """
    packed = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, _BITS // 8)
    bits, words = np.unpackbits(packed, axis=1), packed.view(np.uint64)
    random = np.random.default_rng(0)
    pairs: set[tuple[int, int]] = set()
    for _ in range(_ORDERS):
        chosen = np.packbits(bits[:, random.choice(_BITS, 32, replace=False)], axis=1)
        order = np.argsort(np.ascontiguousarray(chosen).view(">u4")[:, 0], kind="stable")
        ordered = words[order]
        for gap in range(1, min(_NEIGHBORS + 1, len(order))):
            distances = np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(axis=1)
            near = np.flatnonzero(distances <= _MAX_DIFFERING_BITS)
            lower, higher = np.sort([order[near], order[near + gap]], axis=0).tolist()
            pairs.update(zip(lower, higher, strict=True))
    return sorted(pairs)


def connected_groups(links: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Return, for each number in `links`, the lowest of all the numbers to which some chain of links leads."""
    parents: dict[int, int] = {}

    def root(number: int) -> int:
        while (parent := parents.setdefault(number, number)) != number:
            parents[number] = parents[parent]
            number = parent
        return number

    for link in links:
        lower, higher = sorted(map(root, link))
        parents[higher] = lower
    return {number: root(number) for number in parents}
