"""The open protocol's methods. Each is one module here, and one line in `config/methods.py`."""

import importlib

from dpzv.config.methods import OPEN_METHODS, is_external, public_name
from dpzv.errors import InputError
from dpzv.text import quote
from dpzv.vertical.open.methods.base import Method

_external: dict[str, type[Method]] = {}  # by public name


def load_method(stated: str | None) -> None:
    """Make a user's method known. `stated` must come from this party's own config."""
    if stated and is_external(stated):
        from dpzv.vertical.open.methods.external import adapt

        _external[public_name(stated)] = adapt(stated)


def method_class(name: str) -> type[Method]:
    """It runs no user's file, so the name may be a peer's, or a stored one."""
    if is_external(name):
        if public_name(name) not in _external:
            raise InputError(f"the method {quote(name)} is not the one in this party's config")
        return _external[public_name(name)]
    module, _, attribute = OPEN_METHODS[name].partition(":")
    found: type[Method] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found
