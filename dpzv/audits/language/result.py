"""What an audit has found so far, and `audit.json` from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dpzv.audits.language import memorisation
from dpzv.audits.language.dataset import AuditDataset
from dpzv.audits.language.memorisation import Measured
from dpzv.audits.language.options import MODEL, STEPS, LanguageOptions
from dpzv.audits.verdict import common_fields, with_findings
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.plan import SinglePlan
from dpzv.report.language_audit import findings
from dpzv.runs.audit_results import Bound
from dpzv.runs.language_audit_results import (
    AuditedPlan,
    AuditedRows,
    ExtractionOptions,
    LanguageAudit,
    SecretScores,
    Utility,
)
from dpzv.runs.results import FinetuneResult

TITLES = {MODEL: "tuned model", STEPS: "released steps"}


@dataclass
class Measurements:
    """Filled in as the audit goes, so that one which stops keeps what it had finished."""

    bounds: dict[str, Bound] = field(default_factory=dict)  # by game
    result: FinetuneResult | None = None
    secrets: list[SecretScores] | None = None  # set last


def secret_scores(
    dataset: AuditDataset, untrained: Sequence[Measured], tuned: Sequence[Measured]
) -> list[SecretScores]:
    lifted = memorisation.with_lift(dataset.secrets, untrained, tuned)
    columns = dataset.secrets, dataset.found, dataset.planted, untrained, lifted
    return [
        SecretScores(
            row=secret.row,
            text=secret.record if secret.row is None else None,
            held_out=secret.held_out,
            records=found + planted,
            planted=planted,
            untrained=before,
            trained=after,
        )
        for secret, found, planted, before, after in zip(*columns, strict=True)
    ]


def language_audit(
    config: FinetuneConfig,
    options: LanguageOptions,
    dataset: AuditDataset,
    plan: SinglePlan,
    measured: Measurements,
) -> LanguageAudit:
    secrets, result, planted = measured.secrets or [], measured.result, sum(dataset.planted)
    lower = {f"epsilon_lower_bound_{game}": b.epsilon for game, b in measured.bounds.items()}
    largest = {"epsilon_lower_bound": max(lower.values())} if lower else {}
    claim = config.privacy.epsilon if config.noisy else None
    bounds = {TITLES[game]: bound for game, bound in measured.bounds.items()}
    audit = LanguageAudit(
        **common_fields("finetune", claim, plan.delta, options.confidence, bounds),
        complete=measured.secrets is not None,
        method=config.method,
        model=config.model.name,
        task=config.chosen_task,
        tune=config.chosen_tune,
        plan=AuditedPlan(**plan.model_dump(), neighbours=plan.neighbours),
        not_private_because=config.why_not_private,
        lifetime_budget=config.privacy.ledger is not None,
        options=ExtractionOptions(**options.model_dump(exclude={"secrets_file"})),
        rows=AuditedRows(
            own=dataset.certain - planted, secrets=planted, canaries=dataset.slots - dataset.certain
        ),
        utility=Utility(
            validation=result.validation if result else None,
            validation_untrained=result.validation_untrained if result else None,
        ),
        secrets=secrets,
        skipped=dataset.skipped,
        figures=largest | lower | memorisation.figures(secrets),
    )
    return with_findings(audit, findings(audit))
