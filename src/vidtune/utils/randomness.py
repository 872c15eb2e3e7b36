"""Keyed randomness: a draw follows from what it is for, never from the draws before it."""

import hashlib
import json

import torch


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(key).encode(), digest_size=8).digest()) >> 1


def chance(*key: object) -> float:
    """Uniform on (0, 1), both ends excluded."""
    return ((seed_for(*key) >> 11) + 0.5) / 2**52


def generator(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """On the CPU by default, where it gives the same numbers whatever device trains."""
    return torch.Generator(device).manual_seed(seed_for(*key))
