"""What a client can work out about a reply, since a method's arithmetic is public."""

import torch
from torch import Tensor

from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Method


class _Tap(GaussianMechanism):
    """Releases nothing. It keeps the rows that a method would have had clipped and noised."""

    def __init__(self) -> None:
        self.rows = torch.empty(0)

    def sum(self, rows: Tensor) -> Tensor:
        self.rows = rows
        return rows[0]

    each_row = sum


def row_shares(method: Method, step: int, gradients: Tensor, differences: Tensor | None) -> Tensor:
    """[rows, n]: each row's share of the reply before clipping, if these were its gradients."""
    tap = _Tap()
    method.answer(step, gradients, differences, tap)
    return tap.rows


def echo(method: Method, step: int, rows: int, differences: Tensor | None, reply: Tensor) -> Tensor:
    """[rows, width]: what a reply says of each row's gradient, by the transpose of `row_shares`."""
    if method.replies_by_row:
        return reply.view(rows, -1)
    gradients = torch.zeros(rows, method.link.width, requires_grad=True)
    with torch.enable_grad():
        agreement = (row_shares(method, step, gradients, differences) @ reply).sum()
    return torch.autograd.grad(agreement, gradients)[0]
