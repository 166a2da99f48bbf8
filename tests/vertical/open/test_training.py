import copy
import math

import pytest
import torch
from harness import Rig
from torch import nn

from dpzv.config.methods import OPEN_METHODS
from dpzv.vertical.open.client import Training
from dpzv.vertical.open.encoder import EncoderSpec
from dpzv.zeroth.sgd import NormalisedSGD

EXACT = {"privacy.epsilon": math.inf, "train.codec": "fp32"}


def weights(encoder):
    return nn.utils.parameters_to_vector(encoder.parameters()).detach()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in OPEN_METHODS if name != "frozen"]
    + [{"train.direction_shape": "dense"}, {"model.encoder": "mlp"}, {"train.codec": "int8"}]
    + [{"train.direction_shape": "unit"}, {"train.codec": "int4"}, {"train.codec": "int2"}]
    + [{"method": "vafl", "train.codec": "int2"}],
    ids=str,
)
def test_clients_learn_what_their_frozen_start_cannot_show(tmp_path, settings):
    common = EXACT | {"model.embedding_dim": 1, "model.init": "random", "train.epochs": 20}
    common |= {"head.steps": 300, "head.hidden": 0, "train.rate": 1.0, "head.rate": 1.0}
    scores = []
    for name, method in ("trained", {}), ("frozen", {"method": "frozen"}):
        with Rig(tmp_path / name, common | settings | method) as rig:
            scores.append(rig.talk().finish()["test"]["auc"])
    assert scores[0] > max(scores[1] + 0.03, 0.9)


def test_frozen_encoders_never_move_and_get_no_reply(tmp_path):
    with Rig(tmp_path, {"method": "frozen", "model.init": "random"}) as rig:
        result = rig.talk().finish()
        start = EncoderSpec("bank", "linear", 2, seed=0).build(4)[0]
        final = weights(rig.clients["bank"].side.training.encoder)
        assert torch.equal(rig.side.terms.start_gain * weights(start), final)
    assert not rig.replies("bank")
    assert [event["name"] for event in result["privacy"]["events"]] == ["head"]


@pytest.mark.parametrize("encoder", ["linear", "mlp"])
def test_no_client_builds_an_autograd_graph(tmp_path, encoder):
    def refuse(tensor):
        raise AssertionError("a tensor was saved for a backward pass")

    hooks = torch.autograd.graph.saved_tensors_hooks(refuse, lambda tensor: tensor)
    with Rig(tmp_path, {"model.encoder": encoder}) as rig, hooks:
        assert len(rig.talk().replies("bank")) == 16


def test_the_log_of_replies_rebuilds_an_encoder(tmp_path):
    with Rig(tmp_path).until(0) as rig:
        live = rig.clients["bank"].side.training
        start = copy.deepcopy(live.encoder)
        rig.talk()
        rebuilt = Training("bank", live.manifest, start, torch.zeros_like(live.features), 1e-3)
        for step in range(16):
            rebuilt.advance(rebuilt.inputs(), rig.side.releases.recall("bank", step))
    assert torch.equal(weights(start), weights(live.encoder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "count"), [("unit", 8), ("dense", 8), ("shared", 8), ("shared", 7), ("shared", 1)]
)
@pytest.mark.parametrize(("codec", "error"), [("fp32", 1e-3), ("fp16", 1e-3), ("int8", 5e-3)])
def test_a_reply_equals_the_plain_form_with_two_head_passes_a_direction(
    tmp_path, shape, count, codec, error
):
    settings = EXACT | {"train.direction_shape": shape, "train.codec": codec, "privacy.clip": 0.5}
    with Rig(tmp_path, settings | {"train.directions": count}).until(4) as rig:
        server, training = rig.side, rig.clients["bank"].side.training
        server.head_training.step = server.plan.head_steps
        rows, inputs = server.plan.schedule.batch(4), training.inputs().double()
        head, others = copy.deepcopy(server.head).double(), server.cache.values[rows, 2:].double()
        slopes = []
        for direction in count * torch.eye(count):
            losses = []
            for side in 1e-6, -1e-6:  # small, so that no row crosses a kink of the head
                moved = copy.deepcopy(training.encoder).double()
                parts = training.learner.gradient(4, inputs, direction)
                for weight, part in zip(moved.parameters(), parts, strict=True):
                    weight.data += side * part
                outputs = head(torch.cat([moved(inputs), others], 1))
                losses.append(
                    nn.functional.cross_entropy(outputs, server.targets[rows], reduction="none")
                )
            slopes.append((losses[0] - losses[1]) / 2e-6)
        slopes = torch.stack(slopes, 1).detach()
        clipped = slopes * (0.5 / slopes.norm(dim=1, keepdim=True)).clamp(max=1)
        reply = rig.until(5).replies("bank")[4]
    size = clipped.norm(dim=1).mean()  # the rows largely cancel, and their rounding does not
    assert (reply - clipped.mean(0)).norm() < error * size < 0.2 * reply.norm()


def test_split_without_privacy_has_a_plain_models_gradients(tmp_path, monkeypatch):
    with Rig(
        tmp_path, EXACT | {"method": "split", "model.encoder": "mlp", "head.hidden": 5}
    ) as rig:
        rig.until(0)
        server, step, applied = rig.side, NormalisedSGD.step, {}
        for weight in server.head.parameters():
            nn.init.normal_(weight)
        server.head_training.step = server.plan.head_steps
        server.cache.values.zero_()  # a stale embedding would show
        sides = [client.side.training for client in rig.clients.values()]
        encoders = [copy.deepcopy(side.encoder) for side in sides]
        joined = torch.cat([e(side.inputs()) for e, side in zip(encoders, sides, strict=True)], 1)
        targets = server.targets[server.plan.schedule.batch(0)]
        nn.functional.cross_entropy(server.head(joined), targets).backward()
        monkeypatch.setattr(
            NormalisedSGD,
            "step",
            lambda self, n, g: applied.setdefault((self, n), g) and step(self, n, g),
        )
        rig.until(2)
    for encoder, side in zip(encoders, sides, strict=True):
        for weight, gradient in zip(encoder.parameters(), applied[side.optimiser, 0], strict=True):
            assert torch.allclose(gradient, weight.grad, atol=1e-6)


def test_label_rr_draws_its_labels_once_and_uses_no_others(tmp_path):
    settings = {"method": "label-rr", "privacy.epsilon": 1.0}
    with Rig(tmp_path, settings).until(3) as rig:
        drawn, true = rig.side.targets, torch.from_numpy(rig.server.aligned.labels[:420])
    assert (drawn == true).float().mean() == pytest.approx(math.e / (1 + math.e), abs=0.12)
    with Rig(tmp_path, settings, resume=True) as rig:
        assert torch.equal(rig.side.targets, drawn)
        privacy = rig.talk().finish()["privacy"]
    assert (privacy["epsilon"], privacy["protects"]) == (1.0, "labels")


@pytest.mark.parametrize("bound", [0, 3, math.inf])
def test_a_client_runs_ahead_of_a_stalled_one_by_max_staleness_and_no_more(tmp_path, bound):
    with Rig(tmp_path, {"train.max_staleness": bound}).until(0) as rig:
        answered = 0
        while answered < 16 and rig.handle("bank", rig.request("bank", answered)):
            answered += 1
        assert answered == min(bound + 1, 16)
        assert rig.side.clients["bank"].staleness == dict.fromkeys(range(answered), 1)
        if answered < 16:
            rig.handle("telecom", rig.request("telecom", 0))
            assert rig.handle("bank", rig.request("bank", answered))
