"""One forward and one backward pass, which yield per-row terms in place of weight gradients."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dpzv.errors import InputError
from dpzv.finetuning.gradients.ghost import Dense, Term
from dpzv.finetuning.gradients.rules import OPERATIONS, Operation, Rule, without_idle

Keep = Callable[[str, Term], None]


class Tape(TorchFunctionMode):
    """Records one micro-batch's uses of `weights`, the model's trainable tensors by name.

    An operation with a rule runs on detached weights. Any other layer runs once a row. If the
    losses then still depend on a weight itself, some use was missed, and it is refused.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._model = model
        self._names = {id(weight): name for name, weight in weights.items()}
        self._anchor = torch.zeros((), requires_grad=True)
        self._rows: int | None = None
        self._leading: list[tuple[str, int, bool]] = []  # name, first dimension, may be flattened
        self._keep: Keep | None = None  # None while the rows' independence is checked

    @property
    def used(self) -> set[str]:
        return {name for name, _, _ in self._leading}

    def forward(self, losses_of: Callable[[], Tensor]) -> Tensor:
        """The [rows] losses, ready for `check_rows` and `backward`."""
        with ExitStack() as stack, torch.enable_grad(), self:
            for layer in self._model.modules():
                if not any(layer.children()) and any(map(self._name, layer.parameters())):
                    hook = layer.register_forward_hook(self._fall_back, with_kwargs=True)
                    stack.enter_context(hook)
            losses = losses_of()
        if losses.dim() != 1:
            raise InputError(f"DP-SGD needs one loss a row, and got shape {list(losses.shape)}.")
        for name in filter(None, map(self._name, leaves([losses]))):
            raise _refusal(name, "it is used outside a layer, or in a way that no rule covers")
        self._rows = rows = len(losses)
        for name, size, flattened in self._leading:
            if rows and size != rows and not (flattened and size % rows == 0):
                raise _refusal(name, "its layer's input does not have the rows as first dimension")
        return losses

    def check_rows(self, losses: Tensor) -> None:
        """Refuse a model in which the odd rows' losses send any gradient to the even rows."""
        odd = torch.arange(len(losses), device=losses.device) % 2
        self._pass_back(losses, odd.to(losses.dtype), None)

    def backward(self, losses: Tensor, keep: Keep) -> None:
        """Call `keep(name, term)` for each use of a weight."""
        self._pass_back(losses, torch.ones_like(losses), keep)

    def _pass_back(self, losses: Tensor, weights: Tensor, keep: Keep | None) -> None:
        self._keep = keep
        if losses.requires_grad:
            again = keep is None
            torch.autograd.grad(losses, self._anchor, weights, again, allow_unused=True)
        self._keep = None

    def _name(self, tensor: object) -> str | None:
        return self._names.get(id(tensor))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in OPERATIONS or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func is functional.embedding:
            args = self._for_each_row(args[0], args[1]), *args[1:]
        operation = OPERATIONS[func](*args, **kwargs)
        if operation is None or self._name(operation.input):
            return func(*args, **kwargs)
        rules = [(name, rule) for weight, rule in operation.weights if (name := self._name(weight))]
        args = [each.detach() if self._name(each) else each for each in args]
        kwargs = {key: each.detach() if self._name(each) else each for key, each in kwargs.items()}
        output = func(*args, **kwargs)
        return self._record(operation, rules, output) if rules else output

    def _for_each_row(self, tokens: Tensor, weight: Tensor) -> Tensor:
        """Positions of [1, T] as [rows, T], or their gradient would arrive summed over rows.

        The first lookup is taken to be the text's, and so to tell the number of rows.
        """
        self._rows = self._rows or math.prod(tokens.shape[:1])
        if self._name(weight) and tokens.dim() > 1 and len(tokens) == 1:
            return tokens.expand(self._rows, *tokens.shape[1:])
        return tokens

    def _record(self, use: Operation, rules: list[tuple[str, Rule]], output: Tensor) -> Tensor:
        places = output.shape[: output.dim() - use.features]
        self._leading += [(name, math.prod(places[:1]), len(places) == 1) for name, _ in rules]
        listen = partial(self._hear, rules, math.prod(places))
        return tap(output, self._anchor, listen, use.input)

    def _hear(self, rules: list[tuple[str, Rule]], places: int, grad: Tensor, x: Tensor) -> None:
        assert self._rows
        shape = self._rows, places // self._rows, -1
        if self._keep is None:
            return _check_even_rows(rules[0][0], grad.reshape(shape))
        grad = grad.reshape(shape)
        x = without_idle(x.reshape(shape), grad)
        for name, rule in rules:
            self._keep(name, rule(x, grad))

    def _fall_back(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        """If a layer used its weights without a rule, run it again with a copy for each row."""
        inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not (isinstance(output, Tensor) and output.dim() and inputs):
            return None
        rows, own = len(output), dict(layer.named_parameters())
        missed = {self._name(leaf) for leaf in leaves([output], inputs)} - {None}
        if not missed & set(map(self._name, own.values())) or inputs[0].shape[:1] != (rows,):
            return None
        copies = {}
        for key, weight in own.items():
            if name := self._name(weight):
                self._leading.append((name, rows, False))
                stacked = weight.detach().expand(rows, *weight.shape)
                copies[key] = tap(stacked, self._anchor, partial(self._hear_copies, name))
        # This hook runs again inside, and does nothing there: the copies are not leaves.
        return call_by_row(layer, copies, args, kwargs)

    def _hear_copies(self, name: str, gradients: Tensor) -> None:
        if self._keep is None:
            return _check_even_rows(name, gradients)
        self._keep(name, Dense(gradients))


def _check_even_rows(name: str, gradients: Tensor) -> None:
    # A non-finite row gives 0 × NaN here, which is no sign of mixing.
    if gradients[::2].nan_to_num(0, 0, 0).any():
        raise _refusal(name, "rows mix after its layer, so one row's loss reaches another's input")


def _refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"DP-SGD cannot get each row's gradient of {name}: {cause}. "
        "Freeze it (with LoRA, say), or use dpzero, which needs no gradients."
    )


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
