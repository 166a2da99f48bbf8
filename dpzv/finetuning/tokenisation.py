"""Rows as tokens, and micro-batches of them."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Row
from dpzv.finetuning.prompts import PromptTemplate, label_tokens, opening_tokens, tokenise

_CHUNK_ROWS = 1024
_LENGTH_STEP = 8
_USUAL_MOST = 512


class Example(NamedTuple):
    tokens: NDArray[np.int32]
    slot: int  # the place that predicts the label
    label: int | None  # None: every place predicts the next token
    second: int | None = None  # where the second text of a pair begins, if the model marks it
    cut: bool = False


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # the model's arguments, each [rows, tokens]
    positions: Tensor  # [rows, P]: where a loss is taken
    targets: Tensor  # [rows, P]: classes, or next tokens
    weights: Tensor  # [rows, P], each row summing to 1, and filler to 0


class TextProcessor:
    """A row's tokens depend on that row alone, and two records are never packed together."""

    def __init__(self, config: FinetuneConfig, tokenizer: Any, masked: bool, limit: int) -> None:
        self.max_tokens = config.model.max_tokens or min(limit, _USUAL_MOST)
        if not 4 <= self.max_tokens <= limit:
            raise InputError(f"model.max_tokens must be from 4 to {limit} for this model")
        self.label_tokens: list[int] = []
        self.tokenizer, self._task, self._pad = tokenizer, config.chosen_task, config.train.pad
        if self._task == "prompt":
            self._template = PromptTemplate(config.template, tokenizer, masked, self.max_tokens)
            self.label_tokens = label_tokens(tokenizer, config.label_words, self._template.spaced)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        encode = {"prompt": self._prompts, "classifier": self._pairs, "next-token": self._texts}
        chunks = (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
        return [example for chunk in chunks for example in encode[self._task](chunk)]

    def groups(
        self, examples: Sequence[Example], rows: Sequence[int], size: int, by_length: bool
    ) -> Iterator[list[int]]:
        """Micro-batches of at most `size` rows of like lengths. Private rows need `batching`.

        With `by_length`, all rows of one have the same padded length.
        """
        ordered = sorted(rows, key=lambda row: len(examples[row].tokens))
        for _, alike in itertools.groupby(
            ordered, lambda r: by_length and self._padded(examples[r])
        ):
            members = list(alike)
            yield from (members[start : start + size] for start in range(0, len(members), size))

    def collate(
        self, examples: Sequence[Example], device: torch.device, tokens: int | None = None
    ) -> Batch:
        """With `tokens`, no shape follows the rows' lengths."""
        lengths = torch.tensor([len(example.tokens) for example in examples])[:, None]
        places = torch.arange(tokens or max(map(self._padded, examples)))
        ids = torch.full((len(examples), len(places)), self.tokenizer.pad_token_id)
        for row, example in zip(ids, examples, strict=True):
            row[: len(example.tokens)] = torch.from_numpy(example.tokens)
        inputs = {"input_ids": ids, "attention_mask": (places < lengths).long()}
        if examples[0].second is not None:
            seconds = torch.tensor([example.second for example in examples])[:, None]
            inputs["token_type_ids"] = ((places >= seconds) & (places < lengths)).long()
        if examples[0].label is None:
            positions, targets = places[:-1].expand(len(examples), -1), ids[:, 1:]
            if self._pad and not tokens:  # no logits are spent on places that no row has
                positions, targets = (t[:, : int(lengths.max()) - 1] for t in (positions, targets))
            weights = (positions < lengths - 1) / (lengths - 1)
        else:
            positions = torch.tensor([[example.slot] for example in examples])
            targets = torch.tensor([[example.label] for example in examples])
            weights = torch.ones(len(examples), 1)
        on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
        return Batch(on_device, positions.to(device), targets.to(device), weights.to(device))

    def _padded(self, example: Example) -> int:
        length = -(-len(example.tokens) // _LENGTH_STEP) * _LENGTH_STEP
        return self.max_tokens if self._pad else min(length, self.max_tokens)

    def _prompts(self, rows: Sequence[Row]) -> Iterator[Example]:
        filled = self._template.encode([row.texts for row in rows])
        for row, (tokens, slot, cut) in zip(rows, filled, strict=True):
            yield Example(self._array(tokens), slot, row.label, cut=cut)

    def _pairs(self, rows: Sequence[Row]) -> Iterator[Example]:
        columns = zip(*(row.texts for row in rows), strict=True)
        found = tokenise(self.tokenizer, *columns, truncation=True, max_length=self.max_tokens)
        for index, row in enumerate(rows):
            tokens, second = self._array(found["input_ids"][index]), None
            if "token_type_ids" in found and len(row.texts) > 1:
                second = found["token_type_ids"][index].count(0)
            yield Example(
                tokens, len(tokens) - 1, row.label, second, len(tokens) == self.max_tokens
            )

    def _texts(self, rows: Sequence[Row]) -> Iterator[Example]:
        texts = [" ".join(row.texts) for row in rows]
        start, end = opening_tokens(self.tokenizer), self.tokenizer.eos_token_id
        for body in tokenise(self.tokenizer, texts, add_special_tokens=False)["input_ids"]:
            tokens = [*(start + body or [end]), end]
            yield Example(
                self._array(tokens[: self.max_tokens]), 0, None, cut=len(tokens) > self.max_tokens
            )

    def _array(self, tokens: Sequence[int]) -> NDArray[np.int32]:
        return np.array(tokens or [self.tokenizer.pad_token_id], np.int32)


def digest(examples: Sequence[Example], labels: bool = True) -> str:
    """Tells whether rows changed. It stays in the run directory, never with the model."""
    found = hashlib.sha256()
    for example in examples:
        shape = len(example.tokens), example.slot, example.second, labels and example.label
        found.update(repr(shape).encode() + example.tokens.tobytes())
    return found.hexdigest()
