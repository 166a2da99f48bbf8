"""Forward passes at θ + λu, while the stored weights stay as they are."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dpzv.zeroth.directions import Directions

# The most entries of a matrix that are copied at once. A GPU pays for every call, so it takes more.
_LARGEST_COPY = 2**19
_GPU_FACTOR = 16
# These read no value, so they need no copy.
_METADATA_METHODS = {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    Tensor.__len__,
}
_METADATA_ATTRIBUTES = {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_nested"}


class Perturbation(TorchFunctionMode):
    """Inside it, any torch function that is given one of `weights` gets a shifted copy instead.

    The copy lives for that call alone. Since tensors are known by identity, a tied one has the
    same shift in every use, and it does not matter which module reads it.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], directions: Directions, step: int, k: int, shift: float
    ) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._directions = directions
        self._step, self._k, self._shift = step, k, shift

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA_METHODS or _attribute(func) in _METADATA_ATTRIBUTES:
            return func(*args, **kwargs)
        if len(args) > 1 and id(args[1]) in self._names:
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return self._embedding(args[0], args[1])
            if func is functional.linear and args[1].numel() > _largest_copy(args[1]):
                return self._linear(*args, **kwargs)
        return func(*self._swap(args), **{key: self._swap(v) for key, v in kwargs.items()})

    def _swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._swap, value))
        return self._span(value, 0, value.numel()).view_as(value) if self._has(value) else value

    def _has(self, value: Any) -> bool:
        return id(value) in self._names

    def _span(self, weight: Tensor, start: int, length: int) -> Tensor:
        """Shifted entries `start` to `start + length` of the flat tensor."""
        name, size = self._names[id(weight)], weight.numel()
        entries = range(start, start + length)
        signs = self._directions.span(name, self._step, self._k, size, entries, weight.device)
        return self._shifted(weight.reshape(-1)[start : start + length], signs).to(weight.dtype)

    def _shifted(self, values: Tensor, signs: Tensor) -> Tensor:
        """In at least float32."""
        if values.dtype == torch.float64:
            signs = signs.double()
        return torch.add(values, signs, alpha=self._shift, out=signs)

    def _embedding(self, indices: Tensor, table: Tensor) -> Tensor:
        """Only the rows that are looked up are shifted, and they are not rounded to bfloat16."""
        rows, places = indices.unique(return_inverse=True)
        name = self._names[id(table)]
        signs = self._directions.rows(name, self._step, self._k, table.shape, rows)
        return functional.embedding(places, self._shifted(table.index_select(0, rows), signs))

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A large matrix, such as a vocabulary's, a band of its rows at a time."""
        units, width = weight.shape
        band = max(_largest_copy(weight) // width // 128, 1) * 128
        bias, parts = self._swap(bias), []
        for first in range(0, units, band):
            count = min(band, units - first)
            rows = self._span(weight, first * width, count * width).view(count, width)
            offsets = None if bias is None else bias[first : first + count]
            parts.append(functional.linear(inputs, rows, offsets))
        return torch.cat(parts, dim=-1)


def _largest_copy(weight: Tensor) -> int:
    return _LARGEST_COPY * (_GPU_FACTOR if weight.is_cuda else 1)


def _attribute(func: Any) -> str | None:
    """The name of the tensor attribute that `func` reads, if that is what it does."""
    return getattr(getattr(func, "__self__", None), "__name__", None)
