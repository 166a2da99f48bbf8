"""One more row leaves every other row's contribution as it was, to the last bit."""

import math
from dataclasses import replace

import pytest
import reviews
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.finetuning.batching import FILLER, FixedShapeBatcher, arrange
from dpzv.finetuning.corpus import Row
from dpzv.finetuning.gradients.clipping import GhostRows
from dpzv.finetuning.plan import derive_hyperparameters
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.trainer import Trainer
from dpzv.privacy.clipping import clip_rows, clipped_sum
from dpzv.privacy.randomness import SecretRandom

# Short, of the usual length, and two that fill all of the model's positions.
EXTRA = ["a", "the film is fine", "very " * 40, "not a " * 20]
SAMPLES = [[5], [2], [5, 6, 2], [1, 5, 6, 2], [0, 5, 3, 2], list(range(12))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Odd sizes leave a remainder in every vectorised loop, where positions round differently."""
    folder = tmp_path_factory.mktemp("reviews")
    for family in "roberta", "gpt2", "llama":
        tiny.save(folder / family, family, width=20, layers=2)
    return folder


def start(folder, family, task, chosen, drop=0):
    """A job whose training rows begin with EXTRA, less the first `drop`."""
    unnoised = {"epsilon": math.inf, "clip": 1e-3, "sampling": "poisson"}
    chosen = {"privacy": unnoised, "train.micro_batch": 3} | chosen
    config = reviews.config(folder, chosen, family, task)
    corpus = read_corpus(config)
    rows = [Row((text,), corpus.train[0].label) for text in EXTRA] + corpus.train[:20]
    trainer = Trainer(config, replace(corpus, train=rows[drop:], validation=[], test=[]))
    return trainer, trainer.create_optimiser(derive_hyperparameters(config, 24), SecretRandom(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "chosen"),
    [
        ("roberta", "prompt", {"model.tune": "head", "train.directions": 5}),
        ("roberta", "prompt", {"model.tune": "full", "model.precision": "bf16"}),
        ("roberta", "classifier", {"model.tune": "lora", "train.smoothing": 1e-6}),
        ("roberta", "prompt", {"model.tune": "top-k"}),
        ("gpt2", "classifier", {"model.tune": "top-k", "model.cache_megabytes": 0}),
        ("gpt2", "next-token", {"model.tune": "head", "train.pad": True}),
        ("llama", "next-token", {"model.tune": "full"}),
    ],
)
def test_a_rows_slopes_are_the_same_in_every_sample(folder, family, task, chosen):
    def slopes(optimiser, rows):
        return torch.cat(optimiser.slopes(0, "train", rows), dim=1)

    optimiser, seen = start(folder, family, task, chosen)[1], {}
    for rows in SAMPLES:
        for row, share in zip(rows, clip_rows(slopes(optimiser, rows), 1e9), strict=True):
            assert torch.equal(seen.setdefault(row, share), share)
    assert sum(bool(share.any()) for share in seen.values()) > 6
    # Nor do the rows that exist matter: this job lacks the first three, and all numbers shift.
    fewer = slopes(start(folder, family, task, chosen, drop=3)[1], range(9))
    assert torch.equal(fewer.double(), torch.stack([seen[row] for row in range(3, 12)]))
    whole = clipped_sum(slopes(optimiser, range(2, 12)), 1e-3)
    assert (whole - clipped_sum(fewer, 1e-3)).norm() <= 1e-3 * (1 + 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "mode", "clipping"),
    [
        ("roberta", "prompt", "head", "ghost"),
        ("roberta", "prompt", "full", "ghost"),
        ("roberta", "classifier", "top-k", "per-sample"),
        ("gpt2", "next-token", "lora", "ghost"),
        ("gpt2", "next-token", "full", "per-sample"),
        ("llama", "prompt", "full", "ghost"),
    ],
)
def test_a_rows_gradient_and_norm_are_the_same_in_every_sample(
    folder, monkeypatch, family, task, mode, clipping
):
    chosen = {"method": "dp-sgd", "model.tune": mode, "privacy.clipping": clipping}
    trainer, optimiser = start(folder, family, task, chosen)
    weights, norms, passes = trainer.trainable.weights, GhostRows.norms, []

    def watched(self):
        found = norms(self)
        built = [self._built(name, terms).values.flatten(1) for name, terms in self._terms.items()]
        passes.append(torch.cat([found[:, None], *built], dim=1))
        return found

    monkeypatch.setattr(GhostRows, "norms", watched)
    seen, sums = {}, []
    for rows in SAMPLES:
        passes.clear()
        optimiser.release(0, rows)
        sums.append(torch.cat([weight.grad.flatten() for weight in weights.values()]).double())
        for (held, _), shares in zip(
            trainer.trainable.fixed_passes("train", rows), passes, strict=True
        ):
            for at, share in zip(held, shares, strict=True):
                if at == FILLER:
                    assert not share.any()
                else:
                    assert torch.equal(seen.setdefault(rows[at], share), share)
    assert len(seen) == 12
    assert 16 * (sums[3] - sums[2]).norm() == pytest.approx(1e-3, rel=1e-5)  # .grad is float32


def test_cached_states_of_packed_batches_never_serve_a_private_run(folder, tmp_path):
    cache = {"model.cache_dir": str(tmp_path)}
    start(folder, "roberta", "prompt", cache | {"method": "mezo"})
    before = len(list(tmp_path.glob("*.safetensors")))
    start(folder, "roberta", "prompt", cache)
    assert len(list(tmp_path.glob("*.safetensors"))) == before + 1


def test_a_mixture_of_experts_gets_one_row_a_pass(folder):
    trainer, _ = start(folder, "llama", "next-token", {})
    row = trainer.splits["train"][0]
    assert FixedShapeBatcher(trainer.model, trainer.config, row).shape(row).rows == 3
    trainer.model.module.config = transformers.MixtralConfig()
    assert FixedShapeBatcher(trainer.model, trainer.config, row).shape(row).rows == 1


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2**32)), st.integers(1, 9))
def test_every_row_stands_once_at_the_position_that_its_key_gives(keys, size):
    groups = arrange(keys, size)
    assert all(len(group) == size for group in groups)
    placed = [(row, at) for group in groups for at, row in enumerate(group) if row != FILLER]
    assert sorted(placed) == [(row, key % size) for row, key in enumerate(keys)]
