import pytest
import torch
from opacus import GradSampleModule
from torch import nn

from dpzv.errors import InputError
from dpzv.models import heads
from dpzv.models.custom import build
from dpzv.models.devices import select_device
from dpzv.models.heads import NetworkHead, row_gradients
from dpzv.models.refit import Refit, fit_refit
from dpzv.models.task import Loss, Task
from dpzv.privacy.clipping import clipped_outer_sum, clipped_sum

CPU = torch.device("cpu")
THREE = Task(classes=("a", "b", "c"))
CASES = {
    "plain": (THREE, 1.0),
    "weighted": (Task(classes=("a", "b", "c"), class_weights=(1, 5, 0.2)), 1.0),
    "randomised": (THREE, 0.6),
    "regression": (Task(label_range=(0, 2)), 1.0),
}


@pytest.mark.parametrize("hidden", [0, 5])
@pytest.mark.parametrize(("task", "keep"), CASES.values(), ids=CASES)
def test_closed_form_gradients_equal_autograd_row_by_row(task, keep, hidden):
    torch.manual_seed(0)
    head, loss = NetworkHead(4, task.outputs, hidden), Loss(task, CPU, keep)
    for weight in head.parameters():
        nn.init.normal_(weight)
    inputs, targets = torch.randn(6, 4, requires_grad=True), task.targets(torch.arange(6) % 3)
    values, mask = loss.values(head(inputs), targets), torch.arange(6) != 2
    each = [
        torch.autograd.grad(v, list(head.parameters()), retain_graph=True) for v in values[mask]
    ]
    exact = clipped_sum(torch.stack([torch.cat([g.flatten() for g in row]) for row in each]), 0.3)
    gradients = row_gradients(head, loss)
    (layers,) = gradients.by_weights(inputs, targets, mask)
    assert torch.allclose(clipped_outer_sum(layers, 0.3), exact, atol=1e-5)
    at_inputs = torch.autograd.grad(values.sum(), inputs)[0]
    assert torch.allclose(gradients.by_inputs(inputs, targets)[0], at_inputs, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_users_head_is_clipped_as_opacus_would(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(heads, "_CHUNK_ENTRIES", 200)
    head = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))
    inputs, targets = torch.randn(10, 4), torch.arange(10) % 3
    chunks = list(row_gradients(head, Loss(THREE, CPU)).by_weights(inputs, targets, targets >= 0))
    oracle = GradSampleModule(head, loss_reduction="sum")
    nn.functional.cross_entropy(oracle(inputs), targets, reduction="sum").backward()
    each = torch.cat([weight.grad_sample.flatten(1) for weight in head.parameters()], 1)
    expected = (each * (0.5 / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    assert len(chunks) > 1
    assert torch.allclose(
        sum(clipped_outer_sum(c, 0.5) for c in chunks).float(), expected, atol=1e-5
    )


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.linear, self.gate, self.mix = nn.Linear(4, 2), nn.Parameter(torch.zeros(())), mix
        self.register_buffer("last", torch.zeros(4))

    def forward(self, rows):
        return self.linear(self.mix(self, rows))


def remember(module, rows):
    shifted, module.last = rows + module.last, rows.mean(0)
    return shifted


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)),
        nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, track_running_stats=False)).eval(),
        Mixing(lambda module, rows: rows - rows.mean(0)),
        Mixing(lambda module, rows: rows / rows.abs().max()),
        Mixing(lambda module, rows: rows + rows.roll(2, 0)),
        Mixing(lambda module, rows: rows + module.gate * rows.mean(0)),
        Mixing(remember),
    ],
)
def test_a_module_that_mixes_rows_is_refused_by_its_behaviour(module):
    with pytest.raises(
        InputError, match=r"the head mixes rows.*(LayerNorm|dimension 0|earlier calls)"
    ):
        build(module, 4, 2, "the head")


@pytest.mark.parametrize("layer", [nn.LayerNorm(2), nn.Dropout(0.5), nn.BatchNorm1d(2).eval()])
def test_a_module_that_keeps_rows_apart_is_copied_and_made_deterministic(layer):
    given = nn.Sequential(nn.LazyLinear(2), layer)
    module, width = build(given, 4, 9, "the encoder")
    rows = torch.randn(5, 4)
    assert width == 2
    assert module is not given
    assert torch.equal(module(rows), module(rows))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(9, 2), r"failed on an input of shape \[16, 4\]"),
        (nn.Flatten(0), r"shape \[rows, outputs\]"),
        (lambda inputs, outputs: 3, "must be a torch.nn.Module"),
        (lambda: nn.Linear(4, 2), r"factory\(4, 2\)"),
        ("no_such_module:make", "cannot load"),
    ],
)
def test_a_broken_module_is_named(source, message):
    with pytest.raises(InputError, match=message):
        build(source, 4, 2, "the encoder")


def test_a_missing_device_is_named():
    with pytest.raises(InputError, match="party 'bank': device 'cuda:99' is not available"):
        select_device("cuda:99", "bank")


@pytest.mark.slow
def test_refit_learns_what_no_linear_model_can_and_survives_storage():
    torch.manual_seed(0)
    inputs = torch.randn(2500, 3)
    targets = (inputs[:, 1] * inputs[:, 2] > 0).long()
    joint, alone = fit_refit(inputs[:2000], targets[:2000], Task(classes=("a", "b")), 1, seed=0)
    restored = Refit.restore(joint.layout, joint.state_dict())
    assert torch.equal(restored(inputs), joint(inputs))
    assert (joint(inputs[2000:]).argmax(1) == targets[2000:]).float().mean() > 0.93
    assert (alone(inputs[2000:]).argmax(1) == targets[2000:]).float().mean() < 0.6
