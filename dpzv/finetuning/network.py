"""One pass of the model, with logits only where a loss is taken."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.examples import Batch, Example
from dpzv.finetuning.loading import last_layer, load
from dpzv.models.pretrained import computing


class Network:
    """A Hugging Face model with its encoder. Dropout is off throughout."""

    def __init__(
        self, config: FinetuneConfig, classes: tuple[str, ...], device: torch.device
    ) -> None:
        model, self.encoder = load(config, classes)
        self.model, self.device = model.to(device), device
        self.last = last_layer(model)
        self.task = config.chosen_task
        # The rows of the last layer that score the classes.
        self.label_rows = torch.tensor(
            self.encoder.label_tokens or range(len(classes)), dtype=torch.long, device=device
        )
        self._precision = config.model.precision
        self._over_vocabulary = self.task == "prompt" and config.prompt.loss == "vocabulary"
        self._first_order = config.first_order
        self._options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}

    def batch(self, examples: Sequence[Example], tokens: int | None = None) -> Batch:
        return self.encoder.collate(examples, self.device, tokens)

    def losses(self, batch: Batch) -> Tensor:
        """[rows]. Each is the mean over that row's own places, whatever the other rows hold."""
        targets = batch.targets
        if self._over_vocabulary:
            logits, targets = self.logits(batch), self.label_rows[targets]
        elif self.task == "next-token":
            logits = self.logits(batch)
        elif self._first_order:  # per-row gradients need the last layer's own product
            logits = self.logits(batch).index_select(2, self.label_rows)
        else:
            logits = self.classify(batch)[0][:, None]
        each = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (each.view_as(targets) * batch.weights).sum(1)

    def logits(self, batch: Batch) -> Tensor:
        """[rows, P, vocabulary or classes], in at least float32."""

        def keep_positions(module: Any, args: Any, output: Any) -> None:
            output["last_hidden_state"] = _at(output["last_hidden_state"], batch.positions)

        with ExitStack() as stack:
            stack.enter_context(computing(self.device, self._precision))
            if self.task != "classifier":
                stack.enter_context(self.model.base_model.register_forward_hook(keep_positions))
            logits: Tensor = self.model(**batch.inputs, **self._options).logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits[:, None] if self.task == "classifier" else logits

    def classify(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The classes' logits [rows, classes], and the last layer's input [rows, width]."""
        seen = []

        def label_rows_only(states: Tensor) -> Tensor:
            seen.append(states.float())
            weight = functional.embedding(self.label_rows, self.last.weight).float()
            bias = None if self.last.bias is None else self.last.bias[self.label_rows]
            with computing(self.device, "fp32"):  # bfloat16 would round a logit to about 0.1
                return functional.linear(seen[0], weight, bias)

        with _replaced(self.last, label_rows_only):
            logits = self.logits(batch)[:, 0]
        states = seen[0]
        if states.ndim == 3:
            states = (_at(states, batch.positions) if self.task == "classifier" else states)[:, 0]
        return logits, states

    @torch.no_grad()
    def require_separate_rows(self, examples: Sequence[Example]) -> None:
        """See on public rows that the model runs, and that a row ignores the rest of its batch."""
        short, *_, long = sorted(examples, key=lambda example: len(example.tokens))
        try:
            alone, beside = (self.losses(self.batch(rows))[0] for rows in ([short], [short, long]))
        except Exception as error:
            raise InputError(
                f"model.name: {type(self.model).__name__} cannot be fine-tuned for task "
                f'"{self.task}": its forward pass failed with {error!r}'
            ) from error
        slack = 0.2 if self._precision == "bf16" else 5e-3
        if not torch.allclose(alone, beside, rtol=slack, atol=slack):
            raise InputError(
                f"model.name: in {type(self.model).__name__} a row's loss depends on the other "
                "rows of its batch, or on their padding, which would void the privacy guarantee"
            )


def _at(states: Tensor, positions: Tensor) -> Tensor:
    """[rows, tokens, width] at [rows, P]."""
    return states.gather(1, positions[:, :, None].expand(-1, -1, states.shape[2]))


@contextmanager
def _replaced(module: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
