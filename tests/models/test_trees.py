import pytest
import torch

from dpzv.models.refit import Refit, fit_refit
from dpzv.models.task import Loss, Task
from dpzv.models.trees import fit_trees

BINARY, REGRESSION = Task(classes=("a", "b")), Task(label_range=(-1.0, 1.0))


def spiky(rows):
    """The label is 1 in narrow bands of one column, where another is positive."""
    inputs = torch.rand(rows, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    inputs[:, 0] = (inputs[:, 0] * 10).round()
    inputs[:, 2] = 5.0
    return inputs, (inputs[:, 0] % 4 == 0) & (inputs[:, 1] > 0)


@pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=["binary", "regression"])
def test_trees_find_bands_and_a_fold_learns_only_from_its_rows(task):
    inputs, truth = spiky(3000)
    labels = truth.long() if task.classes else truth.float() * 2 - 1
    weights = torch.stack([torch.ones(2000), torch.zeros(2000)])
    loss = Loss(task, inputs.device)
    trees = fit_trees(inputs[:2000], labels[:2000], weights, loss, task.outputs)
    taught, untaught = trees(inputs[2000:])[:, :, -1]
    assert ((taught > 0) == truth[2000:]).float().mean() > 0.98
    assert not untaught.any()


@pytest.mark.slow
def test_a_refit_head_with_trees_is_restored_from_its_layout():
    inputs, truth = spiky(6000)
    refit = fit_refit(inputs[:5000], truth[:5000].long(), BINARY, 0, 0, trees=True)[0]
    restored = Refit.restore(refit.layout, refit.state_dict())
    assert torch.equal(restored(inputs), refit(inputs))
    assert (refit(inputs[5000:]).argmax(1) == truth[5000:]).float().mean() > 0.98
