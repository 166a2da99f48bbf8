"""Which settings must agree: between parties, and between a run and its resumption.

A stored run or a peer of an earlier release does not know the keys that were added since, and
behaves as their defaults do. So a new key's default must be what the program did without it.
"""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping

from pydantic import BaseModel

from dpzv.config.loading import flatten
from dpzv.config.schema import SERVER, Config

# Every peer of protocol 1 expects these, and refuses any other that has a value.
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
# A key that parties must agree on goes here. It is sent only when it is not at its default.
_SHARED_IF_CHANGED: tuple[str, ...] = ()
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


class Settings(dict[str, str]):
    """Dotted keys with their values as text. `at_default` names those that hold their default."""

    at_default: frozenset[str] = frozenset()


def matching_setting(config: Config, local: bool) -> dict[str, str]:
    return {"data.matching": _show("psi" if config.matches_privately(local) else "plain")}


def shared_settings(config: Config, client: str, local: bool) -> dict[str, str]:
    """What a client and the server compare. Values are text, since JSON has no `inf`."""
    flat = flatten(config.model_dump())
    changed = set(_SHARED_IF_CHANGED).difference(_at_default(config, ""))
    shared = {key: flat[key] for key in (*_SHARED, *sorted(changed))}
    shared["model.embedding_dim"] = config.client(client).embedding_dim
    if config.data.dataset:
        shared["data.clients"] = len(config.client_names)
    return {key: _show(value) for key, value in shared.items()} | matching_setting(config, local)


def lasting_settings(config: Config, party: str) -> Settings:
    """What a party must keep when it resumes."""
    section, prefix = config.party(party), f"{config.section_name(party)}."
    flat = flatten(config.model_dump(exclude={"clients", SERVER}))
    flat |= flatten(section.model_dump(), prefix)
    if party == SERVER:
        flat["clients"] = list(config.client_names)
    usual = {key for key in _at_default(config, "") if not key.startswith("clients")}
    return _settings(flat, usual.union(_at_default(section, prefix)), _FREE)


def all_settings_but(config: BaseModel, free: Iterable[str]) -> Settings:
    """What a run of any other schema must keep. `free` holds patterns such as "model.cache_*"."""
    return _settings(flatten(config.model_dump()), _at_default(config, ""), tuple(free))


def first_difference(
    ours: Mapping[str, str], theirs: Mapping[str, object]
) -> tuple[str, str, str] | None:
    """The key, our value and theirs. A key that only they have is a difference too.

    A key that only we have is none, if `ours` are `Settings` and it holds its default.
    """
    unknown = ours.at_default - theirs.keys() if isinstance(ours, Settings) else frozenset()
    for key in {**ours, **theirs}:
        left, right = ours.get(key, "unset"), str(theirs.get(key, "unset"))
        if left != right and key not in unknown:
            return key[:80], left, right[:200]
    return None


def _settings(
    flat: Mapping[str, object], at_default: Iterable[str], free: tuple[str, ...]
) -> Settings:
    settings = Settings(
        (key, _show(value))
        for key, value in flat.items()
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in free)
    )
    settings.at_default = frozenset(at_default)
    return settings


def _at_default(section: object, prefix: str) -> Iterator[str]:
    if isinstance(section, Mapping):
        for name, inner in section.items():
            yield from _at_default(inner, f"{prefix}{name}.")
    elif isinstance(section, BaseModel):
        for name, field in type(section).model_fields.items():
            value = getattr(section, name)
            if value == field.get_default(call_default_factory=True):
                yield from flatten({name: value}, prefix)
            yield from _at_default(value, f"{prefix}{name}.")


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)
