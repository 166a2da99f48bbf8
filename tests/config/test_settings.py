"""Keys that a stored run or a peer does not know."""

import pytest

from dpzv.config import Config, schema, settings
from dpzv.config.settings import (
    all_settings_but,
    first_difference,
    lasting_settings,
    shared_settings,
)

TREE = {"server": {"label": "y"}, "clients": {"bank": {"columns": {"age": {"range": [0.0, 9.0]}}}}}


class Extra(schema.Section):
    bits: int = 64


class Train(schema.Train):
    warm: bool = False


class Column(schema.Column):
    scale: str = "linear"


class Client(schema.Client):
    columns: dict[str, Column] = {}  # noqa: RUF012
    skip: list[str] = []  # noqa: RUF012


class Later(Config):
    """The config of a later release."""

    extra: Extra = Extra()
    train: Train = Train()
    clients: dict[str, Client] = {}  # noqa: RUF012


def bank(**keys):
    return {"clients": {"bank": TREE["clients"]["bank"] | keys}}


@pytest.mark.parametrize(
    ("changes", "caught"),
    [
        ({}, None),
        ({"train": {"warm": False}, "extra": {"bits": 64}}, None),
        ({"train": {"warm": True}}, ("train.warm", "True", "unset")),
        ({"extra": {"bits": 32}}, ("extra.bits", "32", "unset")),
        (bank(skip=["a"]), ("clients.bank.skip", "['a']", "unset")),
        (
            bank(columns={"age": {"range": [0.0, 9.0], "scale": "log"}}),
            ("clients.bank.columns.age.scale", "'log'", "unset"),
        ),
    ],
)
def test_a_key_that_a_stored_run_lacks_must_hold_its_default(changes, caught):
    earlier, later = Config.model_validate(TREE), Later.model_validate(TREE | changes)
    stored = dict(lasting_settings(earlier, "bank"))
    assert first_difference(lasting_settings(later, "bank"), stored) == caught
    stored = dict(all_settings_but(earlier, ["device"]))
    assert first_difference(all_settings_but(later, ["device"]), stored) == caught


def test_a_stored_key_cannot_go_back_to_its_default():
    stored = dict(lasting_settings(Later.model_validate(TREE | {"extra": {"bits": 32}}), "server"))
    now = lasting_settings(Later.model_validate(TREE), "server")
    assert first_difference(now, stored) == ("extra.bits", "64", "32")


def test_a_new_shared_key_is_sent_only_when_it_is_changed(monkeypatch):
    earlier = shared_settings(Config.model_validate(TREE), "bank", True)
    monkeypatch.setattr(settings, "_SHARED_IF_CHANGED", ("train.warm",))
    assert shared_settings(Later.model_validate(TREE), "bank", True) == earlier
    changed = shared_settings(Later.model_validate(TREE | {"train": {"warm": True}}), "bank", True)
    assert first_difference(earlier, changed) == ("train.warm", "unset", "True")
    assert first_difference(changed, earlier) == ("train.warm", "True", "unset")
