import tomllib

import pytest

from dpzv.config import build_config
from dpzv.config.loading import to_toml
from dpzv.config.settings import (
    first_difference,
    lasting_settings,
    offered_settings,
    shared_settings,
)
from dpzv.errors import InputError

OPEN = {"data": {"dataset": "digits"}}
SEALED = OPEN | {"method": "sealed", "sealed": {"labels": "encrypted"}}
NUMBERS = {"sealed": {"bits": 4, "rounds": 2, "scores": 3, "max_bits_per_row": 24}}


def shared(tree, changes=None):
    return shared_settings(build_config(tree, changes), "client1", True)


def test_the_method_names_the_protocol():
    assert build_config(OPEN).protocol == "open"
    config = build_config(SEALED, NUMBERS)
    assert config.protocol == "sealed"
    assert build_config(tomllib.loads(to_toml(config))) == config


@pytest.mark.parametrize(
    ("tree", "changes", "message"),
    [
        (OPEN, {"method": "sealed"}, '(?s)"encrypted".*follow the protocol.*"randomised".*any cl'),
        (OPEN, {"sealed.labels": "encrypted"}, 'sealed.labels is set, so set method = "sealed"'),
        (OPEN, {"sealed.max_bits_per_row": 8}, 'max_bits_per_row is set, so set method = "sealed"'),
        (SEALED, {"sealed.labels": "randomized"}, 'sealed.labels is spelt "randomised"'),
        (SEALED, {"sealed.labels": "plain"}, "must be 'encrypted' or 'randomised'"),
        (SEALED, {"sealed": {"labels": "randomised", "rounds": 2}}, "sealed.rounds must be 1"),
        (SEALED, {"sealed.bits": 17}, "sealed.bits must be less than or equal to 16"),
        (SEALED, {"sealed.rounds": 0}, "sealed.rounds must be greater than or equal to 1"),
        (SEALED, {"sealed.scores": 65}, "sealed.scores must be less than or equal to 64"),
        (SEALED, {"sealed.max_bits_per_row": 8193}, "less than or equal to 8192"),
        (SEALED, {"upload.epsilon": 8}, "does not work with upload.epsilon"),
        (SEALED, {"privacy.accounting": "paper"}, "does not work with privacy.accounting"),
        (SEALED, {"head.private": False}, "does not work with head.private"),
        (SEALED, {"model.head": "mine:head"}, "does not work with model.head"),
        (SEALED, {"network.on_lost": "continue"}, "does not work with network.on_lost"),
        (SEALED, {"model.encoder": "cnn"}, 'clients.client1 has tune = "full"'),
    ],
)
def test_a_bad_sealed_config_is_explained(tree, changes, message):
    with pytest.raises(InputError, match=message):
        build_config(tree, changes)


def test_a_frozen_backbone_is_allowed():
    config = build_config(SEALED, {"model": {"encoder": "cnn", "tune": "head"}})
    assert config.client("client1").tune == "head"


def test_parties_compare_the_label_channel_and_not_the_numbers():
    assert first_difference(shared(SEALED), shared(SEALED, NUMBERS)) is None
    other = shared(SEALED, {"sealed.labels": "randomised"})
    assert first_difference(shared(SEALED), other)[0] == "sealed.labels"
    offered = offered_settings(build_config(SEALED, NUMBERS), "client1")
    assert [key for key in offered if key.startswith("sealed.")] == ["sealed.labels"]


def test_an_open_method_neither_sends_nor_stores_sealed_keys():
    plain, swept = (build_config(tree, {"method": "frozen"}) for tree in (OPEN, SEALED))
    assert shared_settings(swept, "client1", True) == shared_settings(plain, "client1", True)
    assert offered_settings(swept, "client1") == offered_settings(plain, "client1")
    assert lasting_settings(swept, "server") == lasting_settings(plain, "server")
    assert "sealed" not in to_toml(plain)


def test_a_sealed_run_keeps_its_numbers_on_resume():
    stored = dict(lasting_settings(build_config(SEALED, NUMBERS), "server"))
    now = lasting_settings(build_config(SEALED, NUMBERS | {"sealed.bits": 5}), "server")
    assert first_difference(now, stored) == ("sealed.bits", "5", "4")
