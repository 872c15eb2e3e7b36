"""Decides which denoiser each LoRA at a path is for, where the path may be the folder of one LoRA for each expert."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from vidtune.errors import UserError
from vidtune.loading.expert_files import expert_name, has_experts, named_expert, pair_in
from vidtune.loading.loras.reader import LoraFile


def open_loras(
    path: Path,
    components: Collection[str],
    default: Sequence[str],
    alpha: float | None = None,
    alpha_setting: str = "alpha",
) -> dict[str, LoraFile]:
    """Open a LoRA or a pair of them, and return the file that changes each component.

    In a pipeline with two experts, a file goes to the expert that its keys or its metadata name. Its own name counts
    if it is one of a pair in the folder `path`, or if `default` leaves the choice open.

    Args:
        path: A LoRA's file or folder, or the folder of a pair.
        components: The names of the pipeline's components.
        default: The denoisers that get a file which names none.
        alpha: The alpha of the layers that record none.
        alpha_setting: How the user gives `alpha`, for messages.
    """
    open_file = functools.partial(LoraFile, alpha=alpha, alpha_setting=alpha_setting)
    if has_experts(components) and (pair := pair_in(path)):
        files = [open_file(file, component) for component, file in pair.items()]
        for component, file in zip(pair, files, strict=True):
            require_expert(file, component)
    else:
        files = [first := open_file(path, default[0])]
        if has_experts(components) and not first.names_experts:
            named = named_expert(path) if len(default) > 1 else None
            denoisers = [expert] if (expert := first.recorded_expert or named) else default
            files = [first if name == default[0] else open_file(path, name) for name in denoisers]

    by_component: dict[str, LoraFile] = {}
    for file in files:
        file.require_components(components)
        for component in file.components:
            other = by_component.setdefault(component, file)
            if other.path != file.path:
                raise UserError(f"{other.path} and {file.path.name} both change the {component}. Give one of them.")
    return by_component


def require_expert(file: LoraFile, component: str) -> None:
    """Refuse a file that is named after the expert `component`, and whose metadata says that it is the other's."""
    if file.recorded_expert not in (None, component):
        raise UserError(
            f"{file.path} was trained for the {expert_name(str(file.recorded_expert))} expert, by its metadata, and is "
            f"named after the {expert_name(component)} one. Rename it."
        )
