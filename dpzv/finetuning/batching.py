"""Micro-batches in which a row's arithmetic depends on that row alone.

A kernel's rounding follows the shapes of its tensors, and a row's position in them. If other rows
decided either, one record would move the others' contributions too, and the sum by more than the
clip norm. So a row's own tokens give it a shape and a position, and filler takes the free ones.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.model import LanguageModel
from dpzv.finetuning.tokenisation import Batch, Example

FILLER = -1
# The rows × tokens × width of a pass. A larger one holds more filler, and smaller ones repeat
# what every pass costs: reading, perturbing or summing the weights.
_CPU_ENTRIES, _GPU_ENTRIES = 2**16, 2**21


class Shape(NamedTuple):
    rows: int
    tokens: int
    # Given a mask without padding, a model picks another attention kernel.
    padded: bool


class FixedShapeBatcher:
    """`template` is a made-up row, from which filler is cut."""

    def __init__(self, model: LanguageModel, config: FinetuneConfig, template: Example) -> None:
        self._model, self._template, self._pad = model, template, config.train.pad
        described = model.module.config.to_dict()
        entries = _CPU_ENTRIES if model.device.type == "cpu" else _GPU_ENTRIES
        self._tokens = entries // model.output_layer.in_features
        self._most = min(config.micro_batch, config.train.batch_size or config.micro_batch)
        # An expert's input is as long as the tokens that all rows of the pass send to it.
        if any("experts" in key and value for key, value in described.items()):
            self._most = 1

    def __str__(self) -> str:
        return f"{self._tokens} tokens, {self._most} rows, pad {self._pad}"

    def shape(self, example: Example) -> Shape:
        length, limit = len(example.tokens), self._model.processor.max_tokens
        step = max(8, 2 ** length.bit_length() // 8)  # long rows differ more in length
        tokens = limit if self._pad else min((length // step + 1) * step, limit)
        return Shape(max(min(self._tokens // tokens, self._most), 1), tokens, length < tokens)

    def batches(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Batch]]:
        """Each micro-batch, beside what it holds at each position: an index, or FILLER."""
        alike: dict[Shape, list[int]] = defaultdict(list)
        for index, example in enumerate(examples):
            alike[self.shape(example)].append(index)
        for shape, members in sorted(alike.items()):
            keys = [position_key(examples[index]) for index in members]
            for group in arrange(keys, shape.rows):
                held = [FILLER if at == FILLER else members[at] for at in group]
                yield held, self._batch([None if i == FILLER else examples[i] for i in held], shape)

    def trial(self, examples: Sequence[Example]) -> Batch:
        """Made-up rows, in the largest shape that any of `examples` has."""
        shape = max(map(self.shape, examples), key=lambda s: (s.rows * s.tokens, s.tokens))
        return self._batch([self._filler(shape)] * shape.rows, shape)

    def _batch(self, rows: Sequence[Example | None], shape: Shape) -> Batch:
        filler = self._filler(shape)
        batch = self._model.batch([row or filler for row in rows], shape.tokens)
        batch.weights[[at for at, row in enumerate(rows) if row is None]] = 0
        return batch

    def _filler(self, shape: Shape) -> Example:
        tokens = np.resize(self._template.tokens, shape.tokens - shape.padded)
        return self._template._replace(tokens=tokens, slot=0)


def position_key(example: Example) -> int:
    """Not the row's number, which a record above it in the file would change."""
    return int.from_bytes(hashlib.blake2b(example.tokens.tobytes(), digest_size=4).digest())


def arrange(keys: Sequence[int], size: int) -> list[list[int]]:
    """Groups of `size` indices into `keys`, in which index i stands at keys[i] % size."""
    queues: list[list[int]] = [[] for _ in range(size)]
    for index, key in enumerate(keys):
        queues[key % size].append(index)
    return [list(group) for group in itertools.zip_longest(*queues, fillvalue=FILLER)]


def in_row_order(values: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    """`values` has the rows of one group after another. The result is on the CPU, less filler."""
    held, order = torch.tensor([row for group in groups for row in group]).sort()
    return values.cpu()[order[held != FILLER]]
