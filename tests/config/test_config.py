import math
import re
import tomllib

import pytest
from federations import REPOSITORY

from dpzv.config import Config, build_config, load_config, parse_settings
from dpzv.config.loading import _keys, to_toml
from dpzv.errors import InputError

DIGITS = {"data": {"dataset": "digits"}}
SHIPPED = [
    path
    for path in sorted(REPOSITORY.glob("configs/*.toml"))
    if tomllib.loads(path.read_text()).get("method") not in ("mezo", "dpzero", "sgd", "dp-sgd")
]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("privacy.epsilom=1", "unknown key 'privacy.epsilom'. Did you mean 'privacy.epsilon'"),
        ("epsilon=1", "Did you mean 'privacy.epsilon'"),
        ("clients.client1.devise=cpu", "Did you mean 'clients.client1.device'"),
        ("privacy.epsilon=0", "privacy.epsilon must be a positive number"),
        ("privacy.epsilon=-inf", "privacy.epsilon must be a positive number"),
        ("privacy.epsilon=nan", "privacy.epsilon must be a positive number"),
        ("privacy.epsilon=true", "privacy.epsilon must be a valid number"),
        ("privacy.delta=nan", "privacy.delta must be"),
        ("privacy.delta=1", "privacy.delta must be less than"),
        ("privacy.clip=nan", "privacy.clip must be"),
        ("train.max_staleness=nan", "train.max_staleness must be"),
        ("train.epochs=nan", "train.epochs must be"),
        ("train.batch_size=0", "train.batch_size must be greater than 0"),
        ("data.clients=65", "digits has only 64 columns"),
        ("data.test_fraction=0.95", "leave no rows"),
        ("method=newton", "method must be one of dpzv, frozen"),
        ("device=gpu", '"auto", "cpu" or "cuda:N"'),
        ("privacy=1", "privacy must be a section"),
        ("data.dataset.name=x", "'dataset' is a value, not a section"),
        ("privacy.ledger=budget", "set ledger, lifetime_epsilon and lifetime_delta together"),
        ('clients."../up".delay=1', "cannot be a client's name"),
        ("clients.bank.delay=1", "the clients are client1 to client4"),
        ("server.label_range=[2, 1]", "low below high"),
        ("epsilon", "needs KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_config(DIGITS, parse_settings([setting]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.tune=lora", "model.tune needs one of the encoders cnn"),
        ("clients.client1.top_k=2", "clients.client1.top_k needs one of"),
        ("model.encoder=text", "no text. It holds images"),
        ("model.encoder=vision", "needs `pretrained`"),
        ("model.encoder=cnn model.pretrained=a/b", "has no pretrained weights"),
        ("model.encoder=cnn data.clients=9", "need whole pixel rows, so at most 8"),
        ("model.encoder=cnn model.features=wavelets", "model.features is for the linear"),
        ("data.cut=patches data.clients=11", "cannot be cut into 11 patches"),
        ("data.dataset=images", "needs data.root or data.hub"),
        ("data.dataset=texts data.root=a data.hub=b", "not both"),
        ("data.dataset=amazon model.encoder=mlp", 'its encoder must be "text"'),
        ("data.dataset=amazon data.cut=patches", "are for images"),
        ("train.directions=2 train.backbone_directions=3", "cannot be more"),
    ],
)
def test_keys_that_do_not_fit_the_encoder_are_named(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_config(DIGITS, parse_settings(settings.split()))


def test_a_client_takes_the_backbone_from_model_unless_it_is_of_another_kind():
    model = {"encoder": "resnet18", "pretrained": "timm/resnet18.a1_in1k", "precision": "bf16"}
    clients = {"client2": {"encoder": "cnn"}, "client3": {"encoder": "linear"}}
    config = build_config(DIGITS | {"model": model, "clients": clients})
    found = [(c.pretrained, c.tune, c.precision) for c in map(config.client, config.client_names)]
    assert found[:3] == [(model["pretrained"], "head", "bf16"), (None, "full", "bf16"), (None,) * 3]
    assert config.network.timeout > 3600 > build_config(DIGITS).network.timeout


def test_a_value_that_is_not_toml_is_a_string():
    settings = parse_settings(["a=inf", "b=cuda:0", "c=[1, 2]", "d=x=y"])
    assert settings == {"a": math.inf, "b": "cuda:0", "c": [1, 2], "d": "x=y"}


def test_paths_start_at_the_file_and_set_paths_at_the_working_directory(federation, monkeypatch):
    monkeypatch.chdir(federation.parents[1])
    config = load_config(federation, {"clients.bank.data": "new.csv"})
    assert config.server.data == str(federation.parent / "labels.csv")
    assert config.clients["bank"].data == str(federation.parents[1] / "new.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(federation, encoding):
    clean = load_config(federation)
    federation.write_text(federation.read_text(), encoding, newline="\r\n")
    assert load_config(federation) == clean


def test_broken_toml_names_the_line(tmp_path):
    (tmp_path / "run.toml").write_text("seed = 1\nmethod = dpzv\n")
    with pytest.raises(InputError, match=r"run\.toml is not valid TOML.*line 2"):
        load_config(tmp_path / "run.toml")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_configs_load_and_survive_being_resolved(path):
    config = load_config(path, {"privacy.epsilon": math.inf})
    assert build_config(tomllib.loads(to_toml(config))) == config


def test_the_manual_lists_every_key():
    manual = (REPOSITORY / "docs" / "config.md").read_text()
    assert [key for key in _keys(Config, [], []) if not re.search(rf"\b{key[-1]}\b", manual)] == []
