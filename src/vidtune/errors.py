"""`UserError`, for problems that the user can mend, and helpers that word the common ones."""

import difflib
import errno
import importlib
from collections.abc import Iterable
from types import ModuleType

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR)


class UserError(Exception):
    """A problem that the user can mend, such as a wrong setting or a missing file.

    The command line shows it as a few lines, without a traceback. Its message should name the config key or the file,
    the offending value and a way out.
    """


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or all the choices if none is near."""
    options = sorted(choices)
    near = difflib.get_close_matches(word, options, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(options)}." if options else "There are none to choose from."


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    """Raise a `UserError` with a suggestion, unless the `value` of the config `key` is one of `choices`."""
    options = list(choices)
    if value not in options:
        raise UserError(f"{key}={value} is not known. {suggest(str(value), options)}")


def is_out_of_memory(error: BaseException, on_gpu: bool) -> bool:
    """Return whether an exception says that an allocation failed, on a GPU if `on_gpu`, and otherwise on the host."""
    if not on_gpu:
        return isinstance(error, MemoryError) or "DefaultCPUAllocator: " in str(error)
    # The class is matched by name because this module must not import torch. The texts are those of CUDA, cuBLAS, NCCL
    # and Triton, which allocate without PyTorch.
    texts = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "'out of memory'", "[CUDA]: out of memory")
    return type(error).__name__ == "OutOfMemoryError" or any(text in str(error) for text in texts)


def out_of_memory(what: str, activity: str, host: bool) -> str:
    """Return the message for a job that ran out of memory, with advice.

    Args:
        what: What happened, as a sentence without its full stop.
        activity: What the job was doing, to follow the word "while". It is empty if that is not known.
        host: Whether it was the host's memory that ran out, rather than the GPU's.
    """
    lines = [
        f"{what}, while {activity}." if activity else f"{what}.",
        "`vidtune plan` shows where the memory goes, and strategy=auto finds settings that fit.",
        "By hand: train.micro_batch=1, select=lora, precision=fp8, or a smaller data.size or data.frames.",
    ]
    if host:
        lines.append("The clips of three whole steps are loaded ahead, so a large train.batch_size fills host memory.")
        lines.append("Offloading, the encoders and checkpoint.background_gib take host memory too.")
    return "\n".join(lines)


def disk_problem(error: BaseException, activity: str = "") -> str | None:
    """Return the message for a full disk or a path that cannot be used, or None if `error` is anything else.

    Args:
        error: Any exception.
        activity: What the job was doing, to follow the word "while". It is empty if that is not known.
    """
    if not isinstance(error, OSError) or error.errno not in _FULL_DISK + _UNWRITABLE:
        return None
    what = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if error.errno in _FULL_DISK:
        advice = "Free some space on that disk, or choose a folder on another."
    else:
        advice = "Check that path and its permissions, or choose another."
    return f"{what}, while {activity}.\n{advice}" if activity else f"{what}.\n{advice}"


def import_extra(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or raise a `UserError` that says to install it or vidtune's `extra`.

    `package` is the name under which pip installs it, if that is not the module's.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{extra} needs {module}, which did not import ({error}).\n"
            f"Install it with `pip install {package or module.partition('.')[0]}`, or as vidtune's [{extra}] extra."
        ) from error
