"""Whole runs with tiny backbones: what they tune, resuming, predicting and learning."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from federations import make_frames, require_data
from harness import Rig

import dpzv
from dpzv.config import build_config
from dpzv.errors import InputError
from dpzv.models.backbones.base import Backbone
from dpzv.runs.progress import ignore
from dpzv.storage import read_tensors
from dpzv.vertical.backbones import BackboneDataset
from dpzv.vertical.in_memory import run_locally

pytestmark = pytest.mark.usefixtures("quick_refit")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("model"), "distilbert"))


def frames(rows=120):
    """The bank has a note that tells the label, beside one column of noise."""
    server, clients = make_frames(rows)
    random = np.random.default_rng(1)
    words = {"yes": tiny.GOOD, "no": tiny.BAD}
    notes = [
        " ".join([*random.choice(words[y], 3), *random.choice(tiny.PLAIN, 2)]) for y in server.y
    ]
    clients["bank"] = clients["bank"][["id", "x2"]].assign(note=notes)
    clients["telecom"] = clients["telecom"][["id", "x3"]]
    return server, clients


def settings(model, **keys):
    base = {"clients.bank.text": "note", "model.pretrained": model, "model.max_tokens": 8}
    base |= {"privacy.epsilon": math.inf, "train.steps": 4, "train.evaluations": 0}
    base |= {"train.backbone_directions": 1, "privacy.insecure_noise_seed": 0}
    return base | {key.replace("__", "."): value for key, value in keys.items()}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpzv", "vafl"])
@pytest.mark.parametrize(
    ("tune", "named"),
    [
        ("full", r"top\.|backbone\."),
        ("top-k", r"top\.|backbone\.network\.transformer\.layer\.[12]\."),
        ("lora", r"top\.|.*\.lora_[AB]\."),
    ],
    ids=["full", "top-k", "lora"],
)
def test_each_mode_changes_and_stores_exactly_the_tensors_it_names(
    tmp_path, model, tune, named, method
):
    keys = settings(model, method=method, model__tune=tune, model__top_k=2)
    with Rig(tmp_path, keys, frames()).until(0) as rig:
        encoder = rig.clients["bank"].side.training.encoder
        start = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
        rig.talk()
    changed = {n for n, tensor in encoder.state_dict().items() if not torch.equal(tensor, start[n])}
    assert changed == {name for name in start if re.match(named, name)}
    assert len(changed) > 20
    assert read_tensors(tmp_path / "bank" / "encoder.safetensors")[0].keys() == changed


def test_head_mode_runs_the_backbone_once_a_row_and_not_again_with_a_cache(
    tmp_path, model, monkeypatch
):
    passed, run = [], BackboneDataset._run
    monkeypatch.setattr(
        BackboneDataset, "_run", lambda s, rows: passed.append(len(rows)) or run(s, rows)
    )
    for seed in 0, 1:
        keys = settings(
            model, seed=seed, model__cache_dir=str(tmp_path / "cache"), model__components=4
        )
        with Rig(tmp_path / str(seed), keys, frames()) as rig:
            backbone = rig.clients["bank"].dataset.backbone
            start = [tensor.clone() for tensor in backbone.state_dict().values()]
            rig.talk()
        assert all(map(torch.equal, start, backbone.state_dict().values()))
    assert passed == [120]
    stored = read_tensors(tmp_path / "1" / "bank" / "encoder.safetensors")[0]
    assert {n: tuple(t.shape) for n, t in stored.items()} == {
        "linear.weight": (2, 5),
        "linear.bias": (2,),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model__tune": "full", "model__precision": "bf16"},
        {"model__tune": "top-k", "model__cache": True, "model__init": "pca"},
        {"model__tune": "lora", "method": "vafl", "train__recompute": True},
    ],
    ids=["full", "top-k", "lora"],
)
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, model, keys):
    keys = settings(model, **keys)
    with Rig(tmp_path / "whole", keys, frames()) as rig:
        rig.talk()
    with pytest.raises(KeyboardInterrupt), Rig(tmp_path / "parts", keys, frames()).until(3):
        raise KeyboardInterrupt
    # The server's own noise and samples differ after a restart, so the client replays a log.
    with Rig(tmp_path / "parts", keys, frames(), resume=True) as resumed:
        training, replies = resumed.clients["bank"].side.training, rig.replies("bank")
        assert 2 <= training.step < 4
        for step in range(training.step, 4):
            training.advance(training.inputs(), replies[step].flatten())
    final = read_tensors(tmp_path / "whole" / "bank" / "encoder.safetensors")[0]
    assert all(torch.equal(training.encoder.state_dict()[name], final[name]) for name in final)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["head", "top-k"])
def test_text_is_learned_and_new_rows_score_as_the_test_rows_did(tmp_path, model, tune):
    server, clients = frames(400)
    keys = settings(model, method="dpzv", model__tune=tune, model__cache=True, train__steps=30)
    keys |= {"model.embedding_dim": 2, "head.steps": 100}
    result = dpzv.train(server, clients, label="y", out=tmp_path / "run", settings=keys)
    assert result["test"]["accuracy"] > 0.85
    rows = json.loads((tmp_path / "run" / "server" / "rows.json").read_text())["keys"]
    held_out = [key[1:] for key in rows[-result["rows"]["test"] :]]
    new = {name: frame[frame.id.isin(held_out)][::-1] for name, frame in clients.items()}
    scores = dpzv.predict(tmp_path / "run", new, head="private").merge(server, on="id")
    chances = np.where(scores.y == "yes", scores.probability_yes, scores.probability_no)
    assert -np.log(chances).mean() == pytest.approx(result["test"]["log_loss"], abs=1e-4)

    other = str(tiny.save(tmp_path / "other", "roberta"))
    with pytest.raises(InputError, match=r"not the one that this run began with|do not fit"):
        dpzv.predict(tmp_path / "run", new, settings={"model.pretrained": other})


@pytest.mark.gpu
@pytest.mark.parametrize("tune", ["head", "top-k", "lora", "full"])
def test_a_gpu_run_agrees_with_the_cpu(tmp_path, model, tune):
    losses = []
    for device in "cpu", "cuda:0":
        keys = settings(model, device=device, model__tune=tune, model__cache=True)
        with Rig(tmp_path / device, keys, frames()) as rig:
            losses.append(rig.talk().finish()["test"]["log_loss"])
    assert losses[1] == pytest.approx(losses[0], abs=0.05)


def test_a_check_shows_the_text_column_without_a_pass_over_the_rows(model, monkeypatch):
    passed, micro_batches = [], Backbone.micro_batches
    monkeypatch.setattr(
        Backbone, "micro_batches", lambda s, rows: passed.append(rows) or micro_batches(s, rows)
    )
    found = dpzv.check(*frames(), label="y", settings=settings(model))
    columns = [(c["name"], c["type"], c["features"]) for c in found["parties"]["bank"]["columns"]]
    assert (columns, passed) == ([("note", "text", 16), ("x2", "number", 1)], [1])


@pytest.mark.slow
def test_clients_of_three_kinds_learn_together_and_nothing_is_fitted(tmp_path):
    clients = {
        "client1": {"encoder": "cnn", "tune": "top-k", "cache": True},
        "client2": {"encoder": "resnet18", "blocks": 1, "tune": "head"},
    }
    tree = {"data": {"dataset": "digits", "clients": 3}, "clients": clients}
    tree |= {"model": {"embedding_dim": 8}, "train": {"epochs": 2, "evaluations": 0}}
    config = build_config(tree | {"privacy": {"epsilon": 8.0}, "head": {"steps": 60}})
    result = run_locally(config, tmp_path, False, ignore).as_dict()
    assert result["privacy"]["protects"] == "labels and features"
    assert result["test"]["accuracy"] > 0.4


_LEAN_CLIENT = """
import sys
from dpzv.config import build_config
from dpzv.vertical import backbones

model = {"encoder": "text", "pretrained": sys.argv[1], "max_tokens": 8}
config = build_config({"device": "cpu", "data": {"dataset": "amazon"}, "model": model})
backbones.import_libraries(config, "client1")
tokens = backbones._tokens(config, "client1", [["a fine film"]])
backbones.with_backbone(config, backbones.Samples("client1", ["1"], tokens))
print(*sys.modules)
import scipy
"""


@pytest.mark.slow
def test_a_text_client_on_a_cpu_loads_no_package_for_images_or_gpus(model):
    command = [sys.executable, "-c", _LEAN_CLIENT, model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "transformers.modeling_utils" in loaded
    assert not loaded & {"PIL", "accelerate", "scipy", "torchvision", "triton"}


@pytest.mark.slow
def test_the_cnn_beats_the_linear_encoder_on_its_defaults(tmp_path):
    data = {"dataset": "mnist", "root": str(require_data("mnist")), "rows": 2400, "clients": 2}
    tree = {"data": data, "privacy": {"epsilon": 8, "insecure_noise_seed": 0}}
    tree |= {"model": {"embedding_dim": 4}, "train": {"evaluations": 0}}
    linear, cnn = (
        run_locally(build_config(tree, {"model.encoder": e}), tmp_path / e, False, ignore)
        for e in ("linear", "cnn")
    )
    assert cnn.test["accuracy"] > linear.test["accuracy"] > 0.6
