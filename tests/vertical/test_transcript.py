"""A transcript is the wire's messages, at the parties that ask for one."""

import json
import re

import pytest
import torch
from federations import REPOSITORY
from safetensors import safe_open

import dpzv
from dpzv.config import load_config
from dpzv.config.settings import offered_settings, shared_settings

BOTH = {"server.transcript": True, "clients.bank.transcript": True}
MEMORY = {"network.transport": "memory"}


def read(folder):
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["dpzv"])
            yield about, {name: file.get_tensor(name) for name in list(file.keys())}


@pytest.mark.parametrize(
    "settings",
    [
        MEMORY | {"train.codec": "int2"},
        pytest.param({"method": "split"}, marks=pytest.mark.slow),
        MEMORY | {"method": "sealed", "sealed.labels": "randomised"},
        pytest.param(
            MEMORY | {"method": "sealed", "sealed.labels": "encrypted"},
            marks=[pytest.mark.slow, pytest.mark.seal],
        ),
    ],
    ids=["rounded", "waiting over gRPC", "randomised", "encrypted"],
)
def test_both_ends_record_the_same_messages_and_nothing_else(federation, tmp_path, settings):
    out = tmp_path / "run"
    result = dpzv.simulate(federation, out, settings=BOTH | settings)
    assert {path.name for path in out.glob("*.transcript")} == {
        "server.transcript",
        "bank.transcript",
    }
    ours = list(read(out / "bank.transcript"))
    theirs = [each for each in read(out / "server.transcript") if each[0]["peer"] == "bank"]
    for (about, tensors), (other, same) in zip(ours, theirs, strict=True):
        assert {about.pop("way"), other.pop("way")} == {"sent", "received"}
        assert about | {"peer": "bank"} == other
        assert tensors.keys() == same.keys()
        assert all(torch.equal(tensors[name], same[name]) for name in tensors)
    counted = result["parties"]["bank"]
    kinds = [
        f"{kind}bytes_{way}"
        for kind in ("", "evaluation_", "setup_")
        for way in ("sent", "received")
    ]
    assert sum(about["bytes"] for about, _ in ours) == sum(counted[kind] for kind in kinds)
    assert not any(path.stat().st_mode & 0o077 for path in out.glob("*.transcript/*"))


def test_the_manuals_reader_works_and_a_later_attempt_overwrites_nothing(
    federation, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/server.transcript").mkdir(parents=True)
    (earlier := tmp_path / "run/server.transcript/00000007.safetensors").write_bytes(b"kept")
    dpzv.simulate(federation, "run", settings=BOTH | MEMORY)
    assert min(earlier.parent.iterdir()) == earlier
    assert earlier.read_bytes() == b"kept"
    earlier.unlink()
    manual = (REPOSITORY / "docs/experiments.md").read_text()
    names = {}
    exec(re.search(r"```python\n(import json.*?)```", manual, re.DOTALL)[1], names)
    assert len(names["uploads"]) == 16
    assert names["uploads"][0].shape[1] == 2


def test_no_peer_is_told_or_offered_the_option(federation):
    config = load_config(federation, BOTH)
    told = {**offered_settings(config, "bank"), **shared_settings(config, "bank", False)}
    assert not [key for key in told if "transcript" in key]
