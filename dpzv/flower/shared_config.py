"""The training settings that a client without a config of its own takes from the server."""

from collections.abc import Mapping

from dpzv.config import Config
from dpzv.config.marks import OFFERED, marked
from dpzv.config.methods import METHODS
from dpzv.errors import InputError
from dpzv.text import quote

ACCEPTED = tuple(marked(Config.model_construct(), OFFERED))


def accept(offered: Mapping[str, object], demanded: Mapping[str, object]) -> dict[str, object]:
    """The server's settings, with those that the node states. The schema checks the values."""
    for key, value in offered.items():
        if key not in ACCEPTED:
            raise InputError(
                f"the server sent the setting {quote(key)}, which a client never takes from a run. "
                "Check that both have the same release of dpzv."
            )
        if key == "method" and value not in METHODS:
            raise InputError(
                f"the server asks for the method {quote(str(value))}, which is not built in. A "
                "client loads only the code that its own config names."
            )
        if demanded.get(key, value) != value:
            raise InputError(
                f"the server asks for {key} = {quote(str(value))}, but this node's config allows "
                f"only {quote(str(demanded[key]))}. Agree on one with the server's operator."
            )
    return {**offered, **demanded}
