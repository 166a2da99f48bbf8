"""Two tools on autograd's graph: listen to a tensor's gradient, and find what it depends on."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor, listen: Any, kept: list[Tensor]) -> Tensor:
        ctx.listen = listen
        ctx.save_for_backward(*kept)
        return tensor.detach()  # not a view, so the model may go on to change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.listen(gradient, *ctx.saved_tensors)
        return gradient, None, None, None


def tap(tensor: Tensor, anchor: Tensor, listen: Callable[..., None], *kept: Tensor) -> Tensor:
    """`tensor` again. A backward pass to `anchor` calls `listen(its gradient, *kept)`."""
    tapped: Tensor = _Tap.apply(tensor, anchor, listen, [each.detach() for each in kept])
    return tapped


def leaves(outputs: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> list[Tensor]:
    """The leaf tensors that a gradient would reach from `outputs`, other than through `inputs`."""
    seen = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    found = []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.append(node.variable)
    return found
