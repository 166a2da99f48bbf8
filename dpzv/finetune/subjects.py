"""What a learner trains: the model itself, or a small head on its cached states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from dpzv.finetune.config import FinetuneConfig
from dpzv.finetune.examples import Batch, Example
from dpzv.finetune.network import Network
from dpzv.models.prefix import Cut
from dpzv.models.tuning import merge_lora

Parts = Mapping[str, Sequence[Example]]  # "train", "validation", "test" and "probes"


class Subject(Protocol):
    @property
    def module(self) -> nn.Module:
        """Its trainable tensors are what is tuned."""

    def passes(self, part: str, rows: Sequence[int]) -> Iterator[Callable[[], Tensor]]:
        """For each micro-batch, a function that gives its rows' losses at the current weights."""

    def outputs(self, part: str) -> Tensor:
        """In the rows' order: logits [rows, classes], or next-token losses [rows, 1]."""

    def settle(self) -> None:
        """Leave all that was learnt in the network's model, as a plain Hugging Face model."""


def micro_batch_size(config: FinetuneConfig) -> int:
    """Logits over a vocabulary at every place take the most memory."""
    return config.train.micro_batch or (8 if config.chosen_task == "next-token" else 32)


def cache_folder(config: FinetuneConfig) -> Path | None:
    return Path(config.model.cache_dir) if config.model.cache_dir else None


class WholeModel:
    """With "top-k", the frozen blocks run once for a micro-batch, however many passes follow."""

    def __init__(self, network: Network, parts: Parts, config: FinetuneConfig) -> None:
        self.module = network.model
        self._network, self._parts = network, parts
        self._size = micro_batch_size(config)
        self._by_length = not config.first_order
        top_k = config.chosen_tune == "top-k"
        self._cut = Cut(network.model, config.model.top_k) if top_k else None
        self._states: dict[tuple[str, int], Tensor] = {}
        self._room = config.model.cache_megabytes * 10**6

    def passes(self, part: str, rows: Sequence[int]) -> Iterator[Callable[[], Tensor]]:
        for group in self._network.encoder.groups(
            self._parts[part], rows, self._size, self._by_length
        ):
            yield self._bind(part, group, self._network.losses)

    @torch.no_grad()
    def outputs(self, part: str) -> Tensor:
        network, examples = self._network, self._parts[part]

        def output(batch: Batch) -> Tensor:
            if network.task == "next-token":
                return network.losses(batch)[:, None]
            return network.classify(batch)[0]

        groups = list(network.encoder.groups(examples, range(len(examples)), self._size, True))
        values = torch.cat([self._bind(part, group, output)() for group in groups])
        return in_row_order(values, groups)

    def settle(self) -> None:
        merge_lora(self.module.base_model)

    def _bind(
        self, part: str, rows: list[int], run: Callable[[Batch], Tensor]
    ) -> Callable[[], Tensor]:
        batch = self._network.batch([self._parts[part][row] for row in rows])
        if self._cut is None:
            return partial(run, batch)
        return partial(self._cut.rest, self._prefix(part, rows, batch), partial(run, batch))

    def _prefix(self, part: str, rows: list[int], batch: Batch) -> Tensor:
        """[rows, tokens, width]. A row's states are kept while there is room."""
        assert self._cut is not None
        examples = self._parts[part]
        found = {row: self._states.get((part, row)) for row in rows}
        if new := [row for row in rows if found[row] is None]:
            fresh = self._network.batch([examples[row] for row in new])
            states = self._cut.prefix(partial(self._network.logits, fresh))
            for row, padded in zip(new, states, strict=True):
                found[row] = own = padded[: len(examples[row].tokens)].clone()
                if own.nbytes <= self._room:
                    self._states[part, row] = own
                    self._room -= own.nbytes
        tokens = batch.inputs["input_ids"].shape[1]
        kept = (own for own in found.values() if own is not None)
        return torch.stack([nn.functional.pad(own, (0, 0, 0, tokens - len(own))) for own in kept])


def in_row_order(values: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    """`values` has the rows of one group after another. The result is on the CPU."""
    return values.cpu()[torch.tensor([row for group in groups for row in group]).argsort()]
