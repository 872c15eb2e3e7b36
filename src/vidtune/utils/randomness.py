"""Keyed randomness: each random draw is seeded by a key that says what it is for.

A key is a sequence of JSON values, such as `(seed, step, position, "noise")`. A draw never depends on the draws before
it, so it is the same after a resume and at any world size. Changing a key, even its wording, changes seeded runs.
"""

import hashlib
import json

import torch


def seed_for(*key: object) -> int:
    """Hash a key to a 63-bit seed, which is the same in every process."""
    digest = hashlib.blake2b(json.dumps(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def uniform(*key: object) -> float:
    """Return the key's uniform random number between 0 and 1, both ends excluded."""
    # The seed's top 52 bits choose one of 2**52 equal intervals, and this is its midpoint.
    return ((seed_for(*key) >> 11) + 0.5) / 2**52


def generator(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator seeded by the key. On the CPU it gives the same numbers whichever device trains."""
    return torch.Generator(device).manual_seed(seed_for(*key))
