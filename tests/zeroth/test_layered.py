import copy

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dpzv.models.pretrained import autocast, set_precision
from dpzv.zeroth import layered, perturbation
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.layered import LayeredEstimator, LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

CPU = torch.device("cpu")
TOKENS = torch.tensor([[0, 7, 7, 12, 2], [0, 9, 20, 5, 2]])


def estimator(module, count=2, smoothing=1e-3):
    return LayeredEstimator(trainable(module), Directions(b"seed"), count, smoothing)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.sampled_from([1, 7, 48, 128, 200, 256]), st.integers(0, 3))
def test_rows_and_spans_are_parts_of_the_whole_direction(height, width, k):
    directions, size = Directions(b"seed"), height * width
    whole = directions.signs("w", 5, k, 1, size, CPU)[0]
    rows = torch.arange(height)[::3]
    assert torch.equal(
        directions.rows("w", 5, k, (height, width), rows), whole.view(height, -1)[rows]
    )
    entries = range(size // 256 * 128, size)
    assert torch.equal(directions.span("w", 5, k, size, entries, CPU), whole[entries.start :])


@pytest.mark.parametrize("family", ["roberta", "distilbert", "gpt2", "llama"])
@pytest.mark.parametrize("largest_copy", [2**22, 64])
def test_differences_match_autograd_with_tied_weights(family, largest_copy, monkeypatch):
    monkeypatch.setattr(perturbation, "_LARGEST_COPY", largest_copy)
    model = tiny.model(family).double()
    before = copy.deepcopy(model.state_dict())

    def forward():
        return model(TOKENS).logits[:, -1, 5:6]

    centre, differences = estimator(model, smoothing=1e-4).probe(3, forward)
    weights = trainable(model)
    gradients = torch.autograd.grad(forward()[1, 0], list(weights.values()))
    for k in range(2):
        slope = sum(
            gradient.flatten()
            @ Directions(b"seed").signs(name, 3, k, 1, gradient.numel(), CPU)[0].double()
            for name, gradient in zip(weights, gradients, strict=True)
        )
        assert differences[1, k, 0].item() == pytest.approx(slope.item(), rel=2e-3, abs=5e-3)
    assert torch.allclose(centre, forward(), atol=1e-3)
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())


def test_a_weight_that_its_parent_reads_is_perturbed_too():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    module = nn.Sequential(nn.Unflatten(1, (3, 8)), layer, nn.Flatten()).eval()
    inputs = torch.randn(4, 24)
    ours = estimator(module, 1).probe(0, lambda: module(inputs))
    plain = DenseEstimator(module, Directions(b"seed"), 1, 1e-3).probe(0, inputs)
    assert torch.allclose(ours[1], plain[1], atol=5e-3)


def test_updates_are_those_of_the_dense_form(monkeypatch):
    monkeypatch.setattr(layered, "_CHUNK", 1024)
    torch.manual_seed(0)
    ours = nn.Linear(300, 100)
    plain, start = copy.deepcopy(ours), ours.weight.detach().clone()
    dense = DenseEstimator(plain, Directions(b"seed"), 2, 1e-3)
    descents = LayeredSGD(estimator(ours), 0.1, 5), NormalisedSGD(list(plain.parameters()), 0.1, 5)
    for step, slopes in enumerate(torch.randn(5, 2)):
        descents[0].step(step, [slopes])
        descents[1].step(step, dense.gradient(step, slopes))
    assert (ours.weight - plain.weight).norm() < 0.01 * (plain.weight - start).norm()


def test_bf16_weights_do_not_drift_and_keep_small_updates():
    torch.manual_seed(0)
    rough = nn.Linear(256, 256, bias=False)
    set_precision(rough, "bf16")
    exact, again, start = copy.deepcopy(rough).float(), copy.deepcopy(rough), rough.weight.clone()
    with autocast(CPU, "bf16"):
        for step in range(50):
            estimator(rough).probe(step, lambda: rough(torch.ones(1, 256)))
    assert torch.equal(rough.weight, start)
    amounts = torch.tensor([1e-5])  # a twentieth of the gap between most of these weights
    for step in range(100):
        for module in rough, exact, again:
            estimator(module, 1).move(step, amounts)
    moved, wanted = ((module.weight.float() - start).flatten() for module in (rough, exact))
    assert (moved @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.05)
    assert torch.equal(rough.weight, again.weight)
