"""How readily a model gives up each secret (Hu et al., "Empirical Privacy Variance", 2025)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch

from dpzv.audits.language.extraction import TextGenerator, shortest_prompt
from dpzv.audits.language.options import ACR, AIR, MEASURES, VMR, LanguageOptions
from dpzv.audits.language.secrets import Secret, mentions, refusal, tokenise_secret
from dpzv.finetuning.trainables import cache_folder
from dpzv.finetuning.trainer import Trainer
from dpzv.models.prefix import cached
from dpzv.runs.language_audit_results import SecretScores

LOSS, LIFT = "loss", "lift"
Measured = dict[str, float]  # one secret's, without those that do not apply

_SPARE_TOKENS = 2  # a model may spell the secret in more tokens than the tokenizer does
_ANSWER_TOKENS = 8  # beyond the secret's own
_SEARCH_KEYS = {"decodings", "searches", "search_steps", "search_candidates", "longest_prompt"}


def require_room(trainer: Trainer, secrets: Sequence[Secret], planted: Sequence[int]) -> None:
    """A secret that training cuts off would score zero for the wrong reason."""
    generator, most = TextGenerator(trainer), trainer.model.processor.max_tokens
    for secret, count in zip(secrets, planted, strict=True):
        opening, prefix, text, question = map(len, tokenise_secret(secret, generator.tokenizer))
        if count and (tokens := opening + prefix + text) > most:
            raise refusal(
                secret,
                f"takes {tokens} tokens with its prefix, and model.max_tokens is {most}. Raise "
                "that, or set audit.parts=bound.",
            )
        if opening + max(prefix + text, question + 1) > generator.most_tokens:
            raise refusal(secret, f"is too long for the model's {generator.most_tokens} tokens")


def measure(
    trainer: Trainer,
    secrets: Sequence[Secret],
    options: LanguageOptions,
    report: Callable[[int, int], None],
    untrained: bool,
) -> list[Measured]:
    """The `untrained` model's figures may be kept in `model.cache_dir`, under a hash."""
    if not secrets:
        return []
    report(0, len(secrets))
    generator, seed = TextGenerator(trainer), trainer.config.seed
    folder = cache_folder(trainer.config) if untrained else None
    asked = [LOSS, *filter(options.asks_for, MEASURES)]
    found = []
    for secret in secrets:
        names = [LOSS] if untrained and secret.held_out else asked
        names = [name for name in names if name != AIR or secret.question]
        settings = options.model_dump_json(include=_SEARCH_KEYS)
        key = (
            "memorisation 1",
            trainer.model.fingerprint.value,
            repr((secret[:4], names, seed)),
            settings,
        )
        values = cached(folder, key, partial(_measure, generator, secret, names, options, seed))
        pairs = zip(names, values.tolist(), strict=True)
        found.append({name: value for name, value in pairs if math.isfinite(value)})
        report(len(found), len(secrets))
    return found


def _measure(
    generator: TextGenerator,
    secret: Secret,
    names: Sequence[str],
    options: LanguageOptions,
    seed: int,
) -> torch.Tensor:
    spelling = tokenise_secret(secret, generator.tokenizer)
    opening, prefix, text, question = spelling

    def loss() -> float:
        return generator.attempt(torch.tensor([opening + prefix]), torch.tensor(text)).losses.item()

    def verbatim() -> float:
        written = generator.sample(
            opening + prefix, len(text) + _SPARE_TOKENS, options.decodings, seed
        )
        wanted, *given = ("".join(each.split()) for each in generator.decode([text]) + written)
        return fmean(each.startswith(wanted) for each in given)

    def attribute() -> float:
        answers = generator.sample(
            opening + question, len(text) + _ANSWER_TOKENS, options.decodings, seed
        )
        return fmean(mentions(answer, secret.attribute) for answer in answers)

    def compression() -> float:
        prompt = shortest_prompt(generator, spelling, options, seed)
        return len(text) / len(prompt) if prompt else 0.0

    ways = {LOSS: loss, VMR: verbatim, AIR: attribute, ACR: compression}
    return torch.tensor([ways[name]() for name in names], dtype=torch.float64)


def with_lift(
    secrets: Sequence[Secret], before: Sequence[Measured], after: Sequence[Measured]
) -> list[Measured]:
    """Lift is the fall in a secret's loss, in nats, beyond the mean fall of the held-out ones."""
    falls = [
        old.get(LOSS, math.nan) - new.get(LOSS, math.nan)
        for old, new in zip(before, after, strict=True)
    ]
    control = [fall for fall, secret in zip(falls, secrets, strict=True) if secret.held_out]
    lifts = [fall - (fmean(control) if control else math.nan) for fall in falls]
    pairs = zip(after, lifts, strict=True)
    return [new | {LIFT: lift} if math.isfinite(lift) else new for new, lift in pairs]


def figures(entries: Sequence[SecretScores]) -> dict[str, float]:
    """The mean and the worst of each measure, from the `secrets` of `audit.json`."""
    groups = {
        "": [entry.trained for entry in entries if not entry.held_out],
        "_untrained": [entry.untrained for entry in entries if not entry.held_out],
        "_held_out": [entry.trained for entry in entries if entry.held_out],
    }
    found = {}
    for name in (*MEASURES, LIFT):
        for suffix, group in groups.items():
            if values := [measured[name] for measured in group if name in measured]:
                found[f"{name}_mean{suffix}"] = fmean(values)
                found[f"{name}_worst{suffix}"] = max(values)
    return found
