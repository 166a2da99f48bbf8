"""Rows as tokens: prompt templates, label words, and micro-batches."""

import hashlib
import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Row
from dpzv.text import quote

_CHUNK_ROWS = 1024
_LENGTH_STEP = 8
_USUAL_MOST = 512
MASK = "mask"
_Parts = list[tuple[str, str | None]]  # fixed text, and the column that follows it


def template_columns(template: str) -> list[str]:
    """The columns that a template reads, each once."""
    return list(dict.fromkeys(name for _, name in _parse(template) if name and name != MASK))


class PromptTemplate:
    """Fills a template. A text that is too long loses its end; the rest of the prompt never does.

    A causal model cannot see past the mask, so there the prompt ends before it.
    """

    def __init__(self, template: str, tokenizer: Any, masked: bool, max_tokens: int) -> None:
        parts = _parse(template)
        at = [name for _, name in parts].index(MASK)
        lead = parts[at][0]
        self.spaced = lead != lead.rstrip(" ")  # then the space belongs to the label word
        self._sides: list[_Parts] = [[*parts[:at], (lead.rstrip(" "), None)], parts[at + 1 :]]
        self._columns = template_columns(template)
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        if masked:
            wrapped = tokenizer(tokenizer.mask_token)["input_ids"]
            place = wrapped.index(tokenizer.mask_token_id)
            self._start, self._mask, self._end = (
                wrapped[:place],
                [wrapped[place]],
                wrapped[place + 1 :],
            )
        else:
            if unseen := [name for _, name in self._sides[1] if name]:
                raise InputError(
                    f"prompt.template: a causal model cannot see {{{unseen[0]}}}, which stands "
                    "after {mask}. Move the mask to the end."
                )
            self._sides[1] = []
            self._start, self._mask, self._end = opening_tokens(tokenizer), [], []
        fixed = len(self._fill([[""] * len(self._columns)], None)[0][0])
        if fixed >= max_tokens:
            raise InputError(
                f"prompt.template takes {fixed} tokens, which leaves the text none of "
                f"model.max_tokens = {max_tokens}"
            )

    def encode(self, rows: Sequence[Sequence[str]]) -> list[tuple[list[int], int, bool]]:
        """For each row: its tokens, the place that predicts the label word, and if it was cut."""
        return self._fill(rows, self._max_tokens)

    def _fill(
        self, rows: Sequence[Sequence[str]], most: int | None
    ) -> list[tuple[list[int], int, bool]]:
        values = [dict(zip(self._columns, row, strict=True)) for row in rows]
        left, right = (self._tokenise(side, values) for side in self._sides)
        filled = []
        for before, after in zip(left, right, strict=True):
            tokens = [(token, None) for token in self._start] + before
            tokens += [(token, MASK) for token in self._mask] + after
            tokens += [(token, None) for token in self._end]
            kept = tokens if most is None else _shortened(tokens, most)
            owners = [owner for _, owner in kept]
            slot = owners.index(MASK) if self._mask else max(len(kept) - 1, 0)
            filled.append(([token for token, _ in kept], slot, len(kept) < len(tokens)))
        return filled

    def _tokenise(
        self, parts: _Parts, values: Sequence[Mapping[str, str]]
    ) -> list[list[tuple[Any, Any]]]:
        """Each row's tokens, beside the number of the field that they spell, or None."""
        texts, spans = [], []
        for row in values:
            text, its_spans = "", []
            for fixed, name in parts:
                text += fixed
                if name:
                    its_spans.append(range(len(text), len(text) + len(row[name])))
                    text += row[name]
            texts.append(text)
            spans.append(its_spans)
        # Whole texts, so that the tokens are those that a user of the saved model will get.
        found = tokenise(
            self._tokenizer, texts, add_special_tokens=False, return_offsets_mapping=True
        )
        return [
            [
                (token, next(((id(parts), s.start) for s in own if max(a, b - 1) in s), None))
                for token, (a, b) in zip(tokens, offsets, strict=True)
            ]
            for tokens, offsets, own in zip(
                found["input_ids"], found["offset_mapping"], spans, strict=True
            )
        ]


def tokenise(tokenizer: Any, *texts: Sequence[str], **options: Any) -> Any:
    """A "<mask>" or "</s>" in a user's text stays text."""
    return tokenizer(*map(list, texts), split_special_tokens=True, verbose=False, **options)


def opening_tokens(tokenizer: Any) -> list[int]:
    """What a causal model's tokenizer puts before every text."""
    tokens = tokenizer("a")["input_ids"]
    return list(tokens[:1]) if tokens[0] == tokenizer.bos_token_id else []


def label_tokens(tokenizer: Any, words: Mapping[str, str], spaced: bool) -> list[int]:
    """One token for each class."""
    found: dict[int, str] = {}
    for name, word in words.items():
        key, spelt = f"prompt.label_words.{name}", " " * spaced + word.strip()
        (tokens,) = tokenise(tokenizer, [spelt], add_special_tokens=False)["input_ids"]
        if not tokens or tokenizer.unk_token_id in tokens:
            raise InputError(f"{key}: {quote(word)} is not in the model's vocabulary")
        if len(tokens) > 1:
            pieces = ", ".join(quote(tokenizer.decode([token])) for token in tokens[:8])
            raise InputError(
                f"{key}: {quote(word)} is {len(tokens)} tokens for this model ({pieces}). Choose "
                "a word of one token."
            )
        if tokens[0] in found:
            raise InputError(f"{key}: {quote(word)} is also the word of class {found[tokens[0]]!r}")
        found[tokens[0]] = name
    return list(found)


def _parse(template: str) -> _Parts:
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"prompt.template: {error}. Write a plain brace twice.") from error
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise InputError("prompt.template: a pair of braces must hold a column's name, or mask")
    names = [name for _, name, _, _ in parsed if name]
    if names.count(MASK) != 1 or len(names) < 2:
        raise InputError(
            "prompt.template must hold {mask} once and at least one {column}, as in "
            f'"{{text}} It was {{mask}}." (got {quote(template)})'
        )
    return [(fixed, name) for fixed, name, _, _ in parsed]


def _shortened(tokens: list[tuple[Any, Any]], most: int) -> list[tuple[Any, Any]]:
    """Drop the last tokens of the longest fields."""
    if len(tokens) <= most:
        return tokens
    fields: dict[Any, list[int]] = {}
    for place, (_, owner) in enumerate(tokens):
        if owner not in (None, MASK):
            fields.setdefault(owner, []).append(place)
    dropped = set()
    for _ in range(len(tokens) - most):
        if longest := max(fields.values(), key=len, default=[]):
            dropped.add(longest.pop())
    return [pair for place, pair in enumerate(tokens) if place not in dropped]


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

    def tight_groups(
        self, examples: Sequence[Example], size: int
    ) -> Iterator[tuple[list[int], int]]:
        """All rows in micro-batches of like lengths, each with the length of its longest row."""
        ordered = sorted(range(len(examples)), key=lambda row: len(examples[row].tokens))
        for start in range(0, len(ordered), size):
            group = ordered[start : start + size]
            yield group, len(examples[group[-1]].tokens)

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
