"""The dataset configs of other trainers.

musubi-tuner's and diffusion-pipe's TOML files are read. Those of SimpleTuner, ai-toolkit and finetrainers only name
folders that `data=folder` reads, so they are refused with that command.
"""

import dataclasses
import json
import math
import os
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from vidtune.config.schema import DataConfig
from vidtune.config.text_values import quoted
from vidtune.data.sources.concatenate import concatenate
from vidtune.data.sources.entry import DatasetEntry, Listing
from vidtune.data.sources.folder import count_media
from vidtune.data.sources.inputs import InputSearch
from vidtune.data.sources.manifest import read_manifest, refuse_keys
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES
from vidtune.errors import UserError
from vidtune.utils.text import Decoder

# A larger JSON file is a manifest, and is not parsed twice.
MAX_CONFIG_BYTES = 2**20
_YAML_SUFFIXES = (".yaml", ".yml")
# The keys that name a dataset's clips, with the kinds of files that a folder is searched for.
_MUSUBI_SOURCES = {
    "video_directory": VIDEO_SUFFIXES,
    "image_directory": IMAGE_SUFFIXES,
    "video_jsonl_file": None,
    "image_jsonl_file": None,
}
# The keys that name a folder of inputs, in these trainers and in ai-toolkit. Their masks weight the loss.
_INPUT_KEYS = {"control_directory": "control", "control_path": "control", "mask_path": "loss_mask"}
_MUSUBI_KEYS = (*_MUSUBI_SOURCES, "num_repeats", "caption_extension")
_DIFFUSION_PIPE_KEYS = ("path", "num_repeats", "caption_prefix", "skip_empty_caption")

_Table = dict[str, Any]


def read_trainer_config(path: Path, search: InputSearch, decoder: Decoder) -> Listing | None:
    """List the clips that a trainer's dataset config names, or return None if the file may be a manifest instead."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json", *_YAML_SUFFIXES):
        return None
    if path.stat().st_size > MAX_CONFIG_BYTES:
        if suffix == ".json":
            return None
        raise UserError(f"{path} is past the limit of {MAX_CONFIG_BYTES >> 20} MiB for a dataset config.")
    parse = {".toml": tomllib.loads, ".json": json.loads}.get(suffix, yaml.safe_load)
    try:
        document = parse(decoder.read(path))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        if suffix == ".json":
            return None
        advice = "Fix that place, and write a path that has backslashes in single quotes."
        raise UserError(f"{path} cannot be parsed: {' '.join(str(error).split())}. {advice}") from error
    if suffix == ".toml":
        return _read_toml(document, path, search, decoder)
    _refuse_with_command(document, path, search)
    return None


# musubi-tuner and diffusion-pipe.


def _read_toml(document: _Table, path: Path, search: InputSearch, decoder: Decoder) -> Listing:
    is_musubi = "datasets" in document
    trainer, list_key = ("musubi-tuner", "datasets") if is_musubi else ("diffusion-pipe", "directory")
    own_tables = _tables_in(document.pop(list_key, None))
    if not own_tables:
        named = document.get("dataset") or document.get("dataset_config")
        advice = f"Give the one that it names: data.path={named}" if isinstance(named, str) else "Use data=folder."
        raise UserError(
            f"{path} is not a dataset config, which has [[datasets]] tables (musubi-tuner) or [[directory]] tables "
            f"(diffusion-pipe). {advice}"
        )
    if isinstance(document.get("general"), dict):
        document |= document.pop("general")
    tables = [document | table for table in own_tables]

    listings = []
    notices = []
    for number, table in enumerate(tables, start=1):
        dataset = _Dataset(table, f"[[{list_key}]] {number} of {path}", path, search, decoder)
        if repeats := dataset.repeats():
            listing = dataset.list_musubi() if is_musubi else dataset.list_diffusion_pipe()
            entries = [dataclasses.replace(entry, repeats=entry.repeats * repeats) for entry in listing.entries]
            listings.append(dataclasses.replace(listing, entries=entries))
        else:
            notices.append(f"{dataset.where} is left out, since its num_repeats is 0.")
    if not listings:
        raise UserError(f"Every dataset in {path} has num_repeats = 0. Raise it for one.")

    used = [*(_MUSUBI_KEYS if is_musubi else _DIFFUSION_PIPE_KEYS), *_input_keys(search)]
    if "mask_path" in used:
        used.append("default_mask_file")
    if "control" not in search.takes and any(_INPUT_KEYS.get(key) == "control" for table in tables for key in table):
        notices.append(f"{path} names controls, and this model takes none. docs/inputs.md lists the models that do.")
    if unused := [*dict.fromkeys(key for table in tables for key in table if key not in used)]:
        notices.append(f"{path}: these keys are not used: {', '.join(unused)}.{_corresponding_overrides(tables)}")
    return concatenate(f"{path} ({trainer}'s dataset config)", listings, notices)


def _input_keys(search: InputSearch) -> dict[str, str]:
    """Return those of `_INPUT_KEYS` whose input the model takes, and on which `data.inputs` is silent."""
    config = search.config
    wanted = search.takes.keys() - config.inputs.keys() if config.conventions else set()
    return {key: name for key, name in _INPUT_KEYS.items() if name in wanted}


@dataclasses.dataclass(frozen=True)
class _Dataset:
    """One table of a TOML file, with the file's defaults filled in. `where` is what messages call it."""

    table: _Table
    where: str
    file: Path
    search: InputSearch
    decoder: Decoder

    @property
    def config(self) -> DataConfig:
        """The settings of the whole file."""
        return self.search.config

    def repeats(self) -> float:
        """Return how often each of its clips is drawn in an epoch."""
        value = self.table.get("num_repeats", 1)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise UserError(f"{self.where}: num_repeats = {value!r} must be a number, 0 or more, without quotes.")
        return value if self.config.conventions else 1

    def list_musubi(self) -> Listing:
        """List a folder of one kind of file, or a JSONL file."""
        keys = [key for key in _MUSUBI_SOURCES if key in self.table]
        if len(keys) != 1:
            raise UserError(f"{self.where} needs exactly one of {', '.join(_MUSUBI_SOURCES)}. Or use data=folder.")
        source = self._path(keys[0])
        if suffixes := _MUSUBI_SOURCES[keys[0]]:
            refuse_keys(self.config, ("path_column", "range_unit"), f"{self.where} names a folder")
            config = dataclasses.replace(self.config, caption_suffix=self._text("caption_extension") or None)
            return self._inputs(config).list_folder(source, self.decoder, only=suffixes)
        return self._inputs(self.config).attach(read_manifest(source, self.config, self.decoder), source)

    def list_diffusion_pipe(self) -> Listing:
        """List a folder by its captions.json or its caption files, and put the prefix before each caption."""
        folder = self._path("path")
        refuse_keys(self.config, ("path_column", "range_unit"), f"{self.where} names a folder")
        listing = self._inputs(self.config).list_folder(folder, self.decoder, only=MEDIA_SUFFIXES)
        entries: list[DatasetEntry] = list(listing.entries)
        if (folder / "captions.json").is_file():
            listed = read_manifest(folder / "captions.json", dataclasses.replace(self.config, root=None), self.decoder)
            captions = {entry.path: entry.captions for entry in listed.entries}
            entries = [dataclasses.replace(entry, captions=captions.get(entry.path, ())) for entry in entries]

        skips = self.table.get("skip_empty_caption", True)
        if not isinstance(skips, bool):
            raise UserError(f"{self.where}: skip_empty_caption = {skips!r} must be true or false, without quotes.")
        notices = list(listing.notices)
        if skips and (bare := [entry.path for entry in entries if not (entry.captions or entry.problem)]):
            notice = f"{len(bare)} files without a caption are left out, such as {bare[0]}."
            notice += f" To train on them, set skip_empty_caption = false in {self.where}."
            if len(bare) == len(entries):
                raise UserError(f"All {notice}")
            notices.append(notice)
            entries = [entry for entry in entries if entry.captions or entry.problem]
        if prefix := self._text("caption_prefix"):
            entries = [
                dataclasses.replace(entry, captions=tuple((prefix + text).strip() for text in entry.captions or ("",)))
                for entry in entries
            ]
        return dataclasses.replace(listing, entries=entries, notices=notices)

    def _inputs(self, config: DataConfig) -> InputSearch:
        """Return the search for the inputs that this table names. No other folder is taken for one."""
        keys = _input_keys(self.search)
        folders = {name: str(self._path(key)) for key, name in keys.items() if self.table.get(key)}
        fallbacks = {}
        if "mask_path" in keys:  # diffusion-pipe trains a clip that has no mask with this one, or else with none.
            fallbacks["loss_mask"] = self._path("default_mask_file") if self.table.get("default_mask_file") else None
        config = dataclasses.replace(config, inputs=config.inputs | folders)
        return dataclasses.replace(self.search, config=config, guesses_folders=False, fallbacks=fallbacks)

    def _text(self, key: str) -> str:
        value = self.table.get(key, "")
        if not isinstance(value, str):
            raise UserError(f"{self.where}: {key} = {value!r} must be text in quotes.")
        return value

    def _path(self, key: str) -> Path:
        written = self._text(key).strip()
        if not written:
            raise UserError(f"{self.where} has no {key}. Give it the place of its clips.")
        path, is_file = _locate(written, self.file, self.config), key.endswith("_file")
        if not (path.is_file() if is_file else path.is_dir()):
            raise UserError(
                f"{self.where}: {key} = {written!r} is not a {'file' if is_file else 'folder'}. "
                "Correct it, or set data.root to the folder that the paths start from."
            )
        return path


def _locate(written: str, file: Path, config: DataConfig) -> Path:
    """Return the path that a config names. Other trainers start from the working folder, so the file's is tried second.

    `data.root` takes the place of both, and the end of an absolute path from another machine is looked for there.
    """
    given = PurePosixPath(written.replace("\\", "/"))
    if config.root:
        is_absolute = given.is_absolute() or bool(PureWindowsPath(written).drive)
        ends = [given.parts[start:] for start in range(len(given.parts) if is_absolute else 1)]
        candidates = [Path(config.root, *parts) for parts in ends]
    else:
        candidates = [Path(os.path.expanduser(given)).absolute(), file.parent / given]  # noqa: PTH111
    # Unlike pathlib, os.path does not raise for an unknown ~name or an overlong name.
    return next(filter(os.path.exists, candidates), candidates[0])


def _corresponding_overrides(tables: list[_Table]) -> str:
    """Return a sentence with the overrides for the largest size and length in the tables, or nothing without any."""
    sizes: list[tuple[int, int]] = []  # As height and width. Both trainers put the width first.
    frames: list[int] = []
    buckets: list[list[int]] = []
    for table in tables:
        for size in [table.get("resolution"), *_as_list(table.get("resolutions"))]:
            if sides := _whole_numbers(size):
                sizes.append((sides[-1], sides[0]))
        uses_all = table.get("frame_extraction") == "full"
        frames += _whole_numbers(table.get("max_frames" if uses_all else "target_frames"))
        frames += _whole_numbers(table.get("frame_buckets"))
        buckets += [row[::-1] for row in map(_whole_numbers, _as_list(table.get("size_buckets"))) if len(row) == 3]
    overrides = []
    if sizes:
        overrides.append('"data.size=[{},{}]"'.format(*max(sizes, key=math.prod)))
    if frames:
        overrides.append(f"data.frames={max(frames)}")
    if buckets:
        rows = [list(row) for row in dict.fromkeys(map(tuple, buckets))]
        overrides.append(f'"data.buckets={json.dumps(rows, separators=(",", ":"))}"')
    if not overrides:
        return ""
    several = " Each entry of data.mix can have a size of its own." if len(set(sizes)) > 1 else ""
    return f" Its sizes correspond to the overrides {' '.join(overrides)}.{several}"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _whole_numbers(value: Any) -> list[int]:
    return [number for number in _as_list(value) if type(number) is int]


def _tables_in(value: Any) -> list[_Table]:
    return [table for table in _as_list(value) if isinstance(table, dict)]


# SimpleTuner, ai-toolkit and finetrainers.


class _Folder(NamedTuple):
    """A folder that a config names, with its repeats and the `data` keys that say how to read it."""

    path: Any
    repeats: Any
    keys: dict[str, Any]
    prior: bool = False
    table: _Table | None = None  # Its table, if that may have some of `_INPUT_KEYS`.


def _refuse_with_command(document: Any, path: Path, search: InputSearch) -> None:
    """Raise `UserError` with the overrides that read the same folders, if this is one of these trainers' configs."""
    config = search.config
    top = document if isinstance(document, dict) else {}
    if any(
        "instance_data_dir" in one or {"id", "type", "caption_strategy"} <= set(one) for one in _tables_in(document)
    ):
        trainer, folders = "SimpleTuner", list(_simpletuner_folders(_tables_in(document)))
    elif isinstance(top.get("config"), dict) and "process" in top["config"]:
        trainer, folders = "ai-toolkit", list(_ai_toolkit_folders(_tables_in(top["config"]["process"])))
    elif any("data_root" in table for table in _tables_in(top.get("datasets"))):
        trainer = "finetrainers"
        folders = [_Folder(t.get("data_root"), 1, {"trigger": t.get("id_token")}) for t in _tables_in(top["datasets"])]
    else:
        return
    entries = []
    if all(folder.prior for folder in folders):
        folders = [folder._replace(prior=False) for folder in folders]  # With nothing to learn, they are the data.
    for folder in sorted(folders, key=lambda folder: folder.prior):  # A mix cannot begin with a regularization set.
        if isinstance(folder.path, str):
            place = _locate(folder.path, path, config)
            entries.append({"path": str(place)} | {key: str(value) for key, value in folder.keys.items() if value})
            if len(folders) > 1:
                # Repeats count for each file, while a weight is the share of the whole folder.
                entries[-1]["weight"] = str(max(1, count_media(place)) * max([1, *_whole_numbers(folder.repeats)]))
            if folder.prior:
                entries[-1]["prior"] = "true"
            for key, name in _input_keys(search).items():
                if folder.table and (written := folder.table.get(key)) and isinstance(written, str):
                    entries[-1][f"inputs.{name}"] = str(_locate(written, path, config))
    message = f"{path} is {trainer}'s config, and not a list of clips."
    if not entries:
        raise UserError(f"{message} It names no local folder of clips. Give one with data=folder data.path=FOLDER.")
    if len(entries) == 1:
        overrides = [f"data.{key}={quoted(value)}" for key, value in entries[0].items()]
    else:
        overrides = [f"data.mix=[{','.join(map(_as_mix_entry, entries))}]"]
    if len(entries) > 1 and any("prior" in entry for entry in entries):
        overrides.append("select=lora")
    message += f" To train on its folders, use:\n    {shlex.join(['data=folder', *overrides])}"
    if trainer == "SimpleTuner":
        message += "\nA .txt file is then one caption, however many lines it has."
    raise UserError(message)


def _as_mix_entry(keys: dict[str, str]) -> str:
    pairs = [f"{key}:{quoted(value)}" for key, value in keys.items()]
    plain = [pair for pair in pairs if not pair.startswith("inputs.")]
    if inputs := [pair.removeprefix("inputs.") for pair in pairs if pair not in plain]:
        plain.append(f"inputs:{{{','.join(inputs)}}}")
    return f"{{{','.join(plain)}}}"


def _simpletuner_folders(tables: list[_Table]) -> Iterator[_Folder]:
    for table in tables:
        trains = table.get("dataset_type", "image") in ("video", "image") and not table.get("disabled")
        if trains and table.get("type", "local") == "local":
            prompts = table.get("caption_strategy") == "instanceprompt" or table.get("prepend_instance_prompt")
            passes = 1 + max(_whole_numbers(table.get("repeats")) or [0])  # Its repeats count the extra passes.
            keys = {"trigger": prompts and table.get("instance_prompt")}
            prior = table.get("is_regularisation_data") or table.get("is_regularization_data")
            yield _Folder(table.get("instance_data_dir"), passes, keys, bool(prior))


def _ai_toolkit_folders(processes: list[_Table]) -> Iterator[_Folder]:
    for process in processes:
        for table in _tables_in(process.get("datasets")):
            suffix = str(table.get("caption_ext", "txt")).lstrip(".")
            trigger = None if table.get("is_reg") else table.get("trigger_word") or process.get("trigger_word")
            keys = {"trigger": trigger, "caption_suffix": None if suffix in ("txt", "json") else suffix}
            yield _Folder(table.get("folder_path"), table.get("num_repeats"), keys, bool(table.get("is_reg")), table)
