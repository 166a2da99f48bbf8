"""DPZero's guarantee: sensitivity, noise, accounting, and what a crash may not undo."""

import json
import math

import pytest
import reviews
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from dpzv.errors import InputError
from dpzv.finetuning import training
from dpzv.finetuning.corpus import Row, hold_out
from dpzv.finetuning.hyperparameters import derive_hyperparameters
from dpzv.finetuning.optimisers import FirstOrderOptimiser, ZerothOrderOptimiser
from dpzv.finetuning.plan import SinglePlan
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import Trainer
from dpzv.privacy import accounting
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.plan import Event, Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.process import Interrupted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reviews")


def open_optimiser(config):
    trainer = Trainer(config, read_corpus(config))
    hyperparameters = derive_hyperparameters(config, len(trainer.corpus.train))
    return (
        trainer,
        hyperparameters,
        lambda: trainer.create_optimiser(hyperparameters, SecretRandom(0)),
    )


def plan(sampling, rows=1000, batch_size=50, steps=200):
    sizes = {"rows": rows, "batch_size": batch_size, "steps": steps}
    return SinglePlan(**sizes, sampling=sampling, seed=0, noise=Noise(clip=1.0), delta=1e-5)


@pytest.mark.parametrize(
    ("mode", "clip", "precision"),
    [
        ("head", None, "fp32"),
        ("head", 1e-3, "bf16"),
        ("full", None, "bf16"),
        ("top-k", 1e-3, "fp32"),
    ],
)
def test_one_record_moves_a_release_by_at_most_the_clip(folder, mode, clip, precision):
    chosen = {"model.tune": mode, "train.directions": 2, "model.precision": precision}
    config = reviews.config(folder, chosen | ({"privacy.clip": clip} if clip else {}))
    trainer, hyperparameters, optimiser = open_optimiser(config)
    by_length = sorted(range(12), key=lambda row: len(trainer.splits["train"][row].tokens))
    whole = optimiser().release(0, by_length)  # each learner draws the same noise
    moves = [
        (whole - optimiser().release(0, [row for row in by_length if row != gone])).norm().item()
        for gone in (by_length[0], by_length[-1])
    ]
    bound = hyperparameters.plan.noise.clip / hyperparameters.plan.divisor
    grid = hyperparameters.plan.noise.std / 512 / hyperparameters.plan.divisor
    assert 0.1 * bound < max(moves) <= bound + 2 * grid


@pytest.mark.parametrize("clip", [None, 5.0])
def test_an_empty_batch_gets_noise_of_the_planned_size(folder, clip):
    config = reviews.config(folder, {"privacy.clip": clip} if clip else {})
    _, hyperparameters, optimiser = open_optimiser(config)
    optimiser = optimiser()
    noise = torch.stack([optimiser.release(step, []) for step in range(40)])
    expected = hyperparameters.plan.noise.multiplier * (clip or 1.0) / 16
    assert noise.std().item() == pytest.approx(expected, rel=0.03)
    assert noise[:, -1].std().item() > expected / 2  # the votes are noised too


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.floats(1e-9, 1e9))
def test_a_row_and_its_vote_together_have_norm_at_most_one(values, start):
    row = AdaptiveClip(start, 0.1).rows(torch.tensor([values]))
    assert row.norm() <= 1 + 1e-12
    assert all(map(math.isfinite, values)) or not row.any()


@pytest.mark.parametrize("start", [1e-3, 1e4])
def test_the_clip_finds_its_quantile_from_far_away(start):
    torch.manual_seed(0)
    clip = AdaptiveClip(start, 2 / 256)
    for _ in range(120):
        total = clip.rows(30 * torch.randn(256, 1)).sum(0) + 2 * torch.randn(2)
        clip.read(total / 256)
    assert clip.norm.item() == pytest.approx(30 * norm.ppf(0.85), rel=0.15)


def test_add_or_remove_gives_the_check_value():
    event = Event(name="steps", noise_multiplier=2.0, count=2000, rate=0.01)
    found = accounting.epsilon([event], 1e-5, neighbours="add-or-remove")
    assert found == pytest.approx(0.900, abs=2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("epsilon", [0.5, 6.0])
def test_opacus_agrees_with_the_calibrated_plan(epsilon):
    calibrated, oracle = plan("poisson").calibrated(epsilon), PRVAccountant()
    oracle.history = [(calibrated.noise.multiplier, 0.05, 200)]
    assert 0.99 * epsilon < calibrated.epsilon <= epsilon
    assert oracle.get_epsilon(1e-5) == pytest.approx(epsilon, abs=0.03)


def test_shuffled_batches_get_no_credit_and_are_accounted_under_replace_one():
    shuffled = plan("shuffle", steps=190).calibrated(2.0)
    uses = torch.bincount(torch.cat([torch.tensor(shuffled.batch(s, None)) for s in range(190)]))
    (event,) = shuffled.events(190)
    assert (event.rate, event.count, shuffled.neighbours) == (1, uses.max(), "replace-one")
    mu = 2 * math.sqrt(event.count) / event.noise_multiplier
    delta = norm.cdf(mu / 2 - 2 / mu) - math.exp(2) * norm.cdf(-mu / 2 - 2 / mu)
    assert 0.9e-5 < delta <= 1e-5


def test_poisson_batches_vary_as_the_accountant_assumes():
    random = SecretRandom(0)
    sizes = torch.tensor([len(plan("poisson").batch(s, random)) for s in range(600)]).double()
    assert sizes.mean().item() == pytest.approx(50, abs=1)
    assert sizes.var().item() == pytest.approx(47.5, rel=0.2)


def test_a_new_record_moves_no_other_between_training_and_validation():
    rows = [Row((text,), 0) for text, _ in reviews.rows()]
    fewer, more = hold_out(rows[1:], 0.3), hold_out(rows, 0.3)
    assert [[row for row in side if row is not rows[0]] for side in more] == list(fewer)
    assert 20 < len(more[1]) < 55


def stop_at(step):
    def report(progress):
        if progress.phase == "training" and progress.done == step:
            raise Interrupted("a test")

    return report


@pytest.mark.parametrize("method", ["mezo", "sgd"])
@pytest.mark.parametrize("mode", ["head", "lora"])
def test_an_interrupted_run_ends_where_a_whole_one_does(folder, tmp_path, method, mode):
    config = reviews.config(folder, {"method": method, "model.tune": mode, "train.steps": 6})
    whole = finetune(config, tmp_path / "whole")
    with pytest.raises(Interrupted):
        finetune(config, tmp_path / "cut", report=stop_at(3))
    assert finetune(config, tmp_path / "cut", resume=True)["test"] == whole["test"]


@pytest.mark.parametrize(
    ("method", "optimiser", "skipped"),
    [("dpzero", ZerothOrderOptimiser, 1), ("dp-sgd", FirstOrderOptimiser, 4)],
)
def test_a_charged_step_is_never_computed_again(
    folder, tmp_path, monkeypatch, method, optimiser, skipped
):
    config = reviews.config(folder, {"method": method, "model.tune": "lora", "train.steps": 6})
    computed, release = [], optimiser.release

    def dying(self, step, rows):
        ledger = (tmp_path / "server" / "ledger.jsonl").read_text().splitlines()[-1]
        assert json.loads(ledger.rpartition(" ")[0])["charged"] > step
        computed.append(step)
        if step == 3:
            raise Interrupted("a kill")
        return release(self, step, rows)

    monkeypatch.setattr(optimiser, "release", dying)
    monkeypatch.setattr(training.TrainingLoop, "_save", lambda self: None)  # a kill leaves none
    with pytest.raises(Interrupted):
        finetune(config, tmp_path)
    result = finetune(config, tmp_path, resume=True)
    assert computed == list(range(6))
    assert result["parties"]["server"]["steps_skipped"] == skipped
    assert result["privacy"]["events"][0]["count"] == 6


def test_a_run_resumes_only_with_its_own_plan_rows_and_ledger(tmp_path):
    config, out = reviews.config(tmp_path), tmp_path / "run"
    with pytest.raises(Interrupted):
        finetune(config, out, report=stop_at(2))
    with pytest.raises(InputError, match="never overwritten"):
        finetune(config, out)
    with pytest.raises(InputError, match=r"privacy\.epsilon was 1\.0, and is now 2\.0"):
        finetune(reviews.config(tmp_path, {"privacy.epsilon": 2.0}), out, resume=True)
    reviews.write(tmp_path / "train.csv", reviews.rows(seed=5))
    with pytest.raises(InputError, match="training rows are not those"):
        finetune(config, out, resume=True)
    reviews.write(tmp_path / "train.csv", reviews.rows())
    (out / "server" / "ledger.jsonl").unlink()
    with pytest.raises(InputError, match="cannot read the ledger"):
        finetune(config, out, resume=True)


def test_runs_share_a_lifetime_budget_of_one_neighbouring_relation(folder, tmp_path):
    lifetime = {"ledger": str(tmp_path / "ledger"), "lifetime_epsilon": 1.5, "lifetime_delta": 1e-3}
    finetune(reviews.config(folder, {"privacy": lifetime}), tmp_path / "first")
    with pytest.raises(InputError, match="have spent"):
        finetune(reviews.config(folder, {"privacy": lifetime}), tmp_path / "second")
    shuffled = lifetime | {"epsilon": 0.1, "sampling": "shuffle"}
    with pytest.raises(InputError, match="cannot be added"):
        finetune(reviews.config(folder, {"privacy": shuffled}), tmp_path / "third")


@pytest.mark.parametrize(
    "change",
    [{"method": "mezo"}, {"privacy.epsilon": math.inf}, {"privacy.insecure_noise_seed": 1}],
)
def test_a_run_without_a_guarantee_claims_none(folder, tmp_path, change):
    privacy = finetune(reviews.config(folder, change), tmp_path)["privacy"]
    card = json.loads((tmp_path / "server" / "model" / "dpzv.json").read_text())
    assert (privacy["epsilon"], privacy["protects"]) == (None, "nothing")
    assert card["privacy"] == privacy
    assert card.keys() == {"format_version", "method", "task", "privacy"}
