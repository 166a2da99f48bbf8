"""The audit of a fine-tuning config, from the config to `audit.json`."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.audits.bound import Bound, confidence_each, flip_coins
from dpzv.audits.directory import claim_directory, write_audit
from dpzv.audits.language import memorisation
from dpzv.audits.language.canaries import Dealer, calibrated, loss_gaps
from dpzv.audits.language.dataset import AuditDataset, build_dataset
from dpzv.audits.language.memorisation import Measured
from dpzv.audits.language.options import MODEL, STEPS, LanguageOptions
from dpzv.audits.language.step_attack import step_scores
from dpzv.audits.options import split_audit
from dpzv.audits.verdict import common_fields
from dpzv.config.loading import anchored, flatten
from dpzv.finetuning.config import FinetuneConfig, build_finetune
from dpzv.finetuning.hyperparameters import Hyperparameters
from dpzv.finetuning.optimisers import Optimiser
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import Trainer
from dpzv.models.pretrained import load_tokenizer
from dpzv.report.language_audit import findings
from dpzv.runs.language_audit_results import LanguageAudit
from dpzv.runs.progress import Progress, ignore

log = logging.getLogger("dpzv.audit")

_TITLES = {MODEL: "tuned model", STEPS: "released steps"}


def audit_language(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> dict[str, Any]:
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
) -> dict[str, Any]:
    """Train once, write `audit.json`, `result.json` and the report, and return the first.

    The coins are never stored, so an audit that stopped cannot go on.
    """
    if "save" not in config.model.model_fields_set:  # this model has learnt canaries and secrets
        config = config.model_copy(
            update={"model": config.model.model_copy(update={"save": False})}
        )
    with claim_directory(out):
        corpus, tokenizer = read_corpus(config), load_tokenizer(config.model.name, "model.name")
        dataset = build_dataset(config, options, corpus, tokenizer)
        audit = _Audit(config, options, dataset, announce, report)
        try:
            audit.conclude(
                finetune(config, out, False, report, dataset.corpus, dataset.slots, audit.begin)
            )
        except BaseException:
            if audit.bounds:  # a refuted claim must not be lost
                write_audit(out, audit.document())
            raise
        return write_audit(out, audit.document())


class _Audit:
    """What happens on either side of the training."""

    def __init__(
        self,
        config: FinetuneConfig,
        options: LanguageOptions,
        dataset: AuditDataset,
        announce: Callable[[str], None],
        report: Callable[[Progress], None],
    ) -> None:
        self._config, self._options, self._dataset = config, options, dataset
        self._announce, self._report = announce, report
        counts = {game: budgets.canaries for game, budgets in dataset.budgets.items()}
        coins = flip_coins(sum(counts.values()), config.privacy.insecure_noise_seed)
        among = counts.get(MODEL, 0)
        self._coins = {MODEL: coins[:among], STEPS: coins[among:]}
        self._canaries = {game: dataset.canaries.some(slice(n)) for game, n in counts.items()}
        self.bounds: dict[str, Bound] = {}
        self._result: dict[str, Any] = {}
        self._after: list[Measured] | None = None

    def begin(
        self, trainer: Trainer, hyperparameters: Hyperparameters, optimiser: Optimiser
    ) -> Optimiser:
        """Nothing is charged yet, so all that can be refused is refused here."""
        self._trainer, self._plan, dataset = trainer, hyperparameters.plan, self._dataset
        unspent = None if hyperparameters.plan.epsilon is None else 0.0
        self._before: list[Measured] = []
        if dataset.secrets:
            memorisation.require_room(trainer, dataset.secrets, dataset.planted)
            self._before = self._measure("asking the untrained model", unspent, untrained=True)
        for game, (canaries, guesses) in dataset.budgets.items():
            self._announce(f"{_TITLES[game]}: {canaries:,} canaries and {guesses:,} guesses")
        if STEPS in dataset.budgets:
            stepped = self._counter("auditing the steps", unspent)
            canaries_alone = self._canaries[STEPS], self._coins[STEPS]
            self._settle(
                STEPS, step_scores(trainer, hyperparameters, optimiser, *canaries_alone, stepped)
            )
        if MODEL not in dataset.budgets:
            return optimiser
        self._loss_gaps = loss_gaps(trainer, self._canaries[MODEL])
        chosen = self._canaries[MODEL].chosen(self._coins[MODEL])
        return Dealer(optimiser, np.concatenate([np.arange(dataset.certain), chosen]))

    def conclude(self, result: dict[str, Any]) -> None:
        self._result, secrets = result, self._dataset.secrets
        if MODEL in self._dataset.budgets:
            tuned = loss_gaps(self._trainer, self._canaries[MODEL])
            self._settle(MODEL, calibrated(tuned, self._loss_gaps))
        epsilon = self._plan.epsilon
        after = self._measure("asking the tuned model", epsilon, untrained=False) if secrets else []
        self._after = memorisation.with_lift(secrets, self._before, after)

    def document(self) -> dict[str, Any]:
        config, plan, dataset, entries = self._config, self._plan, self._dataset, self._entries()
        lower = {f"epsilon_lower_bound_{game}": b.epsilon for game, b in self.bounds.items()}
        figures = {"epsilon_lower_bound": max(lower.values())} if lower else {}
        fields = {
            "complete": self._after is not None,
            "method": config.method,
            "model": config.model.name,
            "task": config.chosen_task,
            "tune": config.chosen_tune,
            "plan": plan.model_dump() | {"neighbours": plan.neighbours},
            "not_private_because": config.why_not_private,
            "lifetime_budget": config.privacy.ledger is not None,
            "options": self._options.model_dump(exclude={"secrets_file"}),
            "rows": {
                "own": dataset.certain - sum(dataset.planted),
                "secrets": sum(dataset.planted),
                "canaries": dataset.slots - dataset.certain,
            },
            "utility": {
                key: self._result.get(key) for key in ("validation", "validation_untrained")
            },
            "secrets": entries,
            "skipped": dataset.skipped,
            "figures": figures | lower | memorisation.figures(entries),
        }
        claim = config.privacy.epsilon if config.noisy else None
        bounds = {_TITLES[game]: bound for game, bound in self.bounds.items()}
        confidence = self._options.confidence
        bare = common_fields("finetune", claim, plan.delta, confidence, bounds)
        lines = findings(LanguageAudit.model_validate(bare | fields))
        common = common_fields("finetune", claim, plan.delta, confidence, bounds, lines)
        return common | fields

    def _entries(self) -> list[dict[str, Any]]:
        """A user's secret is named by its row in the list, and none of its text is kept."""
        if self._after is None:
            return []
        dataset = self._dataset
        columns = dataset.secrets, dataset.found, dataset.planted, self._before, self._after
        return [
            {
                "row": secret.row,
                "text": secret.record if secret.row is None else None,
                "held_out": secret.held_out,
                "records": found + planted,
                "planted": planted,
                "untrained": before,
                "trained": after,
            }
            for secret, found, planted, before, after in zip(*columns, strict=True)
        ]

    def _settle(self, game: str, scores: Any) -> None:
        budgets = self._dataset.budgets
        each = confidence_each(self._options.confidence, len(budgets))
        self.bounds[game] = budgets[game].bound(scores, self._coins[game], self._plan, each)

    def _measure(self, phase: str, epsilon: float | None, untrained: bool) -> list[Measured]:
        secrets, counter = self._dataset.secrets, self._counter(phase, epsilon, "secrets")
        counter(0, len(secrets))
        return memorisation.measure(self._trainer, secrets, self._options, untrained, counter)

    def _counter(
        self, phase: str, epsilon: float | None, unit: str = "steps"
    ) -> Callable[[int, int], None]:
        return lambda done, total: self._report(Progress(phase, done, total, epsilon, unit))
