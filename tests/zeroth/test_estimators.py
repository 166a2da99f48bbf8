import copy

import pytest
import torch
from torch import nn

from dpzv.models.encoders import LinearEncoder, MlpEncoder, squash, squash_slope
from dpzv.zeroth import estimators
from dpzv.zeroth.directions import Directions, units
from dpzv.zeroth.estimators import DenseEstimator, SharedEstimator, UnitEstimator
from dpzv.zeroth.sgd import NormalisedSGD

CPU = torch.device("cpu")
DIRECTIONS = Directions(b"seed")


def make(kind, count, smoothing=1e-3):
    torch.manual_seed(0)
    encoder = (MlpEncoder if kind == "mlp" else LinearEncoder)(6, 3)
    if kind == "unit":
        return encoder, UnitEstimator(encoder.linear, squash, DIRECTIONS, count, smoothing)
    return encoder, DenseEstimator(encoder, DIRECTIONS, count, smoothing)


def dense(differences, step, width):
    """Per-unit differences with their zeros put back."""
    if differences.ndim == 3:
        return differences
    chosen = nn.functional.one_hot(units(step, differences.shape[1], width, CPU), width)
    return differences[:, :, None] * chosen


def test_a_direction_depends_on_seed_step_index_and_name_only():
    def draw(seed=b"s", name="w", step=3, first=0, count=5):
        return Directions(seed).signs(name, step, first, count, 300, CPU)

    assert torch.equal(draw()[2:4], draw(first=2, count=2))
    for other in draw(seed=b"t"), draw(name="b"), draw(step=4), draw(first=5):
        assert abs((other * draw()).mean()) < 0.1
    assert draw().abs().eq(1).all()
    # Stored logs of replies rebuild encoders only while these never change.
    assert draw()[0, :12].tolist() == [-1, -1, -1, -1, 1, -1, 1, -1, 1, 1, -1, -1]


@pytest.mark.parametrize("kind", ["unit", "linear", "mlp"])
def test_differences_equal_two_plain_passes_along_the_applied_direction(kind):
    encoder, estimator = make(kind, count=4)
    before, inputs = copy.deepcopy(encoder.state_dict()), torch.randn(5, 6)
    centre, differences = estimator.probe(1, inputs)
    assert centre.grad_fn is None
    assert differences.grad_fn is None
    assert all(torch.equal(value, before[name]) for name, value in encoder.state_dict().items())
    assert torch.allclose(centre, encoder(inputs), atol=1e-3)
    for k in range(4):
        direction, sides = estimator.gradient(1, 4 * torch.eye(4)[k]), []
        for sign in 1, -1:
            moved = copy.deepcopy(encoder).double()
            for weight, part in zip(moved.parameters(), direction, strict=True):
                weight.data += sign * 1e-3 * part
            sides.append(moved(inputs.double()))
        plain = ((sides[0] - sides[1]) / 2e-3).float()
        assert torch.allclose(dense(differences, 1, 3)[:, k], plain, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "count"), [("unit", 30), ("unit", 20), ("linear", 30), ("mlp", 300)]
)
def test_the_estimate_is_unbiased_for_the_autograd_gradient(kind, count):
    encoder, estimator = make(kind, count)
    inputs, outer = torch.randn(8, 6), torch.randn(8, 3)
    exact = torch.autograd.grad((encoder(inputs) * outer).sum(), list(encoder.parameters()))
    exact, total = nn.utils.parameters_to_vector(exact), 0
    for step in range(150):
        differences = dense(estimator.probe(step, inputs)[1], step, 3)
        slopes = torch.einsum("rkw,rw->k", differences, outer)
        total += torch.cat([part.flatten() for part in estimator.gradient(step, slopes)]) / 150
    assert (total - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("count", [30, 31, 2])
def test_shared_slopes_are_autograds_along_their_directions_and_unbiased(count):
    encoder, _ = make("linear", 1)
    estimator = SharedEstimator(encoder.linear, squash, DIRECTIONS, count)
    inputs, outer = 2 * torch.randn(8, 6), torch.randn(8, 3)
    exact = torch.autograd.grad((encoder(inputs) * outer).sum(), list(encoder.parameters()))
    exact, total, steps = nn.utils.parameters_to_vector(exact), 0, 4500 // count

    def flat(step, slopes):
        return torch.cat([part.flatten() for part in estimator.gradient(step, slopes)])

    for step in range(steps):
        centre, shifts = estimator.probe(step, inputs)
        layers = estimator.slopes(step, count, shifts, outer * squash_slope(centre) * 3**0.5)
        slopes = torch.cat([(left.T @ right).flatten() for left, right in layers])
        total += flat(step, slopes) / steps
    directions = torch.stack([flat(step, count * one) for one in torch.eye(count)])
    assert torch.allclose(centre, encoder(inputs), atol=1e-5)
    assert torch.allclose(slopes, directions @ exact, atol=1e-4)
    assert (total - exact).norm() < 0.15 * exact.norm()


def test_chunks_and_loops_agree_with_one_batched_pass(monkeypatch):
    inputs, slopes = torch.randn(5, 6), torch.randn(7)
    _, batched = make("mlp", 7)
    monkeypatch.setattr(estimators, "_BATCHED_WEIGHTS", 700)
    monkeypatch.setattr(estimators, "vmap", lambda _: (_ for _ in ()).throw(RuntimeError))
    _, looped = make("mlp", 7)
    found = [*looped.probe(0, inputs), *looped.gradient(0, slopes)]
    monkeypatch.undo()
    for left, right in zip(
        found, [*batched.probe(0, inputs), *batched.gradient(0, slopes)], strict=True
    ):
        assert torch.allclose(left, right, atol=1e-3)


def test_squash_is_a_scaled_tanh():
    values = torch.linspace(-50, 50, 1001)
    assert torch.allclose(squash(values), 3 * torch.tanh(values / 3), atol=1e-6)


@pytest.mark.parametrize("noise", [1e-4, 1.0, 1e4])
def test_descent_wanders_by_its_reach_at_any_noise(noise):
    torch.manual_seed(0)
    weights = torch.zeros(2000)
    descent = NormalisedSGD([weights], learning_rate=0.5, steps=200)
    for step in range(200):
        descent.step(step, [noise * torch.randn(2000)])
    assert weights.std() == pytest.approx(0.5, rel=0.05)
