"""The audit of a fine-tuning config, from the config to `audit.json`."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.audits.bound import confidence_each, flip_coins
from dpzv.audits.language import memorisation
from dpzv.audits.language.canaries import calibrated, loss_gaps
from dpzv.audits.language.dataset import AuditDataset, build_dataset
from dpzv.audits.language.options import MODEL, STEPS, LanguageOptions
from dpzv.audits.language.result import TITLES, Measurements, language_audit, secret_scores
from dpzv.audits.language.step_attack import step_scores
from dpzv.audits.options import split_audit
from dpzv.audits.verdict import claim_directory, write_audit
from dpzv.config.loading import anchored, flatten
from dpzv.errors import InputError, RunError
from dpzv.finetuning.config import FinetuneConfig, build_finetune
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import Finetuning
from dpzv.models.pretrained import load_tokenizer
from dpzv.runs.audit_results import Bound
from dpzv.runs.directory import AUDIT_FILE, REPORT_FILE
from dpzv.runs.language_audit_results import LanguageAudit
from dpzv.runs.lifecycle import Run
from dpzv.runs.progress import Progress, ignore

log = logging.getLogger("dpzv.audit")


def audit_language(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> LanguageAudit:
    """`audit_finetune`, for a config file and its `--set` values."""
    tree, rest, options = split_audit(config_path, settings, LanguageOptions)
    config = build_finetune(anchored(tree, config_path.parent), rest, str(config_path))
    if options.secrets_file:
        start = Path() if "audit.secrets_file" in flatten(settings) else config_path.parent
        path = start / Path(options.secrets_file).expanduser()
        options = options.model_copy(update={"secrets_file": str(path)})
    return audit_finetune(config, options, out, announce, report)


def audit_finetune(
    config: FinetuneConfig,
    options: LanguageOptions,
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> LanguageAudit:
    """Train once, write `audit.json`, `result.json` and the report, and return the first.

    The coins are never stored, so an audit that stopped cannot go on.
    """
    if "save" not in config.model.model_fields_set:  # this model has learnt canaries and secrets
        model = config.model.model_copy(update={"save": False})
        config = config.model_copy(update={"model": model})
    _require_ledger_apart(config, out)
    with claim_directory(out):
        corpus, tokenizer = read_corpus(config), load_tokenizer(config.model.name, "model.name")
        dataset = build_dataset(config, options, corpus, tokenizer)
        with Run(config, config.lasting_settings(), out, resume=False) as run:
            tuning = Finetuning(run, config, dataset.corpus, report, dataset.slots)
            for game, (canaries, guesses) in dataset.budgets.items():
                announce(f"{TITLES[game]}: {canaries:,} canaries and {guesses:,} guesses")
            measured = Measurements()
            try:
                _attack(tuning, options, dataset, measured, report)
            finally:
                audit = language_audit(config, options, dataset, tuning.plan, measured)
                if audit.complete or audit.bounds:  # a refuted claim must not be lost
                    _write(out, audit, announce)
    return LanguageAudit.read(out / AUDIT_FILE)


def _attack(
    tuning: Finetuning,
    options: LanguageOptions,
    dataset: AuditDataset,
    measured: Measurements,
    report: Callable[[Progress], None],
) -> None:
    """Measure the untrained model, train it, and measure it again."""
    trainer, plan, budgets = tuning.trainer, tuning.plan, dataset.budgets
    counts = {game: budget.canaries for game, budget in budgets.items()}
    canaries = {game: dataset.canaries.some(slice(count)) for game, count in counts.items()}
    flips = flip_coins(sum(counts.values()), trainer.config.privacy.insecure_noise_seed)
    coins = dict(zip((MODEL, STEPS), np.split(flips, [counts.get(MODEL, 0)]), strict=True))
    confidence = confidence_each(options.confidence, len(budgets))

    def bound(game: str, scores: Any) -> Bound:
        return budgets[game].bound(scores, coins[game], plan, confidence)

    def counter(phase: str, epsilon: float | None, unit: str) -> Callable[[int, int], None]:
        return lambda done, total: report(Progress(phase, done, total, epsilon, unit))

    # Nothing is charged until `train`, so all that can be refused comes before it.
    memorisation.require_room(trainer, dataset.secrets, dataset.planted)
    asking = counter("asking the untrained model", tuning.unspent, "secrets")
    before = memorisation.measure(trainer, dataset.secrets, options, asking, untrained=True)
    if STEPS in budgets:
        stepping = counter("auditing the steps", tuning.unspent, "steps")
        game = canaries[STEPS], coins[STEPS], stepping
        scores = step_scores(trainer, tuning.hyperparameters, tuning.optimiser, *game)
        measured.bounds[STEPS] = bound(STEPS, scores)
    if MODEL in budgets:
        untrained = loss_gaps(trainer, canaries[MODEL])
        chosen = canaries[MODEL].chosen(coins[MODEL])
        measured.result = tuning.train(np.concatenate([np.arange(dataset.certain), chosen]))
        tuned = loss_gaps(trainer, canaries[MODEL])
        measured.bounds[MODEL] = bound(MODEL, calibrated(tuned, untrained))
    else:
        measured.result = tuning.train()
    asking = counter("asking the tuned model", plan.epsilon, "secrets")
    after = memorisation.measure(trainer, dataset.secrets, options, asking, untrained=False)
    measured.secrets = secret_scores(dataset, before, after)


def _require_ledger_apart(config: FinetuneConfig, out: Path) -> None:
    own = [os.path.realpath(out / name) for name in (AUDIT_FILE, REPORT_FILE)]
    if (ledger := config.privacy.ledger) and os.path.realpath(ledger) in own:
        raise InputError(
            f"privacy.ledger: the audit writes a file of its own at {ledger}. Keep the lifetime "
            "ledger outside the audit's directory."
        )


def _write(out: Path, audit: LanguageAudit, announce: Callable[[str], None]) -> None:
    try:
        write_audit(out, audit)
    except RunError:  # the disk is full, and the audit cannot be repeated for free
        for line in audit.summary:
            announce(line)
        raise
