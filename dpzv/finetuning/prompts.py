"""Prompt templates and label words, as token IDs."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from dpzv.errors import InputError
from dpzv.text import quote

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
