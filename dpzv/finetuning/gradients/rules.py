"""The operations whose per-row weight gradients follow from their input and output gradient.

Rules match torch functions and not classes, so they hold for any module that calls one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dpzv.finetuning.gradients.ghost import Dense, Lookup, Outer, Term

# From an input of [rows, T, m], or tokens of [rows, T, 1], and an output gradient of [rows, T, n].
Rule = Callable[[Tensor, Tensor], Term]


@dataclass(frozen=True)
class Operation:
    input: Tensor
    weights: Sequence[tuple[Tensor | None, Rule]]
    features: int = 1  # how many of the output's last dimensions belong to one position


def _bias(_: Tensor, gradient: Tensor) -> Term:
    return Dense(gradient.sum(dim=1))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operation | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return Operation(input, [(weight, lambda x, gradient: Outer(gradient, x)), (bias, _bias)])


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Operation | None:
    """GPT-2's `Conv1D`: a linear layer that stores its weight transposed."""
    if options or input.shape != mat2.shape[1:]:
        return None
    return Operation(mat1, [(mat2, Outer), (input, _bias)])


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Operation | None:
    if max_norm is not None or scale_grad_by_freq:
        return None

    def rule(tokens: Tensor, gradient: Tensor) -> Term:
        if padding_idx is not None:
            gradient = gradient.masked_fill(tokens == padding_idx % len(weight), 0)
        return Lookup(tokens[:, :, 0].long(), gradient)

    return Operation(input, [(weight, rule)])


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Operation:
    def gain(x: Tensor, gradient: Tensor) -> Term:
        # Idle positions hold zeros, whose normal form is NaN where eps is 0.
        products = functional.layer_norm(x, x.shape[2:], eps=eps).mul_(gradient)
        return shift(x, products.masked_fill_(gradient == 0, 0))

    def shift(_: Tensor, gradient: Tensor) -> Term:
        return Dense(gradient.sum(dim=1).view(-1, *normalized_shape))

    return Operation(input, [(weight, gain), (bias, shift)], len(normalized_shape))


# Each takes its function's arguments, and returns None for options that it does not cover.
OPERATIONS: Mapping[Callable[..., Any], Callable[..., Operation | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
    functional.layer_norm: _layer_norm,
}


def without_idle(input: Tensor, gradient: Tensor) -> Tensor:
    """`input` [rows, T, ·], zeroed at the positions that have no gradient.

    What lies there, NaN included, then counts for no row. The positions stay, since cutting them
    would let the longest row decide the others' shapes.
    """
    return input.masked_fill(~gradient.any(dim=2, keepdim=True), 0)
