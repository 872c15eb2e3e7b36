"""Shortens the imports with which every job begins."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector during large imports, and keep what they create out of all later collections.

    Imports create millions of objects and almost no garbage, and each full collection walks through all of them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def deferred_import(name: str) -> Iterator[None]:
    """Make `import NAME` inside the context give a stand-in, which imports the module when an attribute is first read.

    This is for a slow module that a library imports whenever it is installed, but seldom uses. The standard library's
    `LazyLoader` cannot do this before Python 3.13, since the `import` statement itself makes it load the module.
    """
    installed = name not in sys.modules and importlib.util.find_spec(name.partition(".")[0])
    spec = importlib.util.find_spec(name) if installed else None
    if spec is None:
        yield
        return
    stand_in = importlib.util.module_from_spec(spec)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def read_attribute(attribute: str) -> Any:
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    vars(stand_in)["__getattr__"] = read_attribute
    vars(stand_in).pop("__path__", None)  # Importing a submodule reads this, and so imports the real package first.
    sys.modules[name] = stand_in
    try:
        yield
    finally:
        withdraw()
