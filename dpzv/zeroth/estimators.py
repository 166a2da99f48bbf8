"""Two-point estimates by forward passes only. The stored weights are never perturbed."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from dpzv.zeroth.directions import Directions, units
from dpzv.zeroth.precision import without_tf32

# How many perturbed weights, and how many rows × directions, one batched pass may hold.
_BATCHED_WEIGHTS = 2**22
_BATCHED_ROWS = 2**17


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """The tensors that training may change. A tied one appears once."""
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


class Estimator(Protocol):
    def probe(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The centre [rows, width], and the differences (h₊ − h₋) / 2λ."""

    def gradient(self, step: int, slopes: Tensor) -> list[Tensor]:
        """(1/K) Σ slopes[k] u_k, for each trainable tensor."""


class DenseEstimator:
    """Every direction perturbs every trainable tensor. Differences are [rows, K, width]."""

    def __init__(
        self, module: nn.Module, directions: Directions, count: int, smoothing: float
    ) -> None:
        self._module = module
        self._weights = {name: tensor.detach() for name, tensor in trainable(module).items()}
        self._directions = directions
        self._count = count
        self._smoothing = smoothing
        self._chunk = max(1, _BATCHED_WEIGHTS // sum(w.numel() for w in self._weights.values()))
        self._batched = count > 1

    @torch.no_grad()
    @without_tf32()
    def probe(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        sums, differences = [], []
        chunk = min(self._chunk, max(1, _BATCHED_ROWS // len(inputs)))
        for _, signs in self._chunks(step, chunk):
            plus, minus = (self._forward(signs, side * self._smoothing, inputs) for side in (1, -1))
            sums.append((plus + minus).sum(0))
            differences.append((plus - minus).transpose(0, 1) / (2 * self._smoothing))
        return torch.stack(sums).sum(0) / (2 * self._count), torch.cat(differences, dim=1)

    def gradient(self, step: int, slopes: Tensor) -> list[Tensor]:
        totals = [torch.zeros_like(weight) for weight in self._weights.values()]
        for first, signs in self._chunks(step, self._chunk):
            for total, sign in zip(totals, signs.values(), strict=True):
                part = slopes[first : first + len(sign)] / self._count
                total += torch.tensordot(part, sign, dims=1)
        return totals

    def _chunks(self, step: int, chunk: int) -> Iterator[tuple[int, dict[str, Tensor]]]:
        for first in range(0, self._count, chunk):
            count = min(chunk, self._count - first)
            yield (
                first,
                {
                    name: self._directions.signs(
                        name, step, first, count, weight.numel(), weight.device
                    ).reshape(count, *weight.shape)
                    for name, weight in self._weights.items()
                },
            )

    def _forward(self, signs: dict[str, Tensor], shift: float, inputs: Tensor) -> Tensor:
        """[directions, rows, width], from perturbed copies of the weights."""

        def one(sign: dict[str, Tensor]) -> Tensor:
            moved = {name: w.add(sign[name], alpha=shift) for name, w in self._weights.items()}
            outputs: Tensor = functional_call(self._module, moved, (inputs,))
            return outputs

        if self._batched:
            try:
                outputs: Tensor = vmap(one)(signs)
                return outputs
            except RuntimeError:  # the module uses an operation that vmap cannot batch
                self._batched = False
        count = len(next(iter(signs.values())))
        return torch.stack([one({name: s[k] for name, s in signs.items()}) for k in range(count)])


class UnitEstimator:
    """For a linear layer and a pointwise activation. Differences are [rows, K].

    Direction k perturbs the weights of one output unit only, scaled by √width so that the
    estimate stays unbiased. The other units' differences are zero, and are neither computed nor
    sent. The variance equals the dense form's, at 1/width of its work and bytes.
    """

    def __init__(
        self,
        layer: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        directions: Directions,
        count: int,
        smoothing: float,
    ) -> None:
        self._weight, self._bias = layer.weight.detach(), layer.bias.detach()
        self._activation = activation
        self._directions = directions
        self._count = count
        self._smoothing = smoothing
        width = layer.out_features
        self._sizes = [width, count]
        self._scale = math.sqrt(width)
        self._latest: tuple[int, tuple[Tensor, Tensor, Tensor]] | None = None

    def probe(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        weight_signs, bias_signs, unit = self._draw(step)
        # One product gives the unperturbed sums and how each direction shifts them. Rows run
        # along the last dimension, which makes picking a direction's unit a plain copy.
        weights = torch.cat([self._weight, weight_signs])
        biases = torch.cat([self._bias, bias_signs])
        sums, shifts = torch.addmm(biases[:, None], weights, inputs.T).split_with_sizes(self._sizes)
        base = sums.index_select(0, unit)
        size = self._smoothing * self._scale
        values = torch.cat([sums, base.add(shifts, alpha=size), base.sub_(shifts, alpha=size)])
        centre, plus, minus = self._activation(values).split_with_sizes([*self._sizes, self._count])
        return centre.T, plus.sub_(minus).div_(2 * self._smoothing).T

    def gradient(self, step: int, slopes: Tensor) -> list[Tensor]:
        weight_signs, bias_signs, unit = self._draw(step)
        shares = self._bias.new_zeros(self._sizes)
        shares.scatter_(0, unit[None], self._scale / self._count).mul_(slopes)
        return [shares @ weight_signs, shares @ bias_signs]

    def _draw(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Signs for a unit's weights [K, inputs] and for its bias [K], and the units [K]."""
        if self._latest is None or self._latest[0] != step:
            width, inputs = self._weight.shape
            device = self._weight.device
            signs = self._directions.signs("linear", step, 0, self._count, inputs + 1, device)
            unit = units(step, self._count, width, device)
            self._latest = step, (signs[:, :-1], signs[:, -1], unit)
        return self._latest[1]


class SharedEstimator:
    """`UnitEstimator`, with each vector of signs used for every unit in turn.

    So K directions take ⌈K / width⌉ vectors. A vector moves any unit's sum by the same *shift*, its
    product with the inputs. These [rows, ⌈K / width⌉] stand in for the differences, which are the
    shift × √width × the activation's slope at that unit, up to O(λ²).
    """

    def __init__(
        self,
        layer: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        directions: Directions,
        count: int,
    ) -> None:
        self._weight, self._bias = layer.weight.detach(), layer.bias.detach()
        self._activation = activation
        self._directions = directions
        self._count = count
        self._latest: tuple[int, Tensor] | None = None

    @staticmethod
    def slopes(
        step: int, count: int, shifts: Tensor, by_unit: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """The rows' `count` slopes, as factors of outer products that are flattened and joined.

        `by_unit` [rows, width] is the loss's derivative by each unit's sum, times √width.
        """
        whole, rest = divmod(count, by_unit.shape[1])
        if not rest:
            return [(shifts, by_unit)]
        some = by_unit.index_select(1, units(step, rest, by_unit.shape[1], by_unit.device))
        return (
            [(shifts[:, :whole], by_unit), (shifts[:, whole:], some)] if whole else [(shifts, some)]
        )

    def probe(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        signs, width = self._draw(step), len(self._bias)
        weights = torch.cat([self._weight, signs[:, :-1]])
        values = torch.addmm(torch.cat([self._bias, signs[:, -1]])[:, None], weights, inputs.T)
        sums, shifts = values.T.split_with_sizes([width, signs.shape[0]], 1)
        return self._activation(sums), shifts

    def gradient(self, step: int, slopes: Tensor) -> list[Tensor]:
        signs, width = self._draw(step), len(self._bias)
        if rest := self._count % width:
            unit = units(step, rest, width, slopes.device)
            last = slopes.new_zeros(width).index_copy_(0, unit, slopes[-rest:])
            slopes = torch.cat([slopes[:-rest], last]) if self._count > width else last
        total = (slopes.view(-1, width).T @ signs).mul_(math.sqrt(width) / self._count)
        return [total[:, :-1], total[:, -1]]

    def _draw(self, step: int) -> Tensor:
        """[shifts, inputs + 1]. The last column is the bias's."""
        if self._latest is None or self._latest[0] != step:
            (width, inputs), device = self._weight.shape, self._weight.device
            count = math.ceil(self._count / width)
            self._latest = (
                step,
                self._directions.signs("linear", step, 0, count, inputs + 1, device),
            )
        return self._latest[1]
