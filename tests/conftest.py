"""Fixtures for all tests.

Each imports what it needs itself. xdist's controller also loads this file, and would otherwise spend ten seconds on
importing torch before it starts any test.
"""

import os

# Before any library is imported: tests reach no network.
os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
# Miniatures gain nothing from threads, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
# Otherwise each of some two hundred child processes would compile vidtune again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import functools
import gc

import pytest


def pytest_collection_modifyitems(items):
    """Start with the folders whose tests take longest, so that no process is left to finish one of them alone."""
    items.sort(key=lambda item: item.path.parent.name not in ("e2e", "launch"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["VIDTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _short_collections():
    """Jobs collect garbage to free their models. Without this, each collection walks every imported library."""
    gc.freeze()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A miniature's pipeline folder, made once."""
    import miniatures

    @functools.cache
    def folder(name, wide):
        return miniatures.save(name, tmp_path_factory.mktemp(name), wide)

    return lambda name, wide=False: folder(name, wide)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Five captioned videos: three square, one wide and one upright."""
    from harness import write_clip

    folder = tmp_path_factory.mktemp("clips")
    for number, size in enumerate([(64, 64), (64, 64), (48, 48), (32, 96), (96, 32)]):
        write_clip(folder / f"{number}.mp4", f"clip number {number}", frames=12, size=size, seed=number)
    return folder


@pytest.fixture
def jobs(tmp_path, folder_of, clips):
    from harness import Jobs

    return Jobs(tmp_path, folder_of, clips)
