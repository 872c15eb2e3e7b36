"""Where clips come from. A source only lists them; bucketing and order are done once, after it."""

import dataclasses
from pathlib import Path

from vidtune.config.data import DataConfig
from vidtune.data.sources.demo import demo_folder
from vidtune.data.sources.entry import Entry, Listing
from vidtune.data.sources.folder import read_folder
from vidtune.data.sources.manifest import find_manifest, read_manifest, refuse_columns
from vidtune.data.sources.shards import Shards, find_shards, shards_in
from vidtune.data.sources.text import Decoder
from vidtune.errors import UserError

__all__ = ["Decoder", "Entry", "Listing", "Shards", "open_source"]


def open_source(config: DataConfig, decoder: Decoder) -> Listing | Shards:
    path = Path(str(config.path))
    if config.source == "demo":
        return dataclasses.replace(read_folder(demo_folder(config), config, decoder), layout="the demo")
    if config.source == "webdataset":
        return find_shards(str(config.path))
    if config.source == "webvid":
        return _webvid(path, config, decoder)
    manifest = find_manifest(path, any_name=config.source == "manifest") if path.is_dir() else path
    if manifest:
        return _webvid_tables(manifest, config, decoder) or read_manifest(manifest, config, decoder)
    if config.source == "manifest":
        raise UserError(
            f"data.path={path} holds no manifest: no CSV, JSON, JSONL or Parquet file, and no videos.txt.\n"
            "For videos beside .txt captions, use data=folder."
        )
    refuse_columns(config, f"{path} holds no manifest", "root", "path_column")
    return read_folder(path, config, decoder)


def _webvid(path: Path, config: DataConfig, decoder: Decoder) -> Listing | Shards:
    from vidtune.data.sources.webvid import EXPECTED

    # video2dataset's input CSV often lies beside its output.
    if path.is_dir() and (shards := shards_in(path, depth=2)):
        refuse_columns(config, f"{path} holds shards", "root", "path_column")
        return Shards(f"WebVid shards in {path}", shards)
    if any(path.glob("[0-9]*/[0-9]*.json")):
        refuse_columns(config, f"{path} holds video2dataset's files", "root", "path_column")
        return read_folder(path, config, decoder)
    if listing := _webvid_tables(path, config, decoder):
        return listing
    raise UserError(f"{path} {'holds no WebVid data' if path.exists() else 'does not exist'}. {EXPECTED}")


def _webvid_tables(path: Path, config: DataConfig, decoder: Decoder) -> Listing | None:
    from vidtune.data.sources import webvid  # Arrow is large, and most runs do without it.

    if not (tables := webvid.find_tables(path, config)):
        return None
    folder = path if path.is_dir() else path.parents[path.parent.name == "metadata"]
    return webvid.read_webvid(tables, Path(config.root or folder), config, decoder)
