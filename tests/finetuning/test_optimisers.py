"""A step's release: its sensitivity, its noise and its clip norm."""

import math

import pytest
import reviews
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from dpzv.finetuning.optimisers import FirstOrderOptimiser
from dpzv.finetuning.plan import derive_hyperparameters
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import Trainer
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom


def open_optimiser(config):
    trainer = Trainer(config, read_corpus(config))
    hyperparameters = derive_hyperparameters(config, len(trainer.corpus.train))
    return (
        trainer,
        hyperparameters,
        lambda: trainer.create_optimiser(hyperparameters, SecretRandom(0)),
    )


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("clipping", ["ghost", "per-sample"])
def test_the_last_layer_and_the_model_each_get_their_share_of_the_clip(folder, clipping):
    chosen = {"method": "dp-sgd", "model.tune": "full"}
    chosen |= {"privacy": {"epsilon": math.inf, "clip": 1e-3, "clipping": clipping}}
    trainer, hyperparameters, optimiser = open_optimiser(reviews.config(folder, chosen))
    trainable, rows = trainer.trainable, [3, 4, 5]
    parts = [*trainable.model_weights.values()], [trainable.offset.linear.weight]
    share, expected = hyperparameters.last_layer.share, [0.0, 0.0]
    for row in rows:
        (losses,) = trainable.passes("train", [row])
        loss = losses().sum()
        for index, bound in enumerate([1 - share, share]):
            found = torch.autograd.grad(loss, parts[index], retain_graph=True)
            flat = torch.cat([gradient.flatten() for gradient in found])
            assert flat.norm() > 1e-3
            expected[index] += flat * 1e-3 * math.sqrt(bound) / flat.norm()
    optimiser().release(0, rows)
    for weights, total in zip(parts, expected, strict=True):
        released = torch.cat([weight.grad.flatten() for weight in weights])
        assert torch.dist(released * hyperparameters.plan.divisor, total) < 1e-3 * total.norm()


@pytest.mark.slow
def test_both_parts_of_a_gradient_get_noise_of_the_planned_size(folder):
    config = reviews.config(folder, {"method": "dp-sgd", "model.tune": "lora"})
    _, hyperparameters, optimiser = open_optimiser(config)
    optimiser, plan, seen = optimiser(), hyperparameters.plan, []
    for step in range(60):
        optimiser.release(step, [])
        seen.append([torch.cat([w.grad.flatten() for w in p.weights]) for p in optimiser.parts])
    for part in zip(*seen, strict=True):
        assert torch.cat(part).std() == pytest.approx(plan.noise.std / plan.divisor, rel=0.05)


@pytest.mark.slow
def test_ignoring_cross_terms_lets_rows_pass_the_clip_and_voids_epsilon(folder, tmp_path):
    chosen = {"method": "dp-sgd", "privacy.cross_terms": False, "privacy.clip": 1e-3}
    config = reviews.config(folder, chosen, "gpt2", "next-token")
    trainer, hyperparameters, _ = open_optimiser(config)
    silent = GaussianMechanism(Noise(clip=1e-3), SecretRandom(0))
    optimiser = FirstOrderOptimiser(trainer.trainable, hyperparameters, "ghost", silent, False)
    norms = []
    for row in range(12):
        optimiser.release(0, [row])
        gradients = [weight.grad for weight in trainer.trainable.weights.values()]
        norms.append(torch.nn.utils.get_total_norm(gradients).item() * 16 / 1e-3)
    rows, beyond, total, largest = optimiser.unsound.tally.tolist()
    assert (rows, beyond) == (12, sum(norm > 1 for norm in norms))
    assert (total, largest) == pytest.approx((sum(norms), max(norms)), rel=1e-4)
    assert largest > 1.001

    result = finetune(config, tmp_path)
    assert result.privacy.epsilon is None
    assert result.clip_excess.largest > 1


@pytest.mark.parametrize("mode", ["head", "lora"])
@pytest.mark.parametrize("clip", [None, 5.0])
def test_an_empty_batch_gets_noise_of_the_planned_size(folder, clip, mode):
    config = reviews.config(folder, {"model.tune": mode} | ({"privacy.clip": clip} if clip else {}))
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
