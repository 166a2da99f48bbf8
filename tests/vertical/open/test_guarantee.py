"""The points of docs/guarantee.md, through the real server. Ledger faults: tests/privacy."""

import dataclasses
import json
import math
from collections import Counter

import dp_accounting
import numpy as np
import pytest
import torch
from federations import make_frames
from harness import Rig, changed, stored_tensors
from torch import nn

from dpzv.errors import InputError
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.open.cache import BOUND
from simulations.crashes import read_releases

GAUSSIAN_METHODS = ["dpzv", "split", "vafl", "zoo-vfl", "czofo"]
# DPZV shares its directions. An odd number of them ends with a shift that one unit uses alone.
FORMS = [{"method": method} for method in GAUSSIAN_METHODS]
FORMS += [{"train.directions": 7}, {"train.direction_shape": "unit"}]
SEEDED = {"privacy.insecure_noise_seed": 1}


@pytest.fixture
def silent(monkeypatch):
    """No noise, so that a test sees the bare sums."""
    monkeypatch.setattr(SecretRandom, "normal", lambda self, count: torch.zeros(count).double())


def randomise_head(rig):
    """A head with large weights, so that rows reach the clip norm."""
    random = torch.Generator().manual_seed(0)
    for weight in rig.side.head.parameters():
        weight.data.copy_(3 * torch.randn(weight.shape, generator=random))
    rig.side.head_training.step = rig.side.plan.head_steps


def flip(rig, row):
    rig.side.targets[row] = 1 - rig.side.targets[row]


def answer(rig, client, request):
    other = rig.request("telecom", request.step)
    if (found := rig.handle(client, request)) is None:  # a synchronous method waits for the other
        rig.handle("telecom", other)
        found = rig.handle(client, request)
    return found.tensors["reply"].double() * len(request.tensors["embeddings"])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_one_label_moves_a_reply_by_at_most_twice_the_clip(tmp_path, silent, form, scale):
    sums = []
    for neighbour in 0, 1:
        settings = form | {"privacy.clip": 0.01, "server.class_weights.yes": 50.0}
        with Rig(tmp_path / str(neighbour), settings).until(0) as rig:
            randomise_head(rig)
            if neighbour:
                flip(rig, rig.side.plan.schedule.batch(0)[3])
            request = rig.request("bank", 0)
            if "differences" in request.tensors:
                request = changed(request, differences=scale * request.tensors["differences"])
            sums.append(answer(rig, "bank", request))
    assert 0.005 < (sums[0] - sums[1]).norm() <= 0.02 * 1.02  # the rest is the grid's rounding


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_replies_carry_the_noise_that_the_result_reports(tmp_path, form):
    directions = 2000 + form.get("train.directions", 0)
    settings = form | {"train.directions": directions, "privacy.epsilon": 0.01} | SEEDED
    with Rig(tmp_path, settings | {"train.batch_size": 420}).until(0) as rig:
        rig.side.head_training.step = rig.side.plan.head_steps  # a head of zeros: no signal
        noise, plan = answer(rig, "bank", rig.request("bank", 0)), rig.side.plan
    expected = plan.privacy.events()[0].noise_multiplier * plan.replies.clip
    assert noise.std() == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("method", ["dpzv", "zoo-vfl"])
@pytest.mark.parametrize("head", [None, lambda inputs, outputs: nn.Linear(inputs, outputs)])
def test_one_row_moves_a_head_step_by_at_most_twice_the_clip(tmp_path, silent, method, head):
    settings = {"method": method, "head.clip": 0.01, "head.hidden": 4}
    with Rig(tmp_path, settings, modules={"server": head} if head else {}).until(0) as rig:
        randomise_head(rig)
        server = rig.side
        before = server.head_training.noisy_sum(server.cache.values, server.targets)
        flip(rig, 5)
        server.cache.values[5] *= 30
        after = server.head_training.noisy_sum(server.cache.values, server.targets)
    assert 0 < (before - after).norm() <= 0.02 * 1.02


def test_the_head_trains_on_secret_padded_samples_with_the_planned_noise(tmp_path, monkeypatch):
    settings = {"head.batch_size": 42, "head.hidden": 300, "privacy.epsilon": 0.01}
    samples = []
    for attempt in "ab":
        with Rig(tmp_path / attempt, settings).until(0) as rig:
            training, seen = rig.side.head_training, []
            real = training.gradients.by_weights
            monkeypatch.setattr(
                training.gradients, "by_weights", lambda *a, s=seen, r=real: s.append(a[2]) or r(*a)
            )
            sums = [training.noisy_sum(rig.side.cache.values, rig.side.targets) for _ in range(20)]
            assert torch.cat(sums).std() == pytest.approx(rig.side.plan.head.std, rel=0.03)
            assert rig.side.plan.privacy.events()[1].sample_rate == 0.1
            samples.append([int(mask.sum()) for mask in seen])
            assert len({len(mask) for mask in seen}) == 1
    assert samples[0] != samples[1]
    assert np.mean(samples) == pytest.approx(42, abs=6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*GAUSSIAN_METHODS, "frozen"])
def test_reported_epsilon_covers_every_release_that_was_made(tmp_path, method):
    with Rig(tmp_path, {"method": method, "train.epochs": 1.5, "head.batch_size": 100}) as rig:
        result = rig.talk().finish()
        schedule, privacy = rig.side.plan.schedule, result["privacy"]
    uses = Counter(
        row for name in rig.clients for s in rig.replies(name) for row in schedule.batch(s)
    )
    events = {event["name"]: event for event in privacy["events"]}
    assert events["head"]["count"] == result["parties"]["server"]["steps"] == 40
    if uses:
        assert (events["replies"]["count"], events["replies"]["rate"]) == (max(uses.values()), 1)
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.REPLACE_ONE, 1e-3
    )
    for event in events.values():
        gaussian = dp_accounting.GaussianDpEvent(event["noise_multiplier"])
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(event["rate"], gaussian), event["count"]
        )
    assert accountant.get_epsilon(1e-5) == pytest.approx(privacy["epsilon"], rel=1e-3)
    assert 7.9 < privacy["epsilon"] <= 8


def test_a_repeated_step_gets_the_logged_reply_and_changes_nothing(tmp_path):
    with Rig(tmp_path).until(3) as rig:
        cache, charged = rig.side.cache.values.clone(), rig.side.releases.charged
        first = rig.replies("bank")[2]
        for request in rig.request("bank", 2), Message("step", 2):
            assert torch.equal(rig.handle("bank", request).tensors["reply"], first)
        rig.handle("bank", Message("fill", tensors={"embeddings": torch.ones(420, 2)}))
        assert torch.equal(rig.side.cache.values, cache)
        assert rig.side.releases.charged == charged


@pytest.mark.slow
@pytest.mark.parametrize(
    "forge",
    [
        lambda rig: rig.request("bank", 4),
        lambda rig: dataclasses.replace(rig.request("bank", 3), step=2**63),
        lambda rig: dataclasses.replace(
            rig.request("bank", 3), fields=rig.request("bank", 2).fields
        ),
        lambda rig: rig.request("bank", 3, embeddings=torch.ones(1, 2)),
        lambda rig: rig.request("bank", 3, differences=torch.ones(53, 9)),
        lambda rig: rig.request("bank", 3, differences=torch.ones(53, 8, dtype=torch.uint8)),
        lambda rig: Message("step", 3, rig.request("bank", 3).fields),
        lambda rig: Message("holdout", 16, tensors={"embeddings": torch.ones(180, 2)}),
        lambda rig: Message("final", 3, tensors={"embeddings": torch.ones(420, 2)}),
        lambda rig: Message("ids"),
    ],
)
def test_a_message_outside_the_plan_is_refused_and_the_run_goes_on(tmp_path, forge):
    with Rig(tmp_path).until(3) as rig:
        cache, charged = rig.side.cache.values.clone(), rig.side.releases.charged
        with pytest.raises(ProtocolError):
            rig.handle("bank", forge(rig))
        assert torch.equal(rig.side.cache.values, cache)
        assert rig.side.releases.charged == charged
        assert list(rig.talk().replies("bank")) == list(range(16))


def test_no_step_is_answered_after_the_last(tmp_path):
    with Rig(tmp_path).until(16, "holdout") as rig, pytest.raises(ProtocolError):
        rig.handle("bank", rig.request("bank", 16))


@pytest.mark.slow
@pytest.mark.parametrize("tensor", ["embeddings", "differences"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_row_counts_exactly_as_a_row_of_zeros(tmp_path, tensor, bad):
    replies = []
    for name, value in (tensor, bad), ("differences", 0.0):
        with Rig(tmp_path / str(len(replies)), SEEDED).until(0) as rig:
            randomise_head(rig)
            request = rig.request("bank", 0)
            request.tensors[name][7] = value
            replies.append(answer(rig, "bank", request))
    assert torch.equal(*replies)


@pytest.mark.slow
@pytest.mark.parametrize("wild", [math.nan, math.inf, 3e38])
def test_a_wild_client_corrupts_nothing(tmp_path, wild):
    def spoil(client, message):
        floats = {n: t for n, t in message.tensors.items() if t.is_floating_point()}
        spoilt = {name: torch.full_like(tensor, wild) for name, tensor in floats.items()}
        return changed(message, **spoilt) if client == "bank" else message

    with Rig(tmp_path) as rig:
        rig.tamper = spoil
        result = rig.talk().server.finish().as_dict()
        assert rig.side.cache.values.abs().max() <= BOUND
        assert all(weight.isfinite().all() for weight in rig.side.head.parameters())
    assert all(
        reply.isfinite().all() for name in rig.clients for reply in rig.replies(name).values()
    )
    assert result["test_refit"]["auc"] > 0.7  # from the honest client alone


def test_labels_reach_clients_through_the_replies_alone(tmp_path):
    def heard(name, labels):
        server, clients = make_frames()
        with Rig(tmp_path / name, frames=(server.assign(y=labels), clients)) as rig:
            rig.talk().finish()
        return [
            (
                (client, answer.kind, answer.step, dict(answer.fields) | {"run": None}),
                [t.shape if key == "reply" else t.tolist() for key, t in answer.tensors.items()],
            )
            for client, _, answer in rig.transcript
        ]

    assert heard("even", ["a", "b"] * 300) == heard("skewed", ["a"] + ["b"] * 599)
    for path in (tmp_path / "even" / "bank").iterdir():
        assert not any(word in path.read_bytes() for word in (b"accuracy", b"loss", b"auc"))


def test_without_its_sums_a_run_is_the_same_for_any_labels(tmp_path, monkeypatch):
    """So nothing else, such as a prior, a scale or an early stop, is fitted on labels."""
    add = GaussianMechanism._add_noise
    monkeypatch.setattr(GaussianMechanism, "_add_noise", lambda self, exact: add(self, 0 * exact))
    stored = []
    for labels in [0.1, 0.9] * 300, [0.3] * 599 + [1.0]:
        server, clients = make_frames()
        out, settings = tmp_path / str(len(stored)), SEEDED | {"server.label_range": [0, 1]}
        with Rig(out, settings, (server.assign(y=labels), clients)) as rig:
            rig.talk().finish()
        files = "bank/encoder.safetensors", "server/head.safetensors"
        logged = read_releases(out / "server", [*rig.clients, "@head"])
        stored.append([logged, *(stored_tensors(out / name) for name in files)])
    assert stored[0] == stored[1]


@pytest.mark.slow
def test_noise_never_comes_from_the_seed(tmp_path):
    def run(name, settings):
        with Rig(tmp_path / name, settings) as rig:
            privacy = rig.talk().finish()["privacy"]
        return privacy, stored_tensors(tmp_path / name / "bank" / "encoder.safetensors")

    assert run("a", {})[1] != run("b", {})[1]
    (privacy, weights), (_, again) = run("c", SEEDED), run("d", SEEDED)
    assert weights == again
    assert (privacy["epsilon"], privacy["private"]) == (None, False)
    assert "NOT private" in privacy["statement"][0]


def test_a_resumed_server_never_computes_a_reserved_step_again(tmp_path):
    settings = {"train.epochs": 125, "train.evaluations": 0}  # 1,000 steps, in blocks of 5
    with Rig(tmp_path, settings).until(7) as rig:
        seen, head = rig.replies("bank"), [w.clone() for w in rig.side.head.parameters()]
        head_step = rig.side.head_training.step
    with Rig(tmp_path, settings, resume=True) as rig:
        server = rig.side
        server.head_training.train_until(head_step, server.cache.values, server.targets)
        assert all(map(torch.equal, head, server.head.parameters()))
        rig.until(12)
        assert [rig.replies("bank")[step] for step in (7, 8, 9)] == [None] * 3
        assert torch.equal(rig.handle("bank", rig.request("bank", 6)).tensors["reply"], seen[6])
        assert not rig.handle("bank", rig.request("bank", 8)).tensors


def test_an_encoder_that_mixes_rows_stops_the_run_before_any_charge(tmp_path):
    mixing = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    with (
        Rig(tmp_path, modules={"bank": mixing}) as rig,
        pytest.raises(InputError, match="mixes rows"),
    ):
        rig.talk()
    assert not list(tmp_path.glob("server/ledger*"))


STATED = {
    f"clients.{name}.columns.x{n}.range": [-4, 4] for name in ("bank", "telecom") for n in range(4)
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "protects"),
    [
        ({}, "labels"),
        (STATED, "labels and features"),
        (STATED | {"model.init": "pca"}, "labels"),
        (STATED | {"method": "vafl"}, "labels"),
        (dict(list(STATED.items())[1:]), "labels"),
        (STATED | {"head.private": False}, "nothing"),
        (STATED | {"privacy.epsilon": math.inf}, "nothing"),
    ],
)
def test_features_are_covered_only_where_nothing_is_fitted(tmp_path, settings, protects):
    with Rig(tmp_path, settings) as rig:
        privacy = rig.talk().finish()["privacy"]
    assert privacy["protects"] == protects
    assert (privacy["epsilon"] is None) == (protects == "nothing")
    assert "can reveal a client's columns" in json.dumps(privacy["statement"])


def test_with_stated_columns_one_row_changes_only_its_own_embedding(tmp_path):
    fills = []
    for value in 0.0, 1e9:
        server, clients = make_frames()
        clients["bank"].loc[:0, "x0"] = value
        settings = STATED | {"data.test_fraction": 0.0, "data.validation_fraction": 0.0}
        with Rig(tmp_path / str(value), settings, (server, clients)).until(0) as rig:
            fills.append(rig.side.cache.values)
    assert (fills[0] != fills[1]).any(1).sum() == 1


@pytest.mark.slow
def test_the_published_accounting_is_never_reported_as_true(tmp_path):
    settings = {"privacy.accounting": "paper", "privacy.epsilon": 1.0}
    with Rig(tmp_path / "a", settings) as rig:
        privacy = rig.talk().finish()["privacy"]
    assert privacy["epsilon"] > 2 * privacy["epsilon_claimed"] == 2
    with Rig(tmp_path / "b", settings | {"head.private": False}) as rig:
        privacy = rig.talk().finish()["privacy"]
    assert (privacy["epsilon"], privacy["epsilon_claimed"]) == (None, 1)
