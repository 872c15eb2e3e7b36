"""The keys of validation and tracking."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vidtune.errors import require_choice

if TYPE_CHECKING:
    from vidtune.config.schema import Config


@dataclass
class ValidationConfig:
    pass


@dataclass
class LoggerConfig:
    name: str = "local"


def settle_watching(config: "Config") -> None:
    require_choice("logger.name", config.logger.name, ("local",))
