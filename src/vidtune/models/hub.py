"""Parts read from the Hugging Face hub. Configs come first, and each part's weights only when needed."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from vidtune.errors import UserError
from vidtune.models.stored import FolderParts

_CONFIGS = ["*.json", "*/*.txt", "*/*.model", "*/*.jinja"]
_VARIANTS = ["*.fp16*", "*.bf16*"]


class HubParts(FolderParts):
    def __init__(self, folder: Path, repo: str) -> None:
        super().__init__(folder, repo)
        # Pinned, so that a push to the repository during a run cannot mix two versions.
        self.commit = folder.name

    def weight_files(self, name: str) -> list[Path]:
        try:
            return super().weight_files(name)
        except UserError:
            _download(self.origin, self.commit, [f"{name}/*.safetensors"])
            return super().weight_files(name)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        return [self.origin, self.commit, name]


def download_configs(repo: str, revision: str | None) -> Path:
    return _download(repo, revision, _CONFIGS)


def is_downloaded(repo: str, part: str) -> bool:
    """Whether the local hub cache holds that part's weights."""
    index = huggingface_hub.try_to_load_from_cache(repo, "model_index.json")
    return isinstance(index, str) and any(Path(index).parent.glob(f"{part}/*.safetensors"))


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=_VARIANTS
        )
    except GatedRepoError as error:
        raise UserError(f"{repo} is gated. Accept its licence on huggingface.co, then run `hf auth login`.") from error
    except (HfHubHTTPError, LocalEntryNotFoundError, ValueError) as error:
        at = f" at revision {revision}" if revision else ""
        raise UserError(
            f"model.path={repo} is not a folder, and {patterns[0]} could not be fetched "
            f"from the hub{at} ({type(error).__name__}).\n"
            "Check the name, the connection and `hf auth login`. To work offline, give a local folder, "
            "or set model.weights=random."
        ) from error
    except Exception as error:
        # Each transport (httpx, xet, the disk) has errors of its own, and they all have one remedy.
        raise UserError(
            f"Downloading {', '.join(patterns)} from {repo} failed: {error}\n"
            f"Check the connection and the free space in {huggingface_hub.constants.HF_HUB_CACHE} (HF_HOME moves it), "
            "then run the command again."
        ) from error
    return Path(folder)
