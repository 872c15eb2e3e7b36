"""Finds the file that a manifest's row names, even if the path was written on another system or from another folder."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import is_url
from vidtune.data.sources.entry import fold_name, walk
from vidtune.data.video import MEDIA_SUFFIXES


class FileLocator:
    """Finds the files that one manifest names. It is thread-safe.

    Paths start from `data.root`, or else from the manifest's folder. One that does not exist there as written is looked
    for among all the files under that folder, ignoring case. With `data.conventions` it may also lack its extension,
    or start from the working folder or from a folder above the manifest.
    """

    def __init__(self, manifest: Path, config: DataConfig) -> None:
        self._base = Path(config.root or manifest.parent)
        self._has_root = config.root is not None
        self._loose = config.conventions
        self._working_folder = Path.cwd()
        self._by_name: dict[str, list[Path]] | None = None
        self._lock = threading.Lock()

    def as_written(self, text: str) -> Path:
        """Return the path that `text` names if it is taken as it is, whether or not there is such a file."""
        return self._base / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (pathlib raises for ~name)

    def find(self, text: str) -> tuple[Path, str | None]:
        """Return the path that `text` names, and the reason why it cannot be used or None."""
        if is_url(text):
            return Path(text), "it is a URL, and nothing is downloaded. List a local file"
        if "\0" in text:
            return Path(text.replace("\0", "")), "its name is not a path"
        if self._loose and "\\" in text and _exists(self._base / text):
            return self._base / text, None  # Outside Windows, a backslash may be part of a name.
        given = PurePosixPath(text.replace("\\", "/"))
        path = self._base / os.path.expanduser(given)  # noqa: PTH111 (pathlib raises for an unknown ~name)
        if _exists(path):
            return path, None
        is_absolute = given.is_absolute() or bool(PureWindowsPath(text).drive)
        matches = next(filter(None, self._searches(given, path, is_absolute)), [])
        if len(matches) == 1:
            return matches[0], None
        if matches:
            return path, f"it could be {matches[0]} or {matches[1]}. Put its whole path in the manifest"
        return path, "it does not exist. If the paths start from another folder, set data.root"

    def _searches(self, given: PurePosixPath, path: Path, is_absolute: bool) -> Iterator[list[Path]]:
        """Yield the files that each way of searching finds, the surest way first. `path` is `given` as written."""
        # An absolute path from another machine is looked for only where the user says that the files have moved to.
        may_search = self._has_root or not is_absolute
        if self._loose:
            yield _with_any_extension(path)
        if may_search:
            yield self._under_base(given, is_absolute)
        if not self._loose or not given.name:
            return
        if may_search and given.suffix.lower() not in MEDIA_SUFFIXES:
            names = (given.with_name(given.name + suffix) for suffix in MEDIA_SUFFIXES)
            yield sorted(match for name in names for match in self._under_base(name, is_absolute))
        if not self._has_root and not is_absolute:
            # The folders above let a run that was begun in the project's folder be resumed from anywhere.
            for folder in (self._working_folder, *(self._base.parents if len(given.parts) > 1 else ())):
                yield [folder / given] if _exists(folder / given) else _with_any_extension(folder / given)

    def _under_base(self, given: PurePosixPath, is_absolute: bool) -> list[Path]:
        """Return the files under the base that `given` could mean.

        The file `cats/a.mp4` matches the relative path `a.mp4`, and the absolute path `/old/disk/cats/a.mp4`.
        """

        def agrees(path: Path) -> bool:
            wanted = [fold_name(part) for part in given.parts]
            parts = [fold_name(part) for part in path.relative_to(self._base).parts]
            if is_absolute:
                return wanted[-len(parts) :] == parts
            return parts[-len(wanted) :] == wanted

        return [path for path in self._files_by_name().get(fold_name(given.name), []) if agrees(path)]

    def _files_by_name(self) -> dict[str, list[Path]]:
        """Return every file under the base by its folded name. The folders are walked only once, on first use."""
        with self._lock:
            if self._by_name is None:
                self._by_name = {}
                for folder, files in walk(self._base):
                    for name in files:
                        self._by_name.setdefault(fold_name(name), []).append(folder / name)
            return self._by_name


def _with_any_extension(path: Path) -> list[Path]:
    """Return the videos and stills whose names are that of `path` with an extension added."""
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return []
    return [Path(f"{path}{suffix}") for suffix in sorted(MEDIA_SUFFIXES) if _exists(f"{path}{suffix}")]


def _exists(path: Path | str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib raises for an overlong name)
