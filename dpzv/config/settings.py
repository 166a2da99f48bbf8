"""Which settings must agree: between parties, and between a run and its resumption."""

import fnmatch
from collections.abc import Mapping

from dpzv.config.loading import flatten
from dpzv.config.schema import SERVER, Config

_SHARED = (
    "method",
    "seed",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.accounting",
    "data.dataset",
    "data.side",
    "data.cut",
    "data.text",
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
# Where files lie and how processes run may change between attempts.
_FREE = (
    "device",
    "network.transport",
    "network.timeout",
    "data.root",
    "data.matching",
    "privacy.ledger",
    "train.max_staleness",
    "train.micro_batch",
    "train.recompute",
    "model.cache_dir",
    "*.cache",
    "*.pretrained",  # a fingerprint of the weights is compared instead
    "*.data",
    "*.test_data",
    "*.device",
    "*.threads",
    "*.delay",
)


def matching_setting(config: Config, local: bool) -> dict[str, str]:
    return {"data.matching": _show("psi" if config.matches_privately(local) else "plain")}


def shared_settings(config: Config, client: str, local: bool) -> dict[str, str]:
    """What a client and the server compare. Values are text, since JSON has no `inf`."""
    flat = flatten(config.model_dump())
    shared = {key: flat[key] for key in _SHARED}
    shared["model.embedding_dim"] = config.client(client).embedding_dim
    if config.data.dataset:
        shared["data.clients"] = len(config.client_names)
    return {key: _show(value) for key, value in shared.items()} | matching_setting(config, local)


def lasting_settings(config: Config, party: str) -> dict[str, str]:
    """What a party must keep when it resumes."""
    flat = flatten(config.model_dump(exclude={"clients", SERVER}))
    flat |= flatten(config.party(party).model_dump(), f"{config.section_name(party)}.")
    if party == SERVER:
        flat["clients"] = list(config.client_names)
    return {
        key: _show(value)
        for key, value in flat.items()
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _FREE)
    }


def first_difference(
    ours: Mapping[str, str], theirs: Mapping[str, object]
) -> tuple[str, str, str] | None:
    """The key, our value and theirs. A key that only they have is a difference too."""
    for key in {**ours, **theirs}:
        left, right = ours.get(key, "unset"), str(theirs.get(key, "unset"))
        if left != right:
            return key[:80], left, right[:200]
    return None


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)
