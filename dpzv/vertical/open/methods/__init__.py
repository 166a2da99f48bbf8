"""The open protocol's methods. Each is one module here, and one line in `config/methods.py`."""

import importlib

from dpzv.config.methods import OPEN_METHODS
from dpzv.vertical.open.methods.base import Method


def method_class(name: str) -> type[Method]:
    module, _, attribute = OPEN_METHODS[name].partition(":")
    found: type[Method] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found
