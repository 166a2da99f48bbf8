"""Keys that a stored run or a peer does not know."""

from typing import Annotated

import pytest

from dpzv.config import Config, schema
from dpzv.config.marks import SHARED_IF_CHANGED
from dpzv.config.settings import (
    first_difference,
    fixed_settings,
    lasting_settings,
    shared_settings,
)

TREE = {"server": {"label": "y"}, "clients": {"bank": {"columns": {"age": {"range": [0.0, 9.0]}}}}}


class Extra(schema.Section):
    bits: int = 64


class Train(schema.Train):
    warm: Annotated[bool, SHARED_IF_CHANGED] = False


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
    stored = dict(fixed_settings(earlier))
    assert first_difference(fixed_settings(later), stored) == caught


def test_a_stored_key_cannot_go_back_to_its_default():
    stored = dict(lasting_settings(Later.model_validate(TREE | {"extra": {"bits": 32}}), "server"))
    now = lasting_settings(Later.model_validate(TREE), "server")
    assert first_difference(now, stored) == ("extra.bits", "64", "32")


def test_a_new_shared_key_is_sent_only_when_it_is_changed():
    earlier = shared_settings(Config.model_validate(TREE), "bank", True)
    assert shared_settings(Later.model_validate(TREE), "bank", True) == earlier
    changed = shared_settings(Later.model_validate(TREE | {"train": {"warm": True}}), "bank", True)
    assert first_difference(earlier, changed) == ("train.warm", "unset", "True")
    assert first_difference(changed, earlier) == ("train.warm", "True", "unset")


def test_only_keys_marked_free_may_change_on_resume():
    stored = dict(lasting_settings(Config.model_validate(TREE), "bank"))
    moved = TREE | bank(data="/elsewhere.csv", threads=2) | {"network": {"timeout": 5.0}}
    assert first_difference(lasting_settings(Config.model_validate(moved), "bank"), stored) is None
    other = lasting_settings(Config.model_validate(TREE | bank(decimal=",")), "bank")
    assert first_difference(other, stored) == ("clients.bank.decimal", "','", "unset")


def test_a_class_may_be_named_like_a_free_key():
    def settings(weight):
        server = {"label": "y", "class_weights": {"delay": weight}}
        return lasting_settings(Config.model_validate(TREE | {"server": server}), "server")

    key = "server.class_weights.delay"
    assert first_difference(settings(3.0), dict(settings(2.0))) == (key, "3.0", "2.0")
    stored_without = {name: value for name, value in settings(3.0).items() if name != key}
    assert first_difference(settings(3.0), stored_without) is None
