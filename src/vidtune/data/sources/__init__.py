"""The dataset layouts that vidtune reads. A source only lists its clips: it opens no video, and decides no order.

`open_source` picks the module for a layout: `folder`, `manifest`, `trainer_configs`, `webvid`, `tar_shards` or `demo`.
They share `entry` (what a listing is made of) and `own_output` (what vidtune wrote, which is never listed).

- For folders, `folder_names`, `splits` and `side_files` tell what the names in them mean.
- For manifests, `tables` reads the file, `columns` finds the paths and captions, and `locator` finds the clips.
  `conventions` reads the other columns, with `ranges`, `crops` and `cells`. `webvid_index` finds WebVid's videos.
- `inputs` adds each clip's control video, masks and so on, which `input_columns` and `input_folders` find under the
  names in `input_names`.
"""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, Listing
from vidtune.data.sources.folder import read_folder, unlisted_videos, videos_under
from vidtune.data.sources.folder_names import Split, nearest_folder
from vidtune.data.sources.inputs import InputSearch
from vidtune.data.sources.manifest import find_manifest, read_manifest, refuse_keys
from vidtune.data.sources.splits import apply_splits, join_splits, top_level_splits
from vidtune.data.sources.tables import NotAManifest
from vidtune.data.sources.tar_shards import TarShards, find_shards, shards_in
from vidtune.data.sources.trainer_configs import read_trainer_config
from vidtune.errors import UserError
from vidtune.utils.text import Decoder

if TYPE_CHECKING:
    from vidtune.types import Input

__all__ = ["DatasetEntry", "Decoder", "Listing", "TarShards", "open_source"]

# The keys of `data` that only a manifest uses.
_MANIFEST_KEYS = ("root", "path_column", "range_unit")


def open_source(
    config: DataConfig,
    decoder: Decoder,
    inputs: "Mapping[str, Input] | None" = None,
    hints: Mapping[str, str] | None = None,
) -> Listing | TarShards:
    """List the clips of the dataset at `config.path`, or its tar shards if it is streamed.

    The clips come with the files of the `inputs` that a model takes. `hints` says how it would take some others.

    Raises `UserError` if the dataset does not have the layout that `config.source` names.
    """
    source = _open_layout(InputSearch(config, inputs or {}, hints or {}), decoder)
    if config.shards_out and config.source in ("webdataset", "webvid"):
        _refuse_shards_out_within_reach(Path(config.shards_out), Path(str(config.path)), source)
    return source


def _refuse_shards_out_within_reach(shards_out: Path, dataset: Path, source: Listing | TarShards) -> None:
    """Refuse to write encoded shards where a later search of the dataset's folder would take them for its own."""
    if not dataset.is_dir() or not shards_out.resolve().is_relative_to(dataset.resolve()):
        return
    # The search ends at the first level that has tar shards. Beside WebVid's CSV files it goes one folder deep.
    reach = len(Path(source.addresses[0]).parent.relative_to(dataset).parts) if isinstance(source, TarShards) else 1
    if len(shards_out.resolve().relative_to(dataset.resolve()).parts) <= reach:
        raise UserError(
            f"data.shards_out={shards_out} is within data.path={dataset}, so the encoded shards would be read as part "
            "of the dataset that they were made from. Give data.shards_out a folder of its own, outside it."
        )


def _open_layout(search: InputSearch, decoder: Decoder) -> Listing | TarShards:
    config = search.config
    path = Path(str(config.path))
    if config.source == "demo":
        from vidtune.data.sources.demo import demo_folder  # It needs torch, which listing a folder does not.

        for name, declared in search.takes.items():
            if declared.required:
                raise UserError(
                    f"This model needs each clip's {name}, and the demo's clips have none. Use data=folder "
                    f"data.path=FOLDER, with a {name}/ folder beside its clips."
                )
        return dataclasses.replace(read_folder(demo_folder(config), config, decoder), layout="the demo")
    if config.source == "webdataset":
        return find_shards(str(config.path))
    if config.source == "webvid":
        return _open_webvid(path, search, decoder)
    if config.source == "folder":
        return _open_folder(path, search, decoder)
    return _open_manifest(path, search, decoder)


def _open_folder(path: Path, search: InputSearch, decoder: Decoder) -> Listing:
    """List a folder through the manifests that it holds, or by its files if it has none."""
    config = search.config
    notices = []
    splits = top_level_splits(path) if config.conventions else {}
    manifest = find_manifest(path, any_name=False)
    listing = None
    if _has_a_manifest_for_each_split(path, manifest, splits):
        listing = join_splits(splits, functools.partial(_open_split, search=search, decoder=decoder))
        # Each split's folder has given its own notice.
        outside = [video for video in videos_under(path) if not nearest_folder(video, splits)]
        unlisted, where = unlisted_videos(outside, listing), "any split"
    elif manifest:
        if listing := _read_if_webvid(manifest, search, decoder):
            return listing
        try:
            listing = search.attach(read_manifest(manifest, config, decoder), manifest)
        except NotAManifest:
            notices.append(f"{manifest} is not used: it has no column of paths. Name one with data.path_column.")
        else:
            unlisted, where = unlisted_videos(videos_under(path), listing), str(manifest)
            listing = apply_splits(listing, splits)
    if listing is None:
        refuse_keys(config, _MANIFEST_KEYS, f"{path} holds no manifest")
        listing = search.list_folder(path, decoder)
    elif unlisted:
        notices.append(f"{len(unlisted)} videos are not in {where} and are left out, such as {unlisted[0]}.")
    return dataclasses.replace(listing, notices=[*listing.notices, *notices])


def _has_a_manifest_for_each_split(root: Path, manifest: Path | None, splits: dict[Path, Split]) -> bool:
    """Return whether the split folders are to be read one by one, since they have manifests and `root` has none."""
    if "train" not in splits.values() or (manifest and manifest.parent == root):
        return False
    return any(find_manifest(folder, any_name=False) for folder, split in splits.items() if split != "test")


def _open_split(folder: Path, search: InputSearch, decoder: Decoder) -> Listing:
    """List one split's folder, which may have caption files although the others have manifests."""
    by_manifest = search.config.source == "manifest" and find_manifest(folder, any_name=False)
    return (_open_manifest if by_manifest else _open_folder)(folder, search, decoder)


def _open_manifest(path: Path, search: InputSearch, decoder: Decoder) -> Listing:
    """List the clips in a manifest or a trainer's dataset config. `path` is the file, or the folder that holds it."""
    config = search.config
    manifest = find_manifest(path, any_name=True) if path.is_dir() else path
    folder = path if path.is_dir() else path.parent
    # A metadata.csv describes its whole folder. A file such as test.csv is chosen for the very clips that it lists.
    splits = top_level_splits(folder) if config.conventions and (path == folder or path.stem == "metadata") else {}
    if _has_a_manifest_for_each_split(folder, manifest, splits):
        return join_splits(splits, functools.partial(_open_split, search=search, decoder=decoder))
    if manifest is None:
        raise UserError(
            f"data.path={path} holds no manifest: no CSV, JSON, JSONL or Parquet file, and no videos.txt.\n"
            "For videos beside .txt captions, use data=folder."
        )
    listing = read_trainer_config(manifest, search, decoder) or _read_if_webvid(manifest, search, decoder)
    return listing or apply_splits(search.attach(read_manifest(manifest, config, decoder), manifest), splits)


def _open_webvid(path: Path, search: InputSearch, decoder: Decoder) -> Listing | TarShards:
    """List a copy of WebVid, which is video2dataset's output or the original CSV files beside the videos."""
    from vidtune.data.sources.webvid import EXPECTED_LAYOUT

    config = search.config
    # video2dataset's output is looked for first, because its input CSV often lies beside it.
    if path.is_dir() and (shards := shards_in(path, depth=2)):
        refuse_keys(config, _MANIFEST_KEYS, f"{path} holds tar shards")
        return TarShards(f"WebVid shards in {path}", shards)
    if any(path.glob("[0-9]*/[0-9]*.json")):
        refuse_keys(config, _MANIFEST_KEYS, f"{path} holds video2dataset's files")
        return search.list_folder(path, decoder)
    if listing := _read_if_webvid(path, search, decoder):
        return listing
    raise UserError(f"{path} {'holds no WebVid data' if path.exists() else 'does not exist'}. {EXPECTED_LAYOUT}")


def _read_if_webvid(path: Path, search: InputSearch, decoder: Decoder) -> Listing | None:
    """List the clips in the WebVid CSV files at or under `path`, or return None if there are no such files."""
    from vidtune.data.sources import webvid  # Arrow is large, and most runs do without it.

    config = search.config
    tables = webvid.find_tables(path, config)
    if not tables:
        return None
    if path.is_dir():
        folder = path
    elif path.parent.name == "metadata":
        folder = path.parent.parent
    else:
        folder = path.parent
    return search.attach(webvid.read_webvid(tables, Path(config.root or folder), config, decoder), tables[0])
