"""One DP-SGD release, from micro-batches of losses to the parameters' `.grad`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from dpzv.finetuning.gradients.rows import BuiltRows, GhostRows
from dpzv.finetuning.gradients.tape import Tape
from dpzv.privacy.mechanisms import GaussianMechanism


class PrivateGradient:
    """Both kinds of `clipping`, "ghost" and "per-sample", give the same release."""

    _FORMS: ClassVar[Mapping[str, type[GhostRows]]] = {"ghost": GhostRows, "per-sample": BuiltRows}

    def __init__(self, model: nn.Module, clipping: str, mechanism: GaussianMechanism) -> None:
        self._model = model
        self._form = self._FORMS[clipping]
        self._mechanism = mechanism
        self._checked: set[str] = set()  # weights after whose layers rows were seen not to mix

    def release(self, micro_batches: Iterable[Callable[[], Tensor]], divisor: float) -> None:
        """Set each trainable `.grad` to (the sum of the rows' clipped gradients + noise) / divisor.

        Each micro-batch runs the model on distinct rows, at least one, and returns their [rows]
        losses. There may be no micro-batch. `divisor` must be public.
        """
        weights = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._model.zero_grad()
        chunks = (partial(self._gradients, weights, losses_of) for losses_of in micro_batches)
        sums = self._mechanism.gradient_sum(chunks, list(weights.values()))
        for weight, total in zip(weights.values(), sums, strict=True):
            weight.grad = total.div_(divisor).to(weight.dtype)

    def _gradients(
        self, weights: Mapping[str, Tensor], losses_of: Callable[[], Tensor]
    ) -> GhostRows:
        tape = Tape(self._model, weights)
        losses = tape.forward(losses_of)
        if len(losses) > 1 and not tape.used <= self._checked:
            tape.check_rows(losses)
            self._checked |= tape.used
        rows = self._form(weights, losses)
        tape.backward(losses, rows.keep)
        return rows
