"""Where clips come from. A source only lists them; bucketing and order are done once, after it."""

import dataclasses
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.data.sources.demo import demo_folder
from vidtune.data.sources.entry import DatasetEntry, Listing
from vidtune.data.sources.folder import read_folder, unlisted_videos
from vidtune.data.sources.manifest import find_manifest, read_manifest, refuse_columns
from vidtune.data.sources.tables import NotAManifest
from vidtune.data.sources.tar_shards import TarShards, find_shards, shards_in
from vidtune.data.sources.text import Decoder
from vidtune.errors import UserError

__all__ = ["DatasetEntry", "Decoder", "Listing", "TarShards", "open_source"]


def open_source(config: DataConfig, decoder: Decoder) -> Listing | TarShards:
    path = Path(str(config.path))
    if config.source == "demo":
        return dataclasses.replace(read_folder(demo_folder(config), config, decoder), layout="the demo")
    if config.source == "webdataset":
        return find_shards(str(config.path))
    if config.source == "webvid":
        return _webvid(path, config, decoder)
    if config.source == "folder":
        return _folder(path, config, decoder)
    if manifest := find_manifest(path, any_name=True) if path.is_dir() else path:
        return _webvid_tables(manifest, config, decoder) or read_manifest(manifest, config, decoder)
    raise UserError(
        f"data.path={path} holds no manifest: no CSV, JSON, JSONL or Parquet file, and no videos.txt.\n"
        "For videos beside .txt captions, use data=folder."
    )


def _folder(path: Path, config: DataConfig, decoder: Decoder) -> Listing:
    """Through the manifest that it holds, if there is one."""
    notices = []
    if manifest := find_manifest(path, any_name=False):
        if listing := _webvid_tables(manifest, config, decoder):
            return listing
        try:
            listing = read_manifest(manifest, config, decoder)
        except NotAManifest:
            notices.append(f"{manifest} is not used: it has no column of paths. Name one with data.path_column.")
        else:
            left = unlisted_videos(path, listing)
            notices += [
                f"{len(left)} videos are not in {manifest} and are left out, such as {one}." for one in left[:1]
            ]
            return dataclasses.replace(listing, notices=[*listing.notices, *notices])
    refuse_columns(config, f"{path} holds no manifest", "root", "path_column")
    listing = read_folder(path, config, decoder)
    return dataclasses.replace(listing, notices=[*listing.notices, *notices])


def _webvid(path: Path, config: DataConfig, decoder: Decoder) -> Listing | TarShards:
    from vidtune.data.sources.webvid import EXPECTED

    # video2dataset's input CSV often lies beside its output.
    if path.is_dir() and (shards := shards_in(path, depth=2)):
        refuse_columns(config, f"{path} holds shards", "root", "path_column")
        return TarShards(f"WebVid shards in {path}", shards)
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
