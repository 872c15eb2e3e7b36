"""The keys of validation and tracking."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vidtune.config.checks import ABOVE_ZERO, NOT_NEGATIVE, Range, absolute, check_ranges
from vidtune.config.data import SIZE
from vidtune.errors import UserError, require_choice

if TYPE_CHECKING:
    from vidtune.config.schema import Config

_SAMPLES_FROM_DATA = 2


@dataclass
class ValidationConfig:
    enabled: bool = True
    every_steps: int | None = 100
    clips: int = 32
    levels: int = 5
    sample_every_steps: int | None = 250
    samples: int | None = None
    prompts: list[str] = field(default_factory=list)
    prompts_file: str | None = None
    images: list[str] = field(default_factory=list)
    negative_prompt: str = ""
    inference_steps: int | None = None
    guidance: float | None = None
    seed: int = 0
    size: list[int] | None = None
    frames: int | None = None

    @property
    def asks_for_samples(self) -> bool:
        """As opposed to getting them by default."""
        shaped = self.negative_prompt or self.inference_steps or self.guidance or self.seed or self.size or self.frames
        return bool(self.samples or self.prompts or self.images or shaped)

    def sample_count(self, steps: int | None = None) -> int:
        """`steps` is the length of the run. One that ends within a single interval samples only if asked to."""
        if self.samples is not None:
            return self.samples
        if given := max(len(self.prompts), len(self.images)):
            return given
        brief = steps is not None and steps < (self.sample_every_steps or 0)
        return 0 if brief and not self.asks_for_samples else _SAMPLES_FROM_DATA


@dataclass
class LoggerConfig:
    name: str = "local"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: str | None = None


_RANGES = {
    **dict.fromkeys(("every_steps", "sample_every_steps", "inference_steps", "frames"), ABOVE_ZERO),
    **dict.fromkeys(("clips", "samples"), NOT_NEGATIVE),
    "levels": Range("from 1 to 100", lambda value: 1 <= value <= 100),
    "guidance": Range("1 (no guidance) or more", lambda value: 1 <= value < 1000),
    "seed": Range("from 0 to 2**62", lambda value: 0 <= value <= 2**62),
    "size": SIZE,
}


def settle_watching(config: "Config") -> None:
    settle_validation(config.validation)
    logger = config.logger
    require_choice("logger.name", logger.name, ("local", "wandb", "tensorboard"))
    for key in ("project", "entity", "group", "run_name", "tags", "mode"):
        if getattr(logger, key) and logger.name != "wandb":
            raise UserError(f"logger.{key}={getattr(logger, key)} has an effect only with logger=wandb.")
    if logger.mode is not None:
        require_choice("logger.mode", logger.mode, ("online", "offline"))


def settle_validation(validation: ValidationConfig) -> None:
    check_ranges(validation, _RANGES, prefix="validation.")
    if validation.prompts_file is not None:
        # The run's config then holds the prompts themselves, and no longer needs the file.
        validation.prompts, validation.prompts_file = [*validation.prompts, *_lines(validation.prompts_file)], None
    validation.images = [str(absolute(image)) for image in validation.images]
    for image in validation.images:
        if not absolute(image).exists():
            raise UserError(
                f"validation.images: {image} does not exist. Give an image, or a video for its first frame."
            )
    prompts, images = len(validation.prompts), len(validation.images)
    if prompts != images and min(prompts, images) > 1:
        raise UserError(
            f"validation.prompts has {prompts} entries and validation.images has {images}. "
            "Give as many of each, or one to go with all of the other."
        )
    if validation.samples and validation.samples < max(prompts, images):
        raise UserError(
            f"validation.samples={validation.samples} would leave out some of the {max(prompts, images)} prompts or "
            "images. Raise it, or remove it."
        )


def _lines(name: str) -> list[str]:
    try:
        lines = [line.strip() for line in absolute(name).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UserError(f"validation.prompts_file={name} cannot be read: {reason}.") from error
    if not lines:
        raise UserError(f"validation.prompts_file={name} is empty. Write one prompt on each line.")
    return lines
