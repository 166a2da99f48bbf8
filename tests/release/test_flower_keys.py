"""The Flower apps take the released run config, node config and launch message.

Each case fails only at an absent file, and so shows that its keys were accepted.
"""

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

import dpzv
from dpzv.flower import client_app, server_app

OFFERED = {
    "method": "dpzv",
    "seed": 0,
    "privacy.epsilon": 1.0,
    "privacy.delta": 1e-5,
    "privacy.accounting": "strict",
    "model.embedding_dim": 2,
    "model.init": "pca",
    "model.features": "pixels",
    "model.components": 2,
    "train.epochs": 1.0,
    "train.steps": 4,
    "train.batch_size": 8,
    "train.directions": 2,
    "train.direction_shape": "unit",
    "train.smoothing": 1e-3,
    "train.rate": 1.0,
    "train.codec": "fp16",
}


@pytest.fixture(autouse=True)
def as_flower_task(monkeypatch):
    for name in "_task_id", "_run_id", "_node_id":
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.mark.parametrize("mode", [{"insecure": True}, {"certs": "absent-certs"}])
def test_the_server_app_takes_the_released_run_config(mode, capsys):
    keys = {"config": "absent.toml", "out": "run", "listen": "127.0.0.1:1", "set": "seed=1"}
    keys |= {"resume": False, "wait": 1.0} | mode
    with pytest.raises(dpzv.RunError):
        server_app(None, Context(1, 1, {}, RecordDict(), keys))
    assert "/absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    "own",
    [
        {"config": "absent.toml", "insecure": True},
        {"data": "absent.csv", "id": "id", "matching": "plain", "timeout": 1.0, "insecure": True},
        {"data": "absent.csv", "matching": "psi", "certs": "absent-certs"},
    ],
)
def test_the_client_app_takes_the_released_node_config_and_launch(own, capsys):
    keys = {"name": "bank", "server": "127.0.0.1:1", "out": "run"} | own
    context = Context(1, 2, {f"dpzv.{k}": v for k, v in keys.items()}, RecordDict(), {})
    assert client_app(Message(RecordDict(), 2, "query"), context).content["dpzv"]["word"] == "bank"
    records = {"dpzv": ConfigRecord({"resume": False}), "dpzv-settings": ConfigRecord(OFFERED)}
    reply = client_app(Message(RecordDict(records), 2, "train"), context)
    assert reply.content["dpzv"]["word"] == "bad-input"
    assert "/absent" in capsys.readouterr().err
