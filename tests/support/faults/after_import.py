"""Patches a module just after it is imported, so that a test can plant a fault in processes that it does not import."""

import importlib.machinery
import sys


class _Finder:
    def __init__(self, name, patch):
        self.name, self.patch = name, patch

    def find_spec(self, name, path=None, target=None):
        if name != self.name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def after_import(name):
    """A decorator for a function that gets the module `name` whenever that has been imported."""
    return lambda patch: sys.meta_path.insert(0, _Finder(name, patch))
