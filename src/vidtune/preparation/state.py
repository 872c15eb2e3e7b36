"""What `vidtune prepare` remembers between runs, in a hidden folder beside the manifest.

    state.json              The settings, and which files have been added to the manifest.
    clips/SIGNATURE.json    The clips of the file that has this signature.
    clips/SIGNATURE.strips  Their pictures for the review page, as one JPEG after another.
    captions.jsonl          Every caption that a model has written, appended as it arrives.

The format version in state.json covers captions.jsonl too.
"""

import dataclasses
import fcntl
import json
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from vidtune.errors import UserError
from vidtune.preparation.clips import Clip, Settings
from vidtune.runs.versions import current_version, read_versioned
from vidtune.utils import console
from vidtune.utils.files import read_json, write_text

# It is hidden, so no search for clips enters it.
_FOLDER = ".prepare"


class ListedFile(NamedTuple):
    """A file whose clips have been added to the manifest. The user has deleted any that is no longer there.

    Attributes:
        signature: Identifies the content that the file had.
        caption: The caption that came with the file, or its list of captions. It is "" if there was none.
        columns: The repeats and the split that came with the file.
        set_aside: The rows that were taken out of the manifest because the file is gone. They return with it.
    """

    signature: str
    caption: str | list[str]
    columns: dict[str, Any]
    set_aside: list[dict[str, Any]]


def is_prepared(folder: Path) -> bool:
    """Return whether `vidtune prepare` has written to this folder."""
    return (folder / _FOLDER / "state.json").is_file()


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other jobs from preparing the same folder."""
    (out / _FOLDER).mkdir(parents=True, exist_ok=True)
    with (out / _FOLDER / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is preparing {out}. Wait for it, or choose another --out.") from None
        except OSError as error:  # Some cluster file systems have no locks.
            console.warn(f"{out} cannot be locked ({error.strerror}). See that no other job uses it.")
        yield


class State:
    """The stored state of the dataset in the folder `out`, which the caller has `locked`.

    Attributes:
        folder: The hidden folder.
        settings: The stored settings, or those that were given if the dataset is new.
        listed: The files that have been added to the manifest, by their paths there. `save` stores changes to it.
        captions: The captions that models have written, each by a hash of the clip, the model and the instruction.
    """

    def __init__(self, out: Path, settings: Settings) -> None:
        self.folder = out / _FOLDER
        self.settings = settings
        self.listed: dict[str, ListedFile] = {}
        self._file = self.folder / "state.json"
        self._journal = self.folder / "captions.jsonl"
        self._journal_lock = threading.Lock()
        if self._file.exists():
            stored = read_versioned("prepared dataset", read_json(self._file), self._file)
            self.settings = Settings(**stored["settings"])
            self.listed = {name: ListedFile(**fields) for name, fields in stored["listed"].items()}
        else:
            self.save()
        self.captions = dict(self._journal_entries())
        self._model_texts = set(self.captions.values())

    def save(self) -> None:
        """Store the settings and `listed`."""
        listed = {name: file._asdict() for name, file in self.listed.items()}
        contents = _versioned("prepared dataset", settings=dataclasses.asdict(self.settings), listed=listed)
        write_text(self._file, contents, durable=True)

    def start_again(self, settings: Settings) -> None:
        """Forget every file's clips, and take other settings. The captions are kept."""
        if (self.folder / "clips").exists():
            shutil.rmtree(self.folder / "clips")
        self.settings, self.listed = settings, {}
        self.save()

    def clips(self, signature: str) -> list[Clip] | None:
        """Return the clips of the file with this signature, or None if it has yet to be analyzed."""
        if not self.strips_file(signature).exists():
            return None
        path = self._clips_file(signature)
        try:
            stored = read_json(path)
        except UserError:  # It is missing, or a power cut left it empty.
            return None
        return [Clip(**fields) for fields in read_versioned("prepared clips", stored, path)["clips"]]

    def save_clips(self, signature: str, clips: list[Clip]) -> None:
        """Store the clips of the file with this signature."""
        write_text(self._clips_file(signature), _versioned("prepared clips", clips=[vars(clip) for clip in clips]))

    def strips_file(self, signature: str) -> Path:
        """Return the file for the pictures of the clips. It must be in place before they are saved."""
        return self._clips_file(signature).with_suffix(".strips")

    def strip(self, signature: str, clip: Clip) -> bytes:
        """Return the JPEG of one of a file's clips."""
        offset, length = clip.strip
        with self.strips_file(signature).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def add_caption(self, key: str, caption: str) -> None:
        """Store a model's caption at once. Any thread may call this."""
        with self._journal_lock, self._journal.open("a", encoding="ascii") as file:
            # The newline comes first, so a line that a kill cut short cannot spoil the next one.
            file.write("\n" + json.dumps([key, caption]))
            self.captions[key] = caption
            self._model_texts.add(caption)

    def is_model_caption(self, caption: object) -> bool:
        """Return whether a row's caption is just as a model wrote it."""
        return isinstance(caption, str) and caption in self._model_texts

    def _journal_entries(self) -> Iterator[tuple[str, str]]:
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else []:
            with suppress(ValueError):
                key, caption = json.loads(line)
                yield key, caption

    def _clips_file(self, signature: str) -> Path:
        return self.folder / "clips" / f"{signature}.json"


def _versioned(kind: str, **contents: Any) -> str:
    return json.dumps({"format_version": current_version(kind), **contents})
