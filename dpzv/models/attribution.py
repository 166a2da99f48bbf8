"""How much each group of a model's inputs matters, for any model that maps rows to outputs."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs], row by row

_MOST_EXACT_GROUPS = 7
_COALITIONS = 256  # about as many are evaluated for a row where not all can be
_CELLS = 1 << 21  # of the inputs of one call


class Shapley:
    """Shapley values against one reference row: a group that is left out takes that row's values.

    They are exact for up to 7 groups. For more they are the mean over a fixed sample of orders,
    each with its reverse, which is exact wherever groups interact only in pairs. Either way, a
    row's values add up to its output less the reference's.
    """

    def __init__(self, groups: Sequence[Tensor], reference: Tensor) -> None:
        """`groups` hold positions in `reference` [inputs]. Other inputs keep the row's values."""
        orders = _orders(len(groups))
        steps = Counter(
            (frozenset(order[:place]), group)
            for order in orders
            for place, group in enumerate(order)
        )
        coalitions: dict[frozenset[int], int] = {frozenset(): 0}
        for before, group in steps:
            coalitions.setdefault(before | {group}, len(coalitions))
        self._weights = torch.zeros(len(coalitions), len(groups), dtype=torch.float64)
        for (before, group), count in steps.items():
            self._weights[coalitions[before | {group}], group] += count / len(orders)
            self._weights[coalitions[before], group] -= count / len(orders)
        self._kept = reference.new_ones(len(coalitions), len(reference), dtype=torch.bool)
        for group, inputs in enumerate(groups):
            absent = [place for coalition, place in coalitions.items() if group not in coalition]
            self._kept[torch.tensor(absent)[:, None], inputs] = False
        self._reference = reference

    @property
    def passes(self) -> int:
        """How many rows the model is given for each one that is explained."""
        return len(self._kept)

    @torch.no_grad()
    def __call__(self, model: Function, inputs: Tensor, reading: Tensor) -> tuple[Tensor, Tensor]:
        """The baselines [rows] and the values [rows, groups], in float64.

        What is explained is each row's outputs · its row of `reading` [rows, outputs].
        """
        size, values = max(_CELLS // max(self._kept.numel(), 1), 1), []
        for rows, theirs in zip(inputs.split(size), reading.split(size), strict=True):
            mixed = torch.where(self._kept, rows[:, None], self._reference)
            outputs = model(mixed.flatten(0, 1)).unflatten(0, mixed.shape[:2]).double().cpu()
            values.append((outputs * theirs[:, None]).sum(2))
        worth = torch.cat(values)
        return worth[:, 0], worth @ self._weights


@torch.no_grad()
def shuffled_change(model: Function, inputs: Tensor, groups: Sequence[Tensor]) -> list[float]:
    """For each group: how far the outputs move, on average, when it takes another row's values.

    `inputs` must be in random order.
    """
    usual, others, changes = model(inputs), inputs.roll(1, 0), []
    for group in groups:
        mixed = inputs.clone()
        mixed[:, group] = others[:, group]
        changes.append(float((model(mixed) - usual).double().norm(dim=1).nan_to_num().mean()))
    return changes


def _orders(groups: int) -> list[tuple[int, ...]]:
    if groups <= _MOST_EXACT_GROUPS:
        return list(itertools.permutations(range(groups)))
    random = torch.Generator().manual_seed(0)
    pairs = math.ceil(_COALITIONS / (2 * groups))
    drawn = [tuple(torch.randperm(groups, generator=random).tolist()) for _ in range(pairs)]
    return drawn + [order[::-1] for order in drawn]
