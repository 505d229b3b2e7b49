"""LiteRT's modules, imported at first use. Where LiteRT is not installed, only the tests that use it skip.

Use them inside tests and fixtures: an access during collection is an error without LiteRT.
"""

import importlib
import importlib.util

import pytest


class LazyModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest probes the globals of every test module
            raise AttributeError(attribute)
        package = self._name.partition(".")[0]
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs the oracle {package}, which is not installed")
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


litert_interpreter = LazyModule("ai_edge_litert.interpreter")
litert_schema = LazyModule("ai_edge_litert.schema_py_generated")
