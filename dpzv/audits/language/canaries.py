"""Canaries: rows of random words, each of which a coin decides, and the attack by their loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dpzv.audits.bound import lower_bound
from dpzv.finetuning.corpus import Corpus, Row
from dpzv.finetuning.plan import SinglePlan
from dpzv.finetuning.tokenisation import tokenise
from dpzv.finetuning.trainer import ABSENT, Trainer
from dpzv.runs.audit_results import Bound

_WORDS = 8
_TOKENS_TRIED = 8000
_FEWEST_WORDS = 16


class Canaries(NamedTuple):
    """Canary j is row `heads[j]` of the training rows or row `tails[j]`, as its coin falls.

    One coin must be worth one step between the neighbours that ε is claimed for. So under
    add-or-remove `tails` is ABSENT, and only under replace-one is it another row.
    """

    heads: NDArray[np.int64]
    tails: NDArray[np.int64]

    def chosen(self, coins: NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.where(coins, self.heads, self.tails)

    def some(self, which: slice | NDArray[np.bool_]) -> "Canaries":
        return Canaries(self.heads[which], self.tails[which])

    def rows(self, trainer: Trainer) -> list[int]:
        """All of both sides, shortest first: a trainable's passes then keep their order."""
        rows = (row for row in (*self.heads.tolist(), *self.tails.tolist()) if row != ABSENT)
        return sorted(rows, key=lambda row: len(trainer.splits["train"][row].tokens))

    def sides(self, rows: Sequence[int], values: Any) -> tuple[Any, Any]:
        """From an array `values` [rows, n], both sides' [canaries, n]. An absent row has zeros."""
        place = {row: index for index, row in enumerate(rows)} | {ABSENT: len(rows)}
        padded = np.concatenate([values, np.zeros_like(values[:1])])
        heads, tails = (padded[[place[row] for row in side.tolist()]] for side in self)
        return heads, tails


class CanaryBudget(NamedTuple):
    """What must be fixed before a game is played."""

    canaries: int
    guesses: int

    def bound(
        self, scores: Any, coins: NDArray[np.bool_], plan: SinglePlan, confidence: float
    ) -> Bound:
        # A sampled canary that was never drawn looks absent, so only its presence can be sure.
        sampled = plan.sampling == "poisson" and plan.sample_rate < 1
        tails = 0 if sampled and 3 * self.guesses <= self.canaries else None
        return lower_bound(scores, coins, self.guesses, confidence, plan.delta, tails)


def canary_rows(count: int, paired: bool, corpus: Corpus, tokenizer: Any, seed: int) -> list[Row]:
    """The heads, and then any tails: the same text with another label, or else another text."""
    random = np.random.default_rng([seed, 1])
    words, classes = _words(tokenizer, random), len(corpus.classes)

    def row() -> Row:
        picks = random.integers(len(words), size=(len(corpus.columns), _WORDS))
        texts = tuple(" ".join(words[pick] for pick in column) for column in picks)
        return Row(texts, int(random.integers(classes)) if classes else None)

    def other(head: Row) -> Row:
        if head.label is None:
            return row()
        return Row(head.texts, (head.label + int(random.integers(1, classes))) % classes)

    heads = [row() for _ in range(count)]
    return heads + [other(head) for head in heads if paired]


def _words(tokenizer: Any, random: np.random.Generator) -> list[str]:
    """Words of one token each where there are enough, so that canaries are short and alike."""
    special = set(tokenizer.all_special_ids)
    tokens = [[t] for t in random.permutation(len(tokenizer))[:_TOKENS_TRIED] if t not in special]
    texts = [text.strip() for text in tokenizer.batch_decode(tokens)]
    spelt = tokenise(tokenizer, [f" {text}" for text in texts], add_special_tokens=False).input_ids
    words = [
        text for text, ids in zip(texts, spelt, strict=True) if len(ids) == 1 and text.isalpha()
    ]
    return words if len(words) >= _FEWEST_WORDS else [text for text in texts if text]


@torch.no_grad()
def loss_gaps(trainer: Trainer, canaries: Canaries) -> NDArray[np.float64]:
    """[canaries]: the loss of tails less that of heads."""
    rows = canaries.rows(trainer)
    losses = torch.cat([losses() for losses in trainer.trainable.passes("train", rows)])
    heads, tails = canaries.sides(rows, losses.double().cpu().numpy())
    return np.asarray(tails - heads)


def calibrated(tuned: NDArray[np.float64], untrained: NDArray[np.float64]) -> NDArray[np.float64]:
    """The tuned model's loss gaps, less what the untrained model's predict of them.

    The slope is near 1 after a short run, and lower once the model has forgotten its start.
    """
    known = np.isfinite(tuned) & np.isfinite(untrained)
    line = np.stack([untrained, np.ones_like(untrained)], axis=1)
    return np.asarray(tuned - line @ np.linalg.lstsq(line[known], tuned[known])[0])
