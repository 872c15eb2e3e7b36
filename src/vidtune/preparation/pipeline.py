"""The steps of `vidtune prepare`, in order."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vidtune.config.text_values import shell_override
from vidtune.config.validate_data import is_url
from vidtune.errors import UserError
from vidtune.preparation.analysis import analyze
from vidtune.preparation.captions import Captioner, Captioning, caption_rows
from vidtune.preparation.clips import Settings
from vidtune.preparation.footage import SourceFile, list_footage
from vidtune.preparation.manifest import Manifest, Row, file_name, flags_of, has_caption
from vidtune.preparation.merging import update_manifest
from vidtune.preparation.options import DEFAULT_CLIP_SECONDS, DEFAULT_SIZE, Options
from vidtune.preparation.review import ReviewPage
from vidtune.preparation.state import State, locked
from vidtune.utils import console
from vidtune.utils.import_warnings import quiet_import_warnings

_MAX_FILES_NAMED = 20


def prepare(options: Options) -> dict[str, Any]:
    """Write or update the manifest and the review page in `options.out`, and return what `--json` prints."""
    manifest, page = Manifest(options.out), ReviewPage(options.out)
    # Whatever can be refused is refused before the footage is decoded.
    manifest.require_writable()
    page.require_writable()
    manifest.read()
    files, unusable = list_footage(options.folder, options.out, options.encoding)
    captioner = _open_captioner(options.captioner, options.captioner_model) if options.captioner else None

    with locked(options.out):
        state = _open_state(options, manifest)
        new = [file for file in files if state.clips(file.signature) is None]
        console.say(f"Files in {options.folder}: {len(files) + len(unusable)}, of which {len(new)} to analyze.")
        unusable |= analyze(new, state)
        usable = [file for file in files if file.path not in unusable]
        _report_unusable(unusable, nothing_left=not usable)
        rows = update_manifest(manifest, usable, state)
        if captioner:
            captioning = Captioning(captioner, options.caption_prompt, options.caption_frames, options.recaption)
            caption_rows(manifest, state, captioning)
            rows = manifest.read()
        page.write(rows, unusable, manifest, state)

    summary = {
        "manifest": str(manifest.path),
        "review": str(page.path),
        "clips": len(rows),
        "files": len(set(map(file_name, rows))),
        "analyzed": sum(file.path not in unusable for file in new),
        "uncaptioned": sum(not has_caption(row) for row in rows),
        "flags": dict(Counter(name for row in rows for name in flags_of(row)).most_common()),
        "unusable": {str(path): reason for path, reason in unusable.items()},
    }
    _warn_about_rows(rows, usable, captioner)
    _print_summary(summary)
    return summary


def _open_captioner(name: str, model: str | None) -> Captioner:
    # Each is imported only when it is used, since importing torch takes longer than analyzing a small dataset.
    if is_url(name):
        from vidtune.preparation.endpoint_captioner import EndpointCaptioner

        return EndpointCaptioner(name, model)
    quiet_import_warnings()
    from vidtune.preparation.local_captioner import LocalCaptioner

    return LocalCaptioner(name)


def _open_state(options: Options, manifest: Manifest) -> State:
    """Open the dataset's state. A flag that is left out means what it did in the last run."""
    state = State(options.out, Settings(DEFAULT_CLIP_SECONDS, DEFAULT_SIZE))
    stored = state.settings
    wanted = Settings(options.clip_seconds or stored.clip_seconds, options.size or stored.size)
    if wanted != stored:
        if manifest.path.exists():
            raise UserError(
                f"{options.out} was prepared with --clip-seconds {stored.clip_seconds:g} --size {stored.size[0]} "
                f"{stored.size[1]}, and its rows follow from those. Leave out these flags, or choose another --out."
            )
        state.start_again(wanted)
    return state


def _report_unusable(unusable: dict[Path, str], nothing_left: bool) -> None:
    for path, reason in list(unusable.items())[:_MAX_FILES_NAMED]:
        console.warn(console.printable(f"leaving out {path}: {reason}."))
    if nothing_left:
        raise UserError(f"None of the {len(unusable)} files can be read. The warnings above give the reasons.")
    if len(unusable) > _MAX_FILES_NAMED:
        console.warn(f"{len(unusable) - _MAX_FILES_NAMED} more files are left out. The review page lists them.")


def _warn_about_rows(rows: Sequence[Row], files: Sequence[SourceFile], captioner: Captioner | None) -> None:
    captions = {file.name: file.caption for file in files if file.caption}
    copies = Counter(
        file_name(row) for row in rows if has_caption(row) and row["caption"] == captions.get(file_name(row))
    )
    if shared := [name for name, count in copies.items() if count > 1]:
        console.warn(
            f"{len(shared)} files, such as {console.printable(shared[0])}, have one caption and several clips. "
            "Each clip has a copy of it, which may describe another shot."
        )
    if captioner and (others := sum(row.get("captioner", captioner.name) != captioner.name for row in rows)):
        console.warn(f"{others} clips keep another model's caption. To replace those, add --recaption.")
    for group, count in Counter(str(row["group"]) for row in rows if row.get("group")).most_common(1):
        if count > len(rows) / 2:
            console.warn(
                f"{count} of the {len(rows)} clips are in the group '{console.printable(group)}', and so on one side "
                "of the held-out split. If their files share only an intro, delete its rows and repeat this command."
            )


def _print_summary(summary: dict[str, Any]) -> None:
    console.say(f"Clips in {summary['manifest']}: {summary['clips']}.")
    if summary["flags"]:
        counts = ", ".join(f"{count} {name}" for name, count in summary["flags"].items())
        console.say(f"Flagged: {counts}. These clips train too, unless you delete their rows.")
    if summary["uncaptioned"]:
        console.say(f"Without a caption: {summary['uncaptioned']}. Write captions in the manifest, or use --captioner.")
    console.say(f"Review the clips in {summary['review']}, and then train:")
    console.say(f"  vidtune model=wan1_3b select=lora data=manifest {shell_override('data.path', summary['manifest'])}")
