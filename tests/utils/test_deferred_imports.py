"""A deferred module is imported only when it is used, and then behaves as it would have."""

import gc
import importlib
import importlib.util
import sys

import pytest

from vidtune.utils.imports import deferred_import, without_garbage_collection


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Install the package `slow_library`, and return a function that counts how often its code has run."""
    package, log = tmp_path / "slow_library", tmp_path / "log"
    package.mkdir()
    log.touch()
    (package / "__init__.py").write_text(f"with open({str(log)!r}, 'a') as log:\n    log.write('x')\nvalue = 3\n")
    (package / "part.py").write_text("from slow_library import value\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: len(log.read_text())
    for name in ("slow_library", "slow_library.part"):
        sys.modules.pop(name, None)


def test_the_module_runs_once_when_an_attribute_is_first_read(ran):
    with deferred_import("slow_library"):
        import slow_library

        assert importlib.util.find_spec("slow_library")
        assert ran() == 0
        assert slow_library.value == slow_library.value == 3
    assert importlib.import_module("slow_library").value == 3
    assert ran() == 1


def test_importing_a_submodule_runs_the_package_first(ran):
    with deferred_import("slow_library"):
        assert importlib.import_module("slow_library.part").value == 3
    assert ran() == 1


def test_after_the_context_imports_are_real_and_the_stand_in_still_works(ran):
    with deferred_import("slow_library"):
        stand_in = importlib.import_module("slow_library")
    importlib.import_module("slow_library")
    assert ran() == 1
    assert stand_in.value == 3
    assert ran() == 1


@pytest.mark.parametrize("name", ["absent_library", "absent_library.part"])
def test_a_module_that_is_not_installed_stays_so(name):
    with deferred_import(name), pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def test_garbage_is_collected_again_after_a_failed_import():
    with pytest.raises(ImportError), without_garbage_collection():
        assert not gc.isenabled()
        importlib.import_module("absent_library")
    assert gc.isenabled()
