"""The fallback for a layer without a rule: run it once a row, each with its own weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def call_by_row(
    layer: nn.Module, weights: Mapping[str, Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor:
    """`layer(*args, **kwargs)`, with `weights` of [rows, *shape] in place of its own.

    An argument is cut into rows if it is a tensor with that first dimension.
    """
    copies = {key: stacked.unbind() for key, stacked in weights.items()}
    rows = len(next(iter(copies.values())))

    def cut(value: Any, row: int) -> Any:
        by_row = isinstance(value, Tensor) and value.shape[:1] == (rows,)
        return value[row : row + 1] if by_row else value

    outputs = [
        torch.func.functional_call(
            layer,
            {key: each[row] for key, each in copies.items()},
            tuple(cut(value, row) for value in args),
            {key: cut(value, row) for key, value in kwargs.items()},
        )
        for row in range(rows)
    ]
    return torch.cat(outputs)
