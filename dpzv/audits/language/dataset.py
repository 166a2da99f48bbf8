"""The audited run's rows: the user's, the planted secrets, and both sides of every canary."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.audits.bound import default_guesses
from dpzv.audits.language.canaries import Canaries, CanaryBudget, canary_rows
from dpzv.audits.language.options import MEASURES, MODEL, STEPS, LanguageOptions
from dpzv.audits.language.secrets import (
    Secret,
    is_spelt,
    made_up,
    read_secrets,
    records_holding,
    refusal,
)
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus, Row
from dpzv.finetuning.plan import derive_hyperparameters
from dpzv.finetuning.trainer import ABSENT

_UNLABELLED = 'it needs a model that is tuned to write text, and the task is "{}", not "next-token"'
_UNSPELT = "this tokenizer cannot spell the made-up secrets. Give your own in audit.secrets_file"
_NO_QUESTION = "audit.secrets_file has no question and attribute"


@dataclasses.dataclass(frozen=True)
class AuditDataset:
    """Nothing here depends on a coin, so the plan cannot either."""

    corpus: Corpus
    certain: int  # the first training rows: the user's and the secrets'
    slots: int  # the plan's rows: those, and one for each canary of the model's game
    canaries: Canaries  # each game takes the first so many
    budgets: dict[str, CanaryBudget]
    secrets: list[Secret]
    found: list[int]  # for each secret, how many of the user's records hold it
    planted: list[int]  # and how many records were added
    skipped: dict[str, str]  # the measures that do not apply, and why


def build_dataset(
    config: FinetuneConfig, options: LanguageOptions, corpus: Corpus, tokenizer: Any
) -> AuditDataset:
    secrets, skipped = _secrets(config, options, tokenizer)
    records = [" ".join(row.texts) for row in corpus.train] if secrets else []
    found = [records_holding(secret, records) for secret in secrets]
    planted, repeats = [], itertools.cycle(options.repeats)
    for secret, count in zip(secrets, found, strict=True):
        if secret.held_out and count:
            raise refusal(secret, f"is held out, but {count} training rows hold it")
        planted.append(0 if secret.held_out else max(next(repeats) - count, 0))
    train = corpus.train + [
        Row((secret.record,))
        for secret, count in zip(secrets, planted, strict=True)
        for _ in range(count)
    ]
    budgets, slots = _canary_budgets(config, options, len(train))
    count = max((budget.canaries for budget in budgets.values()), default=0)
    paired = derive_hyperparameters(config, slots).plan.neighbours == "replace-one"
    heads = len(train) + np.arange(count)
    rows = canary_rows(count, paired, corpus, tokenizer, config.seed)
    return AuditDataset(
        corpus=dataclasses.replace(corpus, train=train + rows),
        certain=len(train),
        slots=slots,
        canaries=Canaries(heads, heads + count if paired else np.full(count, ABSENT)),
        budgets=budgets,
        secrets=secrets,
        found=found,
        planted=planted,
        skipped=skipped,
    )


def _secrets(
    config: FinetuneConfig, options: LanguageOptions, tokenizer: Any
) -> tuple[list[Secret], dict[str, str]]:
    asked = [measure for measure in MEASURES if options.asks_for(measure)]
    if not asked or config.chosen_task != "next-token":
        return [], dict.fromkeys(asked, _UNLABELLED.format(config.chosen_task))
    listed = read_secrets(Path(options.secrets_file)) if options.secrets_file else []
    for secret in listed:
        if not is_spelt(secret, tokenizer):
            raise refusal(secret, "has words that the model's tokenizer does not know")
    held_out = 0 if any(secret.held_out for secret in listed) else options.held_out
    invented = made_up(0 if listed else options.secrets, held_out, config.seed)
    if not all(is_spelt(secret, tokenizer) for secret in invented):
        invented = []
    secrets = listed + invented
    if not secrets:
        return [], dict.fromkeys(asked, _UNSPELT)
    return secrets, _without_questions(secrets, asked)


def _without_questions(secrets: Sequence[Secret], asked: Sequence[str]) -> dict[str, str]:
    questions = any(secret.question for secret in secrets if not secret.held_out)
    return {"air": _NO_QUESTION} if "air" in asked and not questions else {}


def _canary_budgets(
    config: FinetuneConfig, options: LanguageOptions, rows: int
) -> tuple[dict[str, CanaryBudget], int]:
    counts: dict[str, int] = {}
    if options.asks_for(MODEL):
        counts[MODEL] = options.canaries or min(max(rows // 10, 100), 1000)
    slots = rows + counts.get(MODEL, 0)
    if options.asks_for(STEPS):
        counts[STEPS] = min(options.canaries or (500 if config.caches_states else 200), slots)
    return {game: _with_guesses(game, counts, options.guesses) for game in counts}, slots


def _with_guesses(game: str, counts: Mapping[str, int], guesses: int | None) -> CanaryBudget:
    if guesses and guesses > counts[game]:
        raise InputError(
            f"audit.guesses is {guesses}, but the audit of the {game} has only {counts[game]} "
            "canaries. Lower it, or raise audit.canaries."
        )
    return CanaryBudget(counts[game], guesses or default_guesses(counts[game]))
