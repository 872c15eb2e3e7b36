"""Tells a file's format from its first bytes, and explains the files that are mistaken for weights."""

from pathlib import Path

from vidtune.errors import UserError

_HEAD_BYTES = 512
# A safetensors file starts with the length of its header, for which the library allows no more than this.
_LONGEST_SAFETENSORS_HEADER = 100_000_000
# The pickle of the number with which `torch.save` started a file before PyTorch 1.6.
_LEGACY_TORCH_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def recognize(path: Path) -> str:
    """Return "safetensors", "pickle" or "gguf", or raise a `UserError` that says what the file is instead."""
    head = _read_head(path)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LONGEST_SAFETENSORS_HEADER:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "pickle"
    if head.startswith(b"GGUF"):
        return "gguf"
    raise UserError(f"{path} {_explain(head)}")


def _read_head(path: Path) -> bytes:
    try:
        if path.is_symlink() and not path.exists():
            raise UserError(
                f"{path} is a link to {path.readlink()}, which does not exist. Download the file again, or copy it "
                "with `cp -L`, which follows links."
            )
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if not path.is_file():
            raise UserError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _explain(head: bytes) -> str:
    """Say what a file is and what to do about it, to follow its path."""
    if not head:
        return "is empty. Download or copy it again."
    if not any(head):
        return "starts with nothing but zeros, as an unfinished download does. Download or copy it again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, and not the file that it points to. Run `git lfs pull` in its repository."
    if head.decode("utf-8-sig", errors="replace").lstrip().startswith("<"):
        return (
            "is a web page. Log in if the site asks for that, and download the file itself. "
            "On Hugging Face, its address has /resolve/ in place of /blob/."
        )
    if _LEGACY_TORCH_MAGIC in head[:32]:
        return (
            "is in the format of PyTorch before 1.6, which cannot be read a tensor at a time. "
            "Save it again with `torch.save(torch.load(OLD, map_location='cpu', weights_only=True), NEW)`."
        )
    return "is not a safetensors, PyTorch or GGUF file. Check the path, or download the file again."
