"""Tells which of Wan 2.2's experts a file is for. The two have the same keys and shapes, so the tensors cannot.

vidtune records the expert in a file's metadata. Other programs put `high_noise` or `low_noise` in the file's name.
Every function here that returns an expert returns its component, such as `transformer_2`.
"""

import re
from collections.abc import Collection
from pathlib import Path

from vidtune.loading.layouts.wan import EXPERTS
from vidtune.loading.weight_files import WeightFile, weight_sources

_METADATA_KEY = "expert"
# Published files spell it as in `low_noise`, `low-noise` and `LowNoise`. A word such as `slow_noise` is no match.
_IN_NAME = re.compile(r"(?:(?<![a-z])(?:high|low)|High|Low|HIGH|LOW)(?=[-_ ]?(?i:noise))")


def has_experts(components: Collection[str]) -> bool:
    """Return whether a pipeline with these components has two experts."""
    return all(component in components for component in EXPERTS.values())


def expert_name(component: str) -> str:
    """Return what users call the expert that is this component, such as `low_noise`."""
    return {component: name for name, component in EXPERTS.items()}[component]


def expert_metadata(component: str, components: Collection[str]) -> dict[str, str]:
    """Return the metadata that marks a file as one expert's. It is empty unless the pipeline has two."""
    return {_METADATA_KEY: expert_name(component)} if has_experts(components) else {}


def file_for_expert(file: str, expert: str | None) -> str:
    """Put an expert's name, such as `low_noise`, before the suffix of a file's name. None leaves the name as it is."""
    stem, _, suffix = file.rpartition(".")
    return f"{stem}_{expert}.{suffix}" if expert else file


def recorded_expert(file: WeightFile) -> str | None:
    """Return the expert that the file's metadata names, if it does."""
    return EXPERTS.get(file.metadata.get(_METADATA_KEY, ""))


def named_expert(path: Path) -> str | None:
    """Return the expert in a file's name, if there is one. Of several the last counts, since a run's name is first."""
    words = _IN_NAME.findall(path.name)
    return EXPERTS[f"{words[-1].lower()}_noise"] if words else None


def pair_in(folder: Path) -> dict[str, Path]:
    """Return the file of each expert, if a folder holds one that is named after each and no other weights."""
    files = weight_sources(folder) if folder.is_dir() else []
    by_expert = {named_expert(file): file for file in files}
    if len(files) != len(EXPERTS) or not all(component in by_expert for component in EXPERTS.values()):
        return {}
    return {component: by_expert[component] for component in EXPERTS.values()}


def pair_of(file: Path) -> dict[str, Path]:
    """Return the file of each expert, if one lies beside `file` whose name differs from it only in the expert."""

    def without_expert(path: Path) -> str | None:
        matches = list(_IN_NAME.finditer(path.name))
        return path.name[: matches[-1].start()] + path.name[matches[-1].end() :] if matches else None

    if not file.is_file() or named_expert(file) is None:
        return {}
    alike = {named_expert(path): path for path in file.parent.iterdir() if without_expert(path) == without_expert(file)}
    return {component: alike[component] for component in EXPERTS.values()} if len(alike) == len(EXPERTS) else {}
