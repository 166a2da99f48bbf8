"""What a learner trains: the model itself, or a small head on its cached states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.examples import Batch, Example
from dpzv.finetuning.layout import FILLER, Layout, in_row_order
from dpzv.finetuning.network import Network
from dpzv.models.prefix import Cut
from dpzv.models.tuning import merge_lora

Parts = Mapping[str, Sequence[Example]]  # "train", "validation", "test" and "probes"
Losses = Callable[[], Tensor]  # of a micro-batch's rows, at the current weights
_Key = tuple[str, int, bool]  # a part, a row of it, and whether its pass is a fixed one


class Subject(Protocol):
    @property
    def module(self) -> nn.Module:
        """Its trainable tensors are what is tuned."""

    def passes(self, part: str, rows: Sequence[int]) -> Iterator[Losses]:
        """Micro-batches without filler, by rising length. Their shapes follow `rows`."""

    def fixed_passes(self, part: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        """Micro-batches for rows that are to be clipped, as in `Layout.batches`.

        Filler has no loss and no gradient.
        """

    def trial_pass(self) -> Losses:
        """The largest of the training rows' fixed passes, on made-up rows."""

    def outputs(self, part: str) -> Tensor:
        """In the rows' order: logits [rows, classes], or next-token losses [rows, 1]."""

    def settle(self) -> None:
        """Leave all that was learnt in the network's model, as a plain Hugging Face model."""


def cache_folder(config: FinetuneConfig) -> Path | None:
    return Path(config.model.cache_dir) if config.model.cache_dir else None


class WholeModel:
    """With "top-k", the frozen blocks run once for a micro-batch, however many passes follow."""

    def __init__(self, network: Network, parts: Parts, config: FinetuneConfig) -> None:
        self.module = network.model
        self._network, self._parts = network, parts
        self._size = config.micro_batch
        self._layout = Layout(network, config, parts["probes"][-1])
        self._by_length = not config.first_order
        top_k = config.chosen_tune == "top-k"
        self._cut = Cut(network.model, config.model.top_k) if top_k else None
        self._states: dict[_Key, Tensor] = {}
        self._room = config.model.cache_megabytes * 10**6

    def passes(self, part: str, rows: Sequence[int]) -> Iterator[Losses]:
        for group in self._network.encoder.groups(
            self._parts[part], rows, self._size, self._by_length
        ):
            yield self._packed(part, group, self._network.losses)

    def fixed_passes(self, part: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        for held, batch in self._layout.batches([self._parts[part][row] for row in rows]):
            keys = [None if at == FILLER else (part, rows[at], True) for at in held]
            yield held, self._bind(keys, batch, self._network.losses)

    def trial_pass(self) -> Losses:
        batch = self._layout.trial(self._parts["train"])
        return self._bind([None] * len(batch.weights), batch, self._network.losses)

    @torch.no_grad()
    def outputs(self, part: str) -> Tensor:
        network, examples = self._network, self._parts[part]

        def output(batch: Batch) -> Tensor:
            if network.task == "next-token":
                return network.losses(batch)[:, None]
            return network.classify(batch)[0]

        groups = list(network.encoder.groups(examples, range(len(examples)), self._size, True))
        values = torch.cat([self._packed(part, group, output)() for group in groups])
        return in_row_order(values, groups)

    def settle(self) -> None:
        merge_lora(self.module.base_model)

    def _packed(self, part: str, rows: list[int], run: Callable[[Batch], Tensor]) -> Losses:
        batch = self._network.batch([self._parts[part][row] for row in rows])
        return self._bind([(part, row, False) for row in rows], batch, run)

    def _bind(
        self, keys: Sequence[_Key | None], batch: Batch, run: Callable[[Batch], Tensor]
    ) -> Losses:
        if self._cut is None:
            return partial(run, batch)
        return partial(self._cut.rest, self._prefix(keys, batch), partial(run, batch))

    def _prefix(self, keys: Sequence[_Key | None], batch: Batch) -> Tensor:
        """[rows, tokens, width], zero at padding. A row's states are kept while there is room.

        One new row has the whole batch run, since a smaller one would round differently.
        """
        assert self._cut is not None
        mask = batch.inputs["attention_mask"]
        kept = {at: self._states[key] for at, key in enumerate(keys) if key and key in self._states}
        if kept and len(kept) == sum(key is not None for key in keys):
            some = next(iter(kept.values()))
            states = some.new_zeros(*mask.shape, some.shape[1])
            for at, own in kept.items():
                states[at, : len(own)] = own
            return states
        states = self._cut.prefix(partial(self._network.logits, batch))
        for key, padded, length in zip(keys, states, mask.sum(1).tolist(), strict=True):
            if key and key not in self._states and padded[:length].nbytes <= self._room:
                self._states[key] = padded[:length].clone()
                self._room -= padded[:length].nbytes
        return states.masked_fill(mask[:, :, None] == 0, 0).contiguous()
