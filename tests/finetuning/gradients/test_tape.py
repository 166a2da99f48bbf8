"""Layers beyond the usual ones: each is exact, or refused by name."""

import pytest
import torch
from finetuning.gradients.language_models import clipped_sum, error, gradient, randomised, release
from torch import nn
from torch.nn import functional

from dpzv.errors import InputError

both_kinds = pytest.mark.parametrize("clipping", ["ghost", "per-sample"])
STATES = torch.randn(4, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def tokens(x):
    return (x[:, :, 0].abs() * 3).long() % 5


def square():
    return nn.Linear(6, 6)


def losses(model, states):
    return model(states).flatten(1).sin().sum(dim=1)


EXACT = {
    "head on pooled states": lambda: Model(lambda m, x: m.a(x.mean(1)), a=nn.Linear(6, 2)),
    "changed in place": lambda: nn.Sequential(square(), nn.ReLU(inplace=True), square()),
    "one layer thrice": lambda: Model(lambda m, x: m.a(m.a(m.a(x).tanh())[:, :2]), a=square()),
    "four dimensions": lambda: Model(lambda m, x: m.a(x.unflatten(2, (2, 3))), a=nn.Linear(3, 9)),
    "flattened rows": lambda: Model(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=square()),
    "norm of two dimensions": lambda: nn.LayerNorm((4, 6)),
    "norm without a bias": lambda: nn.LayerNorm(6, bias=False),
    "unused layer": lambda: Model(lambda m, x: m.a(x), a=square(), b=square()),
    "discarded output": lambda: Model(lambda m, x: (m.b(x), m.a(x))[1], a=square(), b=square()),
    "tied by hand": lambda: Model(
        lambda m, x: functional.linear(m.a(tokens(x)), weight=m.a.weight),
        a=nn.Embedding(5, 6, padding_idx=-1),
    ),
    "convolution": lambda: nn.Sequential(square(), nn.Conv1d(4, 4, 3), nn.GroupNorm(2, 4)),
    "no rule, twice": lambda: Model(lambda m, x: m.a(m.a(x).tanh()), a=nn.RMSNorm(6)),
    "a rule and no rule": lambda: Model(
        lambda m, x: functional.linear(m.a(x), m.a.w),
        a=Model(lambda m, x: x @ m.w, w=nn.Parameter(torch.ones(6, 6))),
    ),
    "both in one layer": lambda: Model(
        lambda m, x: functional.linear(x, m.w) @ m.w, w=nn.Parameter(torch.ones(6, 6))
    ),
}
REFUSED = {
    "outside its layer": (
        lambda: Model(lambda m, x: m.a(x) @ m.a.weight, a=square()),
        "a.weight: it is used outside",
    ),
    "beside other layers": (
        lambda: Model(lambda m, x: m.a(x) + m.b, a=square(), b=nn.Parameter(torch.ones(6))),
        "of b: it is used outside",
    ),
    "fused attention": (
        lambda: Model(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(6, 2)),
        "a.(in|out)_proj",
    ),
    "shared by all rows": (
        lambda: Model(lambda m, x: x + m.a(torch.ones_like(x[:1])), a=square()),
        "a.weight: its layer's input",
    ),
    "positions first": (
        lambda: Model(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=square()),
        "a.weight: rows mix",
    ),
    "positions without rows": (
        lambda: Model(lambda m, x: x + m.a(torch.arange(4)), a=nn.Embedding(4, 6)),
        "a.weight: rows mix",
    ),
    "batch statistics": (
        lambda: Model(lambda m, x: (y := m.a(x)) - y.mean(dim=0), a=square()),
        "a.weight: rows mix",
    ),
}


@both_kinds
@pytest.mark.parametrize("case", EXACT)
def test_unusual_layers_are_exact(case, clipping):
    model = randomised(EXACT[case]())
    rows = torch.stack([gradient(model, losses(model, row)) for row in STATES.split(1)])
    ours = release(model, [lambda: losses(model, STATES)], 0.1, clipping)
    assert error(ours, clipped_sum(rows, 0.1)) < 1e-9


@both_kinds
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(case, clipping):
    make, message = REFUSED[case]
    model = randomised(make())
    with pytest.raises(InputError, match=message):
        release(model, [lambda: losses(model, STATES)], 0.1, clipping)
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_batchs_mean_loss_is_refused():
    model = randomised(square())
    with pytest.raises(InputError, match="one loss a row"):
        release(model, [lambda: losses(model, STATES).mean()], 0.1)


@both_kinds
def test_a_row_without_a_gradient_adds_nothing(clipping):
    model = randomised(nn.Sequential(square(), nn.LayerNorm(6, eps=0)))
    assert not release(model, [lambda: 0 * losses(model, STATES)], 0.1, clipping).any()
    weights = torch.tensor([1, 0, 0, 0])
    ours = release(model, [lambda: weights * losses(model, STATES)], None, clipping)
    assert error(ours, gradient(model, losses(model, STATES[:1]))) < 1e-9
