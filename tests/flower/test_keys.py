import math
import subprocess
import sys
import tomllib

import pytest
from federations import REPOSITORY

from dpzv.config import load_config
from dpzv.config.settings import first_difference, offered_settings, shared_settings
from dpzv.errors import InputError
from dpzv.flower.keys import NodeKeys, RunKeys
from dpzv.flower.messages import without_flags

APP = tomllib.loads((REPOSITORY / "configs" / "flower" / "pyproject.toml").read_text())
DEFAULTS = APP["tool"]["flwr"]["app"]["config"]


def difference(server, client, name):
    return first_difference(
        shared_settings(server, name, False), shared_settings(client, name, False)
    )


def test_the_app_declares_every_run_key_with_its_default(run_config):
    assert set(DEFAULTS) == set(RunKeys.model_fields)
    assert RunKeys.parse(DEFAULTS | run_config) == RunKeys.parse(run_config)


def test_an_empty_run_config_names_what_is_missing():
    with pytest.raises(InputError, match="must set out, config, listen"):
        RunKeys.parse(DEFAULTS)


def test_set_changes_the_servers_config(run_config):
    config = RunKeys.parse(run_config | {"set": "privacy.epsilon=inf train.codec=int8"}).load()
    assert (config.privacy.epsilon, config.train.codec) == (math.inf, "int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"certs": ""}, "either certs .* or insecure=true"),
        ({"insecure": True}, "but not both"),
        ({"insecure": "false"}, "insecure must be a valid boolean"),
        ({"wait": 0}, "wait must be greater than 0"),
        ({"listen": "7443"}, "not an address"),
        ({"listen": "127.0.0.1:0"}, "the port that the clients dial"),
        ({"set": "train.epoch=2"}, "Did you mean 'train.epochs'"),
        ({"set": "method='dpzv"}, "cannot split"),
    ],
)
def test_a_bad_run_config_is_explained(run_config, change, message):
    def read():
        keys = RunKeys.parse(DEFAULTS | run_config | change)
        return keys.endpoint(), keys.load()

    with pytest.raises(InputError, match=message):
        read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dpzv.server": ""}, "must set dpzv.server"),
        ({"dpzv.certs": ""}, "either certs .* or insecure=true"),
        ({"dpzv.data": ""}, "either data .* or config"),
        ({"dpzv.config": "run.toml"}, "but not both"),
        ({"dpzv.data": "", "dpzv.config": "run.toml", "dpzv.id": "key"}, "go with data"),
        ({"dpzv.dat": "bank.csv"}, "unknown key 'dat'. Did you mean 'data'"),
        ({"dpzv.sealed.max_bits_per_row": 8}, 'only with dpzv.method = "sealed"'),
        ({"dpzv.method": "sealed", "dpzv.sealed.bit": 8}, "Did you mean 'sealed.bits'"),
        ({"dpzv.data": "", "dpzv.config": "run.toml", "dpzv.method": "sealed"}, "go with data"),
        ({"dpzv.name": "telecom"}, "not for the client name 'telecom'"),
    ],
)
def test_a_bad_node_config_is_explained(node_configs, change, message):
    with pytest.raises(InputError, match=message):
        NodeKeys.parse(node_configs["bank"] | change).endpoint()


def test_other_apps_keys_are_left_alone(node_configs):
    node = NodeKeys.parse(node_configs["bank"] | {"partition-id": 3, "insecure": True})
    assert node.endpoint().identity.names == ["bank"]


def test_a_node_may_choose_plain_text(node_configs):
    node = NodeKeys.parse(node_configs["bank"] | {"dpzv.certs": "", "dpzv.insecure": True})
    assert node.endpoint().identity is None


def test_the_offered_settings_are_enough_for_the_handshake(federation, node_configs):
    changes = {
        "seed": 7,
        "privacy": {"epsilon": math.inf, "delta": 1e-6, "accounting": "paper"},
        "model.init": "pca",
        "train": {"batch_size": 50, "direction_shape": "dense", "smoothing": 0.01, "rate": 0.3},
        "train.codec": "int8",
        "clients.bank.embedding_dim": 3,
    }
    server = load_config(federation, changes)
    offered = offered_settings(server, "bank")
    client = NodeKeys.parse(node_configs["bank"] | {"dpzv.id": "key"}).load(offered)
    assert difference(server, client, "bank") is None
    assert client.client("bank").id == "key"
    compared = shared_settings(server, "bank", False)
    stated = {key for key, value in compared.items() if value != "unset"}
    assert set(offered) == stated - {"data.matching"}


@pytest.mark.parametrize(
    "offered",
    [
        {"clients.bank.data": "other.csv"},
        {"model.encoder": "module:factory"},
        {"model": {"encoder": "module:factory"}},
        {"data.dataset": "mnist"},
        {"data.matching": "plain"},
        {"privacy.ledger": "ledger"},
        {"privacy.insecure_noise_seed": 1},
        {"insecure": True},
        {"sealed.bits": 16},
        {"sealed.max_bits_per_row": 8192},
    ],
)
def test_a_client_takes_no_other_setting(node_configs, offered):
    with pytest.raises(InputError, match="never takes from a run"):
        NodeKeys.parse(node_configs["bank"]).load(offered)


def test_only_the_node_can_choose_plain_matching(federation, node_configs):
    server = load_config(federation, {"data.matching": "plain"})
    offered = offered_settings(server, "bank")
    wary = NodeKeys.parse(node_configs["bank"]).load(offered)
    willing = NodeKeys.parse(node_configs["bank"] | {"dpzv.matching": "plain"}).load(offered)
    assert difference(server, wary, "bank") == ("data.matching", "'plain'", "'psi'")
    assert difference(server, willing, "bank") is None


SEALED_NODE = {
    "dpzv.method": "sealed",
    "dpzv.sealed.labels": "encrypted",
    "dpzv.sealed.max_bits_per_row": 10,
}


@pytest.mark.parametrize("own", [{}, {"dpzv.method": "sealed"}, SEALED_NODE])
def test_a_node_joins_a_sealed_run_with_its_own_caps(federation, node_configs, own):
    sealed = {"labels": "encrypted", "bits": 16, "max_bits_per_row": 999}
    server = load_config(federation, {"method": "sealed", "sealed": sealed})
    client = NodeKeys.parse(node_configs["bank"] | own).load(offered_settings(server, "bank"))
    assert difference(server, client, "bank") is None
    assert client.sealed.bits is None
    assert client.sealed.max_bits_per_row == own.get("dpzv.sealed.max_bits_per_row")


@pytest.mark.parametrize(
    "offered", [{"method": "frozen"}, {"method": "sealed", "sealed.labels": "randomised"}]
)
def test_a_sealed_node_refuses_another_protocol_or_channel(node_configs, offered):
    with pytest.raises(InputError, match="this node's config allows only"):
        NodeKeys.parse(node_configs["bank"] | SEALED_NODE).load(offered)


def test_a_sealed_node_stays_sealed_when_the_server_names_no_method(federation, node_configs):
    server = load_config(federation).model_copy(update={"method": None})
    node = NodeKeys.parse(node_configs["bank"] | SEALED_NODE)
    client = node.load(offered_settings(server, "bank"))
    assert difference(server, client, "bank") == ("method", "unset", "'sealed'")


def test_a_nodes_own_config_wins(federation, node_configs):
    server = load_config(federation, {"train.epochs": 5})
    client = NodeKeys.parse(node_configs["telecom"]).load(offered_settings(server, "telecom"))
    assert client == load_config(federation)
    assert difference(server, client, "telecom") == ("train.epochs", "5.0", "2.0")


def test_errors_name_keys_in_place_of_flags():
    text = "a--out holds a run. Choose another --out, or add --resume."
    assert without_flags(text) == "a--out holds a run. Choose another `out`, or add resume=true."


def test_a_missing_extra_is_named():
    code = (
        "import sys; sys.modules['flwr'] = None; import dpzv.cli; print('ok'); import dpzv.flower"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "ok\n"
    assert "pip install 'dpzv[flower]'" in done.stderr
