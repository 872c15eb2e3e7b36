"""Finds a pipeline's components in a folder or a file that is not in diffusers' format, such as an original release.

Each file is assigned to the component whose keys and shapes it has, so no table of released file names is needed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from vidtune.errors import UserError
from vidtune.loading.component_files import folder_name, is_usable, match_component
from vidtune.loading.expert_files import has_experts, named_expert, recorded_expert
from vidtune.loading.layouts.identify import describe
from vidtune.loading.layouts.wan import EXPERTS
from vidtune.loading.parts import Parts
from vidtune.loading.tokenizer_files import holds_tokenizer
from vidtune.loading.weight_files import WeightFile, is_trainer_checkpoint, open_weights, weight_sources

# Where the releases of Wan, EasyAnimate and CogVideoX 1.5 keep the text encoder's tokenizer.
_TOKENIZER_FOLDERS = ("google/umt5-xxl", "tokenizer", "t5-v1_1-xxl")


def open_all_weights(path: Path) -> list[WeightFile]:
    """Open a file or a trainer's checkpoint, or else the weights in a folder and in each of its subfolders."""
    # A release may store its denoiser as DeepSpeed saved it, and is then told from a checkpoint by its VAE.
    if not path.is_dir() or (is_trainer_checkpoint(path) and not (path / "vae").is_dir()):
        return [open_weights(path)]
    subfolders = [folder for folder in sorted(path.glob("[!.]*")) if folder.is_dir()]
    sources = [folder for folder in subfolders if is_trainer_checkpoint(folder) or weight_sources(folder)]
    sources += weight_sources(path)
    if not sources:
        raise UserError(
            f"{path} has no model_index.json and no weights, so it is neither a pipeline in diffusers' format nor an "
            "original release.\nGive the folder that holds the model's files."
        )
    return [open_weights(source) for source in sources]


def find_tokenizer(path: Path) -> Path | None:
    """Return the tokenizer's folder in a release, or None if it has none."""
    return next((path / name for name in _TOKENIZER_FOLDERS if holds_tokenizer(path / name)), None)


def holds_any_model(files: Sequence[WeightFile], parts: Parts) -> bool:
    """Return whether one of the files holds one of the models of `parts`."""
    models = {name: parts.empty(name) for name in parts.names if parts.has_weights(name)}
    return any(is_usable(file, match_component(file, model, name)) for name, model in models.items() for file in files)


def assign_components(
    files: Sequence[WeightFile], parts: Parts, denoiser: str, skip: Collection[str] = ()
) -> dict[str, WeightFile]:
    """Return the file that holds each of the pipeline's models, for those that one does.

    A file that only resembles a model is returned too if none fits, so that `ComponentFiles` refuses it with the
    reason, rather than the model being downloaded in its place.

    Args:
        files: The files to choose from.
        parts: The pipeline.
        denoiser: The denoiser that trains. A file that could be either of two experts is taken for this one.
        skip: The components not to look for.

    Raises:
        UserError: Several files hold the same model.
    """
    assigned = {}
    labels = _expert_labels(files) if has_experts(parts.names) else {}
    # A lone file is taken for the expert that trains whatever its name is, so names count only if both are there.
    by_name = has_experts([str(named_expert(file.path)) for file in files])
    for name in parts.names:
        if name in skip or not parts.has_weights(name):
            continue
        model = parts.empty(name)
        fitting, similar = [], []
        for file in files:
            found = match_component(file, model, name)
            default = recorded_expert(file) or (by_name and named_expert(file.path)) or denoiser
            if name in labels.values() and name != _expert_of(file, found.prefix, labels, default):
                continue
            if is_usable(file, found):
                fitting.append(file)
            elif len(found.weights) > len(found.missing):
                similar.append(file)
        if len(fitting) > 1:
            raise UserError(
                f"{fitting[0].path.parent} holds the {name} several times: "
                f"{', '.join(file.path.name for file in fitting)}.\nChoose one with model.components.{name}=FILE."
            )
        if fitting or similar:
            assigned[name] = (fitting or similar)[0]
    return assigned


def notes_on_unused_files(files: Sequence[WeightFile], used: Iterable[WeightFile | Path]) -> list[str]:
    """Return a sentence for each of the files that no component is read from."""
    used_paths = {file.path for file in used if isinstance(file, WeightFile)}
    return [f"{file.path} is not used." for file in files if file.path not in used_paths]


def nothing_fits(path: Path, files: Sequence[WeightFile], wanted: str, parts: Parts) -> UserError:
    """Build the error for a file or a folder without the component `wanted`. It says what is there instead."""
    contents = [f"{file.path.name}: {sentences}" for file in files if (sentences := describe(file))]
    advice = "\n".join(contents) or "Check the path, and the preset that is given for it."
    return UserError(f"{path} holds no {wanted} of {parts}.\n{advice}")


def _expert_labels(files: Sequence[WeightFile]) -> dict[str, str]:
    """Return the folder names and the prefixes that tell two experts apart in these files, with the expert of each."""
    labels = {f"{expert}_model": component for expert, component in EXPERTS.items()}
    labels["transformer_2"] = "transformer_2"
    # Trainers save whichever expert they trained as `transformer`, so that name counts only beside the second's.
    if any(folder_name(file) == "transformer_2" or any("transformer_2." in key for key in file) for file in files):
        labels["transformer"] = "transformer"
    return labels


def _expert_of(file: WeightFile, prefix: str, labels: Mapping[str, str], default: str) -> str:
    """Return the expert that the file holds under this prefix, going by the prefix or else by its folder's name."""
    return next((labels[word] for word in (*prefix.split("."), folder_name(file)) if word in labels), default)
