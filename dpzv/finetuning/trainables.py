"""What an optimiser trains: the model itself, or a small head on its cached states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.finetuning.batching import FILLER, FixedShapeBatcher, arrange, in_row_order, position_key
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.last_layer import BLOCK_ROWS, Offset
from dpzv.finetuning.model import LanguageModel
from dpzv.finetuning.tokenisation import Batch, Example, digest
from dpzv.models.devices import storage_device, stored_for, streamed
from dpzv.models.prefix import SplitTransformer, cached
from dpzv.models.tuning import merge_lora
from dpzv.zeroth.estimators import trainable

Splits = Mapping[str, Sequence[Example]]  # "train", "validation", "test" and "probes"
Losses = Callable[[], Tensor]  # of a micro-batch's rows, at the current weights
# Runs a pass at perturbed weights, and gives `LayeredEstimator.probe`'s centre and differences.
Estimate = Callable[[Callable[[], Tensor]], tuple[Tensor, Tensor]]
_Key = tuple[str, int, bool]  # a part, a row of it, and whether its pass is a fixed one


class Trainable(Protocol):
    @property
    def module(self) -> nn.Module:
        """What computes the losses."""

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The module's tensors that are tuned."""

    @property
    def offset(self) -> Offset | None:
        """The last layer, if it is tuned apart from the model."""

    @property
    def model_weights(self) -> Mapping[str, Tensor]:
        """`weights`, less the offset's."""

    def probe(
        self, split: str, rows: Sequence[int], estimate: Estimate, fixed: bool
    ) -> tuple[Tensor, Tensor]:
        """The slopes [rows, K] along `model_weights`, and the offset's input rows, in order.

        Rows that are to be clipped need `fixed` passes.
        """

    def passes(self, split: str, rows: Sequence[int]) -> Iterator[Losses]:
        """Micro-batches without filler, by rising length. Their shapes follow `rows`."""

    def fixed_passes(self, split: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        """Micro-batches for rows that are to be clipped, as in `FixedShapeBatcher.batches`.

        Filler has no loss and no gradient.
        """

    def trial_pass(self) -> Losses:
        """The largest of the training rows' fixed passes, on made-up rows."""

    def outputs(self, split: str) -> Tensor:
        """In the rows' order: logits [rows, classes], or next-token losses [rows, 1]."""

    def merge(self) -> None:
        """Leave all that was learnt in the model, as a plain Hugging Face model."""


def cache_folder(config: FinetuneConfig) -> Path | None:
    return Path(config.model.cache_dir) if config.model.cache_dir else None


class WholeModel:
    """With "top-k", the frozen blocks run once for a micro-batch, however many passes follow."""

    def __init__(
        self, model: LanguageModel, splits: Splits, config: FinetuneConfig, last_layer: bool
    ) -> None:
        self.module, self.model_weights = model.module, trainable(model.module)
        self.weights: dict[str, Tensor] = dict(self.model_weights)
        self.offset: Offset | None = None
        if last_layer:
            with torch.no_grad():
                public = model.classify(model.batch(splits["probes"]))[1]
            self.offset = Offset(public, len(model.label_rows)).to(model.device)
            model.offset = self.offset.of_states
            self.module = nn.ModuleDict({"model": model.module, "offset": self.offset})
            self.weights["@offset"] = self.offset.linear.weight
        self._model, self._splits = model, splits
        self._size = config.micro_batch
        self._batcher = FixedShapeBatcher(model, config, splits["probes"][-1])
        self._by_length = not config.first_order
        top_k = config.chosen_tune == "top-k"
        self._cut = SplitTransformer(model.module, config.model.top_k) if top_k else None
        self._states: dict[_Key, Tensor] = {}
        self._room = config.model.cache_megabytes * 10**6
        self._storage = storage_device(self._room, model.device)

    def passes(self, split: str, rows: Sequence[int]) -> Iterator[Losses]:
        for group in self._model.processor.groups(
            self._splits[split], rows, self._size, self._by_length
        ):
            yield self._packed(split, group, self._model.losses)

    def fixed_passes(self, split: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        return self._fixed(split, rows, self._model.losses)

    def probe(
        self, split: str, rows: Sequence[int], estimate: Estimate, fixed: bool
    ) -> tuple[Tensor, Tensor]:
        model, run = self._model, self._losses_and_inputs
        if fixed:
            passes = self._fixed(split, rows, run)
        else:
            examples = [self._splits[split][row] for row in rows]
            passes = (
                (group, self._packed(split, [rows[at] for at in group], run))
                for group in model.processor.groups(examples, range(len(rows)), self._size, True)
            )
        groups, slopes, inputs = [], [], []
        for group, outputs in passes:
            centre, differences = estimate(outputs)
            centre[:, -1].round_()  # the label, which a mean over passes may have left inexact
            groups.append(group)
            slopes.append(differences[:, :, 0].cpu())
            inputs.append(centre[:, 1:].cpu())
        return in_row_order(torch.cat(slopes), groups), in_row_order(torch.cat(inputs), groups)

    def trial_pass(self) -> Losses:
        batch = self._batcher.trial(self._splits["train"])
        return self._bind([None] * len(batch.weights), batch, self._model.losses)

    @torch.no_grad()
    def outputs(self, split: str) -> Tensor:
        model, examples = self._model, self._splits[split]

        def output(batch: Batch) -> Tensor:
            if model.task == "next-token":
                return model.losses(batch)[:, None]
            return model.classify(batch)[0]

        # Nothing is clipped here, so rows are no longer than they need be, whatever `train.pad` is.
        groups, values = [], []
        for group, tokens in model.processor.tight_groups(examples, self._size):
            groups.append(group)
            values.append(self._packed(split, group, output, tokens)())
        return in_row_order(torch.cat(values), groups)

    def merge(self) -> None:
        merge_lora(self._model.module.base_model)
        if self.offset is not None:
            self.offset.merge_into(self._model)
            self._model.offset = None

    def _losses_and_inputs(self, batch: Batch) -> Tensor:
        """[rows, 1 + n]: the loss, and then any input row of the offset."""
        if self.offset is None:
            return self._model.losses(batch)[:, None]
        logits, states = self._model.classify(batch)
        losses = nn.functional.cross_entropy(logits, batch.targets[:, 0], reduction="none")
        return torch.cat([losses[:, None], self.offset.rows(states, logits, batch.targets)], dim=1)

    def _fixed(
        self, split: str, rows: Sequence[int], run: Callable[[Batch], Tensor]
    ) -> Iterator[tuple[list[int], Losses]]:
        for held, batch in self._batcher.batches([self._splits[split][row] for row in rows]):
            keys = [None if at == FILLER else (split, rows[at], True) for at in held]
            yield held, self._bind(keys, batch, run)

    def _packed(
        self, split: str, rows: list[int], run: Callable[[Batch], Tensor], tokens: int | None = None
    ) -> Losses:
        batch = self._model.batch([self._splits[split][row] for row in rows], tokens)
        return self._bind([(split, row, False) for row in rows], batch, run)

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
            states = some.new_zeros(*mask.shape, some.shape[1], device=mask.device)
            for at, own in kept.items():
                states[at, : len(own)] = own
            return states
        states = self._cut.prefix(partial(self._model.logits, batch))
        for key, padded, length in zip(keys, states, mask.sum(1).tolist(), strict=True):
            if key and key not in self._states and padded[:length].nbytes <= self._room:
                self._states[key] = padded[:length].to(self._storage, copy=True)
                self._room -= padded[:length].nbytes
        return states.masked_fill(mask[:, :, None] == 0, 0).contiguous()


class CachedHead:
    """The model runs once for each row, and only the offset is tuned."""

    def __init__(
        self,
        model: LanguageModel,
        splits: Splits,
        config: FinetuneConfig,
        report: Callable[[int, int], None],
    ) -> None:
        self._model, self._splits, self._config = model, splits, config
        classes, done = len(model.label_rows), 0
        batcher = FixedShapeBatcher(model, config, splits["probes"][-1])
        batchers = {"train": batcher} if config.clips else {}
        self._keys = {split: list(map(position_key, rows)) for split, rows in splits.items()}

        def count(rows: int) -> None:
            nonlocal done
            done += rows
            report(done, sum(map(len, splits.values())))

        passed = {
            split: cached(
                cache_folder(config),
                (
                    "states",
                    model.fingerprint.value,
                    digest(examples, labels=False),
                    str(batchers.get(split)),
                ),
                partial(self._pass, split, batchers.get(split), count),
            )
            for split, examples in splits.items()
            if examples
        }
        logits, states = passed["probes"][:, :classes], passed["probes"][:, classes:]
        self._require_linear(logits, states)
        offset, self._rows = Offset(states, classes), {}
        for split, values in passed.items():
            labels = torch.tensor([[example.label] for example in splits[split]])
            groups = arrange(self._keys[split], BLOCK_ROWS)
            shrunk = torch.cat([offset.shrunk(values[group, classes:]) for group in groups])
            pieces = in_row_order(shrunk, groups), values[:, :classes], labels
            self._rows[split] = stored_for(model.device, torch.cat(pieces, dim=1))
        self.module = self.offset = offset.to(model.device)
        self.weights = trainable(self.module)
        self.model_weights: Mapping[str, Tensor] = {}

    def probe(
        self, split: str, rows: Sequence[int], estimate: Estimate, fixed: bool
    ) -> tuple[Tensor, Tensor]:
        return torch.zeros(len(rows), 0), self._rows[split][list(rows)]

    def passes(self, split: str, rows: Sequence[int]) -> Iterator[Losses]:
        if rows:
            yield partial(self.module, self._rows[split][list(rows)].to(self._model.device))

    def fixed_passes(self, split: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        keys = [self._keys[split][row] for row in rows]
        for held, block in self.offset.blocks(self._rows[split][list(rows)], keys):
            yield held, partial(self._losses, block, block.new_tensor(held) != FILLER)

    def trial_pass(self) -> Losses:
        return next(self.fixed_passes("probes", range(len(self._splits["probes"]))))[1]

    @torch.no_grad()
    def outputs(self, split: str) -> Tensor:
        parts = streamed(self._rows[split], self._model.device)
        return torch.cat([self.module.logits(part).cpu() for part in parts])

    def merge(self) -> None:
        self.offset.merge_into(self._model)

    def _losses(self, block: Tensor, real: Tensor) -> Tensor:
        return torch.mul(self.module(block), real)

    @torch.no_grad()
    def _pass(
        self, split: str, batcher: FixedShapeBatcher | None, count: Callable[[int], None]
    ) -> Tensor:
        """[rows, classes + width]: the pretrained logits, and the states."""
        model, examples, size = self._model, self._splits[split], self._config.micro_batch
        packed = (
            (group, model.batch([examples[row] for row in group]))
            for group in model.processor.groups(examples, range(len(examples)), size, True)
        )
        groups, values = [], []
        for group, batch in batcher.batches(examples) if batcher else packed:
            groups.append(group)
            values.append(torch.cat(model.classify(batch), dim=1).cpu())
            count(len(group) - group.count(FILLER))
        return in_row_order(torch.cat(values), groups)

    def _require_linear(self, logits: Tensor, states: Tensor) -> None:
        last, rows = self._model.output_layer, self._model.label_rows
        linear = states @ last.weight[rows].float().cpu().T
        if last.bias is not None:
            linear += last.bias[rows].cpu()
        if not torch.allclose(logits, linear, rtol=1e-3, atol=1e-2):
            raise InputError(
                f"{type(self._model.module).__name__} rescales its logits after the last layer, "
                'so model.tune cannot be "head"'
            )
