"""Which settings must agree: between parties, and between a run and its resumption.

A stored run or a peer of an earlier release does not know the keys that were added since, and
behaves as their defaults do. So a new key's default must be what the program did without it.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from dpzv.config.loading import flatten
from dpzv.config.marks import FREE, OFFERED, SHARED, SHARED_IF_CHANGED, fields, marked
from dpzv.config.methods import public_name
from dpzv.config.schema import SERVER, Client, Config

# Left unset, these follow the run's terms. They are compared as what they then fall back to, which
# is what peers and stored runs of protocol 1 hold for them.
_FALLBACKS = {"train.direction_shape": "unit", "train.codec": "fp16"}


class Settings(dict[str, str]):
    """Dotted keys with their values as text. `at_default` names those that hold their default."""

    at_default: frozenset[str] = frozenset()


def matching_setting(config: Config, local: bool) -> dict[str, str]:
    return {"data.matching": _show("psi" if config.matches_privately(local) else "plain")}


def shared_settings(config: Config, client: str, local: bool) -> dict[str, str]:
    """What a client and the server compare. Values are text, since JSON has no `inf`."""
    values, usual = _with_fallbacks(_values_for(config, client)), set(_at_default(config))
    changed = [key for key in marked(config, SHARED_IF_CHANGED) if key not in usual]
    shared = {key: values[key] for key in (*marked(config, SHARED), *changed) if key in values}
    if config.data.dataset:
        shared["data.clients"] = len(config.client_names)
    return {key: _show(value) for key, value in shared.items()} | matching_setting(config, local)


def offered_settings(config: Config, client: str) -> dict[str, Any]:
    """What a Flower server passes on to a client that has no config."""
    values = _values_for(config, client)
    return {key: values[key] for key in marked(config, OFFERED) if values.get(key) is not None}


def lasting_settings(config: Config, party: str) -> Settings:
    """What a party must keep when it resumes."""
    section, prefix = config.party(party), f"{config.section_name(party)}."
    flat = flatten(config.model_dump(exclude={"clients", SERVER, *_unused(config)}))
    flat = _with_fallbacks(flat) | flatten(section.model_dump(), prefix)
    if party == SERVER:
        flat["clients"] = list(config.client_names)
    usual = {key for key in _at_default(config) if not key.startswith("clients")}
    usual.update(_at_default(section, prefix))
    # Stored runs may lack the weight of a class that is named like a free key, such as "delay".
    free_names = marked(Client(), FREE)
    usual.update(key for key in flat if key.rpartition(".")[2] in free_names)
    return _settings(flat, usual, {*marked(config, FREE), *marked(section, FREE, prefix)})


def fixed_settings(config: BaseModel) -> Settings:
    """What a run of any other schema must keep: every key that is not marked FREE."""
    return _settings(flatten(config.model_dump()), _at_default(config), marked(config, FREE))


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


def _with_fallbacks(values: dict[str, Any]) -> dict[str, Any]:
    return values | {key: values[key] or fallback for key, fallback in _FALLBACKS.items()}


def _unused(config: Config) -> set[str]:
    return set() if config.protocol == "sealed" else {"sealed"}


def _values_for(config: Config, client: str) -> dict[str, Any]:
    values = flatten(config.model_dump(exclude={"clients", *_unused(config)}))
    return values | {
        "method": config.method and public_name(config.method),
        "model.embedding_dim": config.client(client).embedding_dim,
    }


def _settings(
    flat: Mapping[str, object], at_default: Iterable[str], free: Container[str]
) -> Settings:
    settings = Settings((key, _show(value)) for key, value in flat.items() if key not in free)
    settings.at_default = frozenset(at_default)
    return settings


def _at_default(section: BaseModel, prefix: str = "") -> Iterator[str]:
    for key, field, value in fields(section, prefix):
        if value == field.get_default(call_default_factory=True):
            yield from flatten({key: value})


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)
