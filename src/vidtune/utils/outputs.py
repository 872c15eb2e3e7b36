"""Writes to a place that the user names, such as `--out`, under one rule: replace only what vidtune wrote.

Such a place may hold someone's files, and it may be a symbolic link, a mount point or the working directory. Each check
here can be made before the work starts, and each error names the place and the setting that chose it.
"""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from vidtune.errors import UserError
from vidtune.utils.files import draft, fsync, is_draft, live_drafts, remove_abandoned_drafts

# Only writing raises these, so they cannot come from a file that the work was reading.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The name from which the draft inside an existing folder is derived.
_CONTENTS = "contents"


@dataclass(frozen=True)
class Output:
    """A file or a folder to write. If it is a symbolic link, what it points to is written, and the link stays.

    Attributes:
        path: The place as the user gave it.
        setting: The flag or the config key that chooses the place, such as "--out".
    """

    path: Path
    setting: str

    def require_replaceable(self, kind: str, is_ours: Callable[[Path], bool]) -> None:
        """Raise `UserError` if a file that is written here would replace anything that vidtune did not write.

        Args:
            kind: What the file is, for the message, such as "a report".
            is_ours: Returns whether a file that exists is of that kind. It is not asked about an empty file.
        """
        with self._explaining_any_error():
            target = self._target()
            if target.exists() and not (target.is_file() and (target.stat().st_size == 0 or is_ours(target))):
                raise UserError(
                    f"{self.path} is not {kind} that vidtune wrote, and is kept. "
                    f"Move it, or choose another place with {self.setting}."
                )

    def require_writable(self) -> None:
        """Raise `UserError` unless a file can be written here. No folder is made."""
        with self._explaining_any_error():
            _try_writing_in(self._target().parent)

    @contextmanager
    def writing_file(self) -> Iterator[Path]:
        """Yield a path at which to make a file, which then takes this place. Call `require_replaceable` first."""
        target = self._target()
        with self._drafting(target) as file:
            yield file
            with self._explaining_any_error():
                file.replace(target)

    def require_new_folder(self) -> None:
        """Raise `UserError` unless this is a new or an empty folder that can be written, and that no job is writing."""
        with self._explaining_any_error():
            target = self._target()
            if target.exists() and (not target.is_dir() or _holds_files(target)):
                raise UserError(f"{self.path} already exists, and is kept. Give a new folder with {self.setting}.")
            # What a killed job left may be taking the room that this one needs.
            for drafted in (target, target / _CONTENTS):
                remove_abandoned_drafts(drafted)
            _try_writing_in(target)
            self._require_live_drafts(0)

    @contextmanager
    def claiming_folder(self) -> Iterator[Path]:
        """Keep other jobs out of this new or empty folder, and yield a scratch folder that is on the same disk."""
        self.require_new_folder()
        target = self._target()
        with self._drafting(target / _CONTENTS if target.exists() else target) as folder:
            self._require_live_drafts(1)  # Another job may have passed the first check at the same moment.
            folder.mkdir()
            yield folder

    @contextmanager
    def writing_folder(self) -> Iterator[Path]:
        """Yield an empty folder to fill. Its contents appear in this place only if the block succeeds.

        A new folder appears at once. An existing one is filled and not replaced, since it may be a mount point or some
        shell's working directory, and it has its own owner and permissions.
        """
        with self.claiming_folder() as folder:
            yield folder
            for written in (*folder.rglob("*"), folder):
                fsync(written)
            target = self._target()
            with self._explaining_any_error():
                if not target.exists():
                    folder.rename(target)
                    fsync(target.parent)
                    return
                if _holds_files(target):
                    raise UserError(
                        f"Files appeared in {self.path} in the meantime, and are kept. "
                        f"Give a new folder with {self.setting}."
                    )
                for entry in list(folder.iterdir()):
                    entry.rename(target / entry.name)
                fsync(target)

    def _target(self) -> Path:
        """Return the path with its symbolic links followed. A link to nothing is refused: its disk may be unmounted."""
        for path in (self.path, *self.path.parents):
            if path.is_symlink() and not path.exists():
                raise UserError(
                    f"{path} is a link to {path.readlink()}, which does not exist. "
                    f"Restore that, or choose another place with {self.setting}."
                )
        return self.path.resolve()

    def _require_live_drafts(self, own: int) -> None:
        target = self._target()
        if len(live_drafts(target) + live_drafts(target / _CONTENTS)) > own:
            raise UserError(
                f"Another job is writing {self.path}. Wait for it, or give a new folder with {self.setting}."
            )

    @contextmanager
    def _explaining_any_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._cannot_write(error) from error

    @contextmanager
    def _drafting(self, path: Path) -> Iterator[Path]:
        """Yield a draft of `path`. Of the errors in the block, only a full disk is taken to be about this place."""
        with ExitStack() as stack:
            with self._explaining_any_error():
                drafted = stack.enter_context(draft(path))
            try:
                yield drafted
            except UserError as error:
                # The draft will be gone by the time that the user reads this.
                error.args = (str(error).replace(str(drafted), str(self.path)),)
                raise
            except OSError as error:
                if error.errno in _NO_ROOM:
                    raise self._cannot_write(error) from error
                raise

    def _cannot_write(self, error: OSError) -> UserError:
        remedy = "Free some space there, or choose" if error.errno in _NO_ROOM else "Choose"
        return UserError(
            f"{self.path} cannot be written: {error.strerror}. {remedy} another place with {self.setting}."
        )


def is_vacant(folder: Path) -> bool:
    """Return whether nothing is at this path, or only a folder with nothing in it that could be lost."""
    if folder.is_dir():
        return not _holds_files(folder)
    return not folder.exists() and not folder.is_symlink()


def _holds_files(folder: Path) -> bool:
    # A newly formatted disk has a lost+found.
    return any(entry.name != "lost+found" and not is_draft(entry) for entry in folder.iterdir())


def _try_writing_in(folder: Path) -> None:
    """Raise the OSError that writing in `folder` would, if any. The folder need not exist yet, and is not made."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
        file.write(b"\0")
