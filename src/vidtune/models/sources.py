"""Chooses where each component of the base model comes from, by `model.path`, `model.components` and `model.weights`.

The result is a `Parts`: a local folder, a hub repository or a bundled description, with the user's files laid over it.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vidtune.config.schema import ModelConfig
from vidtune.errors import UserError, require_choice
from vidtune.loading.component_files import ComponentFiles
from vidtune.loading.layouts.wan import EXPERTS
from vidtune.loading.loras import is_lora
from vidtune.loading.original_formats import is_pipeline_folder, require_diffusers_format
from vidtune.loading.parts import Parts, bundled
from vidtune.loading.pretrained import FolderParts, HubParts, download_configs
from vidtune.loading.random_weights import DescribedParts, RandomisedFolder, RandomParts
from vidtune.loading.releases import (
    assign_components,
    find_tokenizer,
    holds_any_model,
    notes_on_unused_files,
    nothing_fits,
    open_all_weights,
)
from vidtune.loading.tokenizer_files import (
    EMBEDDED_VOCABULARY,
    TOKENIZER,
    ReplacedTokenizer,
    has_users_tokenizer,
    is_tokenizer,
)
from vidtune.loading.weight_files import WeightFile, open_weights
from vidtune.models.easyanimate_v3 import release

# The tiny pretrained model that ships with the package, and is used when `model.path` is unset. scripts/toy makes it.
TOY = Path(__file__).parent / "toy"

# What replaces components, by their names: a file of weights for a model, and a folder for the tokenizer.
Replacements = Mapping[str, WeightFile | Path]


def open_parts(
    config: ModelConfig, trained_in: Callable[[Parts], list[str]], extra: Replacements | None = None
) -> Parts:
    """Open the base model. This reads no weights, and from the hub it downloads only configs.

    Args:
        config: The `model` config.
        trained_in: Returns the names of the denoisers that train, given a pipeline.
        extra: Replacements that are already open, besides those in `model.components`.
    """
    _require_files(config)
    given = {name: _open_component(name, Path(path)) for name, path in config.components.items()}
    replacements = {**(extra or {}), **given}
    if config.weights == "miniature":
        if not uses_preset_weights(config):
            raise UserError(f"model.path={config.path} has no effect with model.weights=miniature. Remove one.")
        return _replace(_miniature(config), replacements)
    # Composing the config has made every local path absolute, so any other is the name of a hub repository.
    if config.path and Path(config.path).is_absolute() and not is_pipeline_folder(Path(config.path)):
        return _open_release(config, Path(config.path), trained_in, replacements)
    if config.weights == "random" and uses_preset_weights(config):
        describe = _preset_configs if replacements else _architecture
        return _replace(describe(config, f"{config.architecture} (random weights)"), replacements)
    if replacements and config.path and uses_preset_weights(config):
        return _complete_from_preset(config, _preset_configs(config, config.path), replacements)
    pretrained = _open_pretrained(config.path or str(TOY), config.revision)
    return _replace(RandomisedFolder(pretrained) if config.weights == "random" else pretrained, replacements)


def uses_preset_weights(config: ModelConfig) -> bool:
    """Return whether `model.path` is still the preset's, so that the bundled descriptions are of that model."""
    if config.path is None:
        return True
    if config.architecture is None or config.revision is not None:
        return False
    return config.path == _preset_repository(config)


def configs_for(config: ModelConfig, path: Path, files: Sequence[WeightFile]) -> RandomParts:
    """Return the pipeline whose configs stand in for those that the files in `path` lack.

    That is the preset's, or its miniature if the files are of that size.
    """
    if config.miniature and holds_any_model(files, miniature := _miniature(config)):
        return miniature
    if config.architecture is None:
        raise UserError(
            f"{path} is not a pipeline in diffusers' format, and this model has no model.architecture to take the "
            "configs from.\nGive a pipeline as model.path, and your files as model.components."
        )
    # A LoRA needs only the names and shapes of its layers, which the bundled configs have right.
    describe = _architecture if all(map(is_lora, files)) else _preset_configs
    return describe(config, f"model={config.architecture}")


def _require_files(config: ModelConfig) -> None:
    """Refuse local paths that no longer exist, as those in a run's stored config may not."""
    paths = {"model.path": config.path} | {f"model.components.{name}": path for name, path in config.components.items()}
    gone = {key: path for key, path in paths.items() if path and Path(path).is_absolute() and not Path(path).exists()}
    if gone:
        raise UserError(
            f"The base model's files are gone from {', '.join(gone.values())}.\n"
            f"Add {' '.join(f'{key}=PATH' for key in gone)} to say where they are now."
        )


def _open_component(name: str, path: Path) -> WeightFile | Path:
    if (path / name).is_dir():  # It is a whole pipeline, or an export of a denoiser.
        path = path / name
    return path if is_tokenizer(name) else open_weights(path)


def _open_release(
    config: ModelConfig, path: Path, trained_in: Callable[[Parts], list[str]], given: Replacements
) -> Parts:
    """Open an original release or a single file. The configs are the preset's, as is any component that it lacks."""
    files = open_all_weights(path)
    described = configs_for(config, path, files)
    trained = trained_in(described)
    # A file that could be either expert is taken for the one that is still needed.
    needed = [name for name in trained if name not in given]
    found = assign_components(files, described, (needed or trained)[0], skip=given)
    if missing := [name for name in needed if name not in found]:
        others = found.keys() & set(EXPERTS.values())
        if others and len(trained) > 1:
            raise UserError(
                f"{path} holds only one expert, and this job is for both.\nGive a folder whose two files have "
                "high_noise and low_noise in their names, or give each file as model.components.transformer (high "
                "noise) and model.components.transformer_2 (low noise)."
            )
        if others:
            raise UserError(
                f"{path} holds the {others.pop()}, and this job is for the {missing[0]}. "
                "Choose its expert with model.options.expert."
            )
        raise nothing_fits(path, files, missing[0], described)
    replacements: dict[str, WeightFile | Path] = dict(found)
    if TOKENIZER in described.names and (tokenizer := find_tokenizer(path)):
        replacements[TOKENIZER] = tokenizer

    if config.weights == "random":
        ComponentFiles(described, found)  # This refuses the files that training would.
        return _replace(described, given)
    parts = _complete_from_preset(config, described, {**replacements, **given})
    parts.origin = str(path)
    parts.notes += notes_on_unused_files(files, [*found.values(), *given.values()])
    return parts


def _complete_from_preset(config: ModelConfig, described: RandomParts, replacements: Replacements) -> Parts:
    """Lay the replacements over the preset's pretrained pipeline, which is opened only if anything is left to take."""
    # This refuses a wrong file before any weights are downloaded.
    offline = _lay_over(described, replacements)
    lacking = [*offline.incomplete]
    lacking += [name for name in described.names if is_tokenizer(name) and not has_users_tokenizer(offline, name)]
    if isinstance(described, DescribedParts) and (not lacking or described.origin == _miniature_name(config)):
        if config.revision is not None:
            # This is no error, because a resumed run pins the commit that it took parts from before they were given.
            offline.notes.append(f"Nothing is downloaded, so the hub revision {config.revision} is not used.")
        if lacking:
            offline.notes.append(f"These are random, as in {described}: {', '.join(lacking)}.")
        return offline

    source = _preset_repository(config) or str(TOY)
    try:
        pretrained = _open_pretrained(source, config.revision)
    except UserError as error:
        raise UserError(
            f"Your files lack {', '.join(lacking)}, which model.components can give. "
            f"Failing that, the rest comes from {source}, but:\n{error}"
        ) from error
    parts = _replace(pretrained, replacements)
    if lacking:
        parts.notes.append(f"These come from {source}, when they are first needed: {', '.join(lacking)}.")
    return parts


def _replace(base: Parts, replacements: Replacements) -> Parts:
    return _lay_over(base, replacements) if replacements else base


def _lay_over(base: Parts, replacements: Replacements) -> ComponentFiles:
    for name in replacements:
        require_choice("model.components", name, [n for n in base.names if is_tokenizer(n) or base.has_weights(n)])
    files = {name: file for name, file in replacements.items() if isinstance(file, WeightFile)}
    tokenizers = {name: source for name, source in replacements.items() if is_tokenizer(name)}
    # A bundled description has only a stand-in for the tokenizer.
    if isinstance(base, DescribedParts) and EMBEDDED_VOCABULARY in files.get("text_encoder", ()):
        tokenizers.setdefault(TOKENIZER, files["text_encoder"])
    for name, source in tokenizers.items():
        base = ReplacedTokenizer(base, source, name)
    return ComponentFiles(base, files)


def _open_pretrained(path: str, revision: str | None) -> FolderParts:
    if not Path(path).is_absolute():
        snapshot = download_configs(path, revision)
        require_diffusers_format(snapshot, path)
        return release.corrected(HubParts.open(snapshot, path))
    if revision is not None:
        raise UserError(f"model.revision={revision} has no effect on the folder {path}. Remove it.")
    return release.corrected(FolderParts.open(Path(path)))


def _preset_configs(config: ModelConfig, origin: str) -> RandomParts:
    """Return the preset's pipeline with random weights, and with configs that are right for real weights.

    Those are the bundled configs, unless they list values that are only `assumed`. Then they are the repository's.
    """
    description = bundled("architecture", config.architecture)
    if "assumed" not in description:
        return _architecture(config, origin)
    try:
        parts = RandomisedFolder(_open_pretrained(description["repo"], config.revision))
    except UserError as error:
        raise UserError(
            f"Your files need the {' and '.join(description['assumed'])} in the configs of {description['repo']}, "
            "which could not be fetched.\nCheck the connection. To work offline, give a folder with those configs as "
            "model.path, and your files as model.components. For `vidtune convert`, give it as --base."
        ) from error
    parts.origin = origin
    return parts


def _architecture(config: ModelConfig, origin: str) -> DescribedParts:
    return DescribedParts(origin, bundled("architecture", config.architecture))


def _miniature(config: ModelConfig) -> DescribedParts:
    return DescribedParts(_miniature_name(config), bundled("miniature", config.miniature))


def _miniature_name(config: ModelConfig) -> str:
    return f"the {config.miniature} miniature"


def _preset_repository(config: ModelConfig) -> str | None:
    return bundled("architecture", config.architecture).get("repo")
