"""The training settings that a client without a config of its own takes from the server."""

from collections.abc import Mapping

from dpzv.config import Config
from dpzv.config.loading import flatten
from dpzv.errors import InputError
from dpzv.text import quote

# Numbers and fixed choices only. The handshake also compares `data.*`, but those keys say what a
# client reads and how it shows its IDs, so they stay the client's own.
ACCEPTED = (
    "method",
    "seed",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.accounting",
    "model.embedding_dim",
    "model.init",
    "model.features",
    "model.components",
    "train.epochs",
    "train.steps",
    "train.batch_size",
    "train.directions",
    "train.direction_shape",
    "train.smoothing",
    "train.rate",
    "train.codec",
)


def offer(config: Config, client: str) -> dict[str, str | int | float]:
    flat = flatten(config.model_dump())
    flat["model.embedding_dim"] = config.client(client).embedding_dim
    return {key: flat[key] for key in ACCEPTED if flat[key] is not None}


def accept(offered: Mapping[str, object]) -> Mapping[str, object]:
    """The config's schema checks the values."""
    for key in offered:
        if key not in ACCEPTED:
            raise InputError(
                f"the server sent the setting {quote(key)}, which a client never takes from a run. "
                "Check that both have the same release of dpzv."
            )
    return offered
