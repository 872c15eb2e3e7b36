"""Refuses configs that describe another network than the released one.

Upstream's config files have switches for several generations of the model. Most of them change what the network
computes without changing a tensor's shape, so the weights would load and then give wrong results.
"""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from vidtune.errors import UserError


def require_value(key: str, found: Any, supported: Any) -> None:
    """Raise UserError unless the config's `key` has the one value that is implemented."""
    if found != supported:
        raise UserError(
            f"This model's config.json sets {key} to {found!r}, and vidtune implements only {supported!r}, as in "
            "EasyAnimate V3. Use one of the EasyAnimateV3-XL-2-InP models, or a fine-tune of one."
        )


def require_defaults(model_class: type, config: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Raise UserError unless each of `keys` has its default value in the constructor of `model_class`."""
    parameters = inspect.signature(model_class).parameters
    for key in keys:
        require_value(key, config[key], parameters[key].default)
