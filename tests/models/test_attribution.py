import itertools
import math

import pytest
import torch

from dpzv.models.attribution import Shapley, shuffled_change


def explain(model, inputs, groups, reference):
    return Shapley(groups, reference)(model, inputs, torch.ones(len(inputs), 1))


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).double()


def test_few_groups_get_the_values_of_shapleys_formula():
    groups = [torch.tensor(group) for group in ([0, 3], [1], [2], [4, 5])]
    row, reference, weights = drawn(1, 6), drawn(6), drawn(6, 5)

    def model(inputs):
        return torch.relu(inputs @ weights).square().sum(1, keepdim=True)

    def worth(coalition):
        mixed = reference.clone()
        for group in coalition:
            mixed[groups[group]] = row[0, groups[group]]
        return float(model(mixed[None]))

    expected = [
        sum(
            (worth([*others, group]) - worth(others)) / (4 * math.comb(3, size))
            for size in range(4)
            for others in itertools.combinations({0, 1, 2, 3} - {group}, size)
        )
        for group in range(4)
    ]
    baseline, values = explain(model, row, groups, reference)
    assert values[0].tolist() == pytest.approx(expected)
    assert baseline.item() == pytest.approx(worth([]))


def test_many_groups_that_interact_in_pairs_get_exact_values_too():
    inputs, pairs = drawn(50, 30), drawn(30, 30)

    def model(rows):
        return (rows @ pairs * rows).sum(1, keepdim=True)

    values = explain(model, inputs, torch.arange(30).split(1), torch.zeros(30).double())[1]
    torch.testing.assert_close(values, inputs * (inputs @ (pairs + pairs.T)) / 2)


@pytest.mark.parametrize("groups", [1, 7, 8, 40])
def test_values_add_up_and_do_not_depend_on_the_batch(groups):
    inputs, weights, reference = drawn(20, groups), drawn(groups, 9), drawn(groups)

    def model(rows):
        return torch.tanh(rows @ weights).prod(1, keepdim=True)

    columns = torch.arange(groups).split(1)
    baseline, values = explain(model, inputs, columns, reference)
    torch.testing.assert_close(baseline + values.sum(1), model(inputs)[:, 0])
    torch.testing.assert_close(explain(model, inputs[7:8], columns, reference)[1], values[7:8])


def test_shuffling_a_column_moves_a_linear_model_by_its_weight():
    weights = torch.tensor([[3.0], [0.0], [-1.0]]).double()
    changes = shuffled_change(lambda rows: rows @ weights, drawn(4000, 3), torch.arange(3).split(1))
    gap = 2 / math.sqrt(math.pi)  # the mean distance of two standard normal values
    assert changes == pytest.approx([3 * gap, 0, gap], rel=0.05)
