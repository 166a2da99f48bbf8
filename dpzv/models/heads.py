"""Heads, and their gradients row by row."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from dpzv.models.task import Loss

# How many per-row gradient entries of a user's head exist at once.
_CHUNK_ENTRIES = 2**22
_BIAS_INPUT = 0.5
_ALL = slice(None)


class NetworkHead(nn.Module):
    """A linear model, plus one layer of `hidden` ReLU units beside it.

    Inputs and activations are scaled to about unit norm. So weights of about 1 suit any width,
    and one clip norm and one rate suit all the layers. The last column of a weight is its bias.
    """

    def __init__(self, inputs: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.zeros(outputs, inputs + 1))
        self.inner = nn.Parameter(torch.randn(hidden, inputs + 1))
        self.outer = nn.Parameter(torch.zeros(outputs, hidden))
        self.input_scale = 1 / math.sqrt(inputs)
        self.hidden_scale = math.sqrt(2 / max(hidden, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = functional.pad(inputs * self.input_scale, (0, 1), value=_BIAS_INPUT)
        hidden = torch.relu(scaled @ self.inner.T) * self.hidden_scale
        return scaled @ self.direct.T + hidden @ self.outer.T


class RowGradients(Protocol):
    """Derivatives of each row's own loss. `inputs` are [rows, width], `targets` [rows]."""

    def by_inputs(
        self, inputs: Tensor, targets: Tensor, columns: slice = _ALL
    ) -> tuple[Tensor, Tensor]:
        """The gradients [rows, columns], and the head's outputs."""

    def by_weights(
        self, inputs: Tensor, targets: Tensor, mask: Tensor
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Chunks of rows, each as the factors of its gradients. Rows outside `mask` give zero."""


def row_gradients(head: nn.Module, loss: Loss) -> RowGradients:
    return _ClosedForm(head, loss) if type(head) is NetworkHead else _Vmapped(head, loss)


class _ClosedForm:
    """Backpropagation through `NetworkHead`, without a graph or per-row weight gradients.

    Inside, rows run along the last dimension: a CPU's kernels are slow on a short one.
    """

    def __init__(self, head: NetworkHead, loss: Loss) -> None:
        self._direct, self._inner, self._outer = (
            weight.detach() for weight in (head.direct, head.inner, head.outer)
        )
        self._input_scale, self._hidden_scale = head.input_scale, head.hidden_scale
        self._loss = loss

    def by_inputs(
        self, inputs: Tensor, targets: Tensor, columns: slice = _ALL
    ) -> tuple[Tensor, Tensor]:
        _, hidden, outputs = self._forward(inputs)
        at_outputs = self._loss.gradient(outputs, targets).T
        columns = slice(*columns.indices(inputs.shape[1]))  # without the bias
        at_inputs = self._direct[:, columns].T @ at_outputs
        if hidden is not None:
            at_hidden = self._at_hidden(at_outputs, hidden.sign_())
            at_inputs.addmm_(self._inner[:, columns].T, at_hidden)
        return at_inputs.mul_(self._input_scale).T, outputs

    def by_weights(
        self, inputs: Tensor, targets: Tensor, mask: Tensor
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        scaled, hidden, outputs = self._forward(inputs)
        at_outputs = self._loss.gradient(outputs, targets).T.mul_(mask)
        if hidden is None:
            yield [(at_outputs.T, scaled.T)]
            return
        # `direct` and `inner` have the same inputs, so they count as one layer.
        at_both = torch.cat([at_outputs, self._at_hidden(at_outputs, hidden.sign())])
        yield [(at_both.T, scaled.T), (at_outputs.T * self._hidden_scale, hidden.T)]

    def _forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The scaled inputs and any hidden units, as [n, rows], and the outputs [rows, n]."""
        scaled = inputs.new_full((inputs.shape[1] + 1, len(inputs)), _BIAS_INPUT)
        torch.mul(inputs.detach().T, self._input_scale, out=scaled[:-1])
        outputs, hidden = self._direct @ scaled, None
        if self._inner.numel():
            hidden = (self._inner @ scaled).relu_()
            outputs.addmm_(self._outer, hidden, alpha=self._hidden_scale)
        return scaled, hidden, outputs.T

    def _at_hidden(self, at_outputs: Tensor, active: Tensor) -> Tensor:
        return ((self._outer.T * self._hidden_scale) @ at_outputs).mul_(active)


class _Vmapped:
    """Any module, run on each row alone, so that rows cannot mix whatever it does."""

    def __init__(self, head: nn.Module, loss: Loss) -> None:
        self._head = head
        self._loss = loss
        self._weights = {n: w.detach() for n, w in head.named_parameters() if w.requires_grad}

    def _row(
        self, weights: dict[str, Tensor], row: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = functional_call(self._head, weights, (row[None],))
        return self._loss.values(outputs, target[None])[0], outputs[0]

    def by_inputs(
        self, inputs: Tensor, targets: Tensor, columns: slice = _ALL
    ) -> tuple[Tensor, Tensor]:
        each = vmap(grad(self._row, argnums=1, has_aux=True), in_dims=(None, 0, 0))
        gradients, outputs = each(self._weights, inputs, targets)
        return gradients.detach()[:, columns], outputs.detach()

    def by_weights(
        self, inputs: Tensor, targets: Tensor, mask: Tensor
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        each = vmap(grad(self._row, has_aux=True), in_dims=(None, 0, 0))
        chunk = max(1, _CHUNK_ENTRIES // sum(w.numel() for w in self._weights.values()))
        parts = zip(inputs.split(chunk), targets.split(chunk), mask.split(chunk), strict=True)
        for rows, their_targets, members in parts:
            gradients, _ = each(self._weights, rows, their_targets)
            yield [
                (members[:, None], g.detach().reshape(len(rows), -1)) for g in gradients.values()
            ]
