"""A fine-tuning's `audit.json`, as types. docs/experiments.md says how each figure is measured."""

from typing import Literal

from dpzv.runs.audit_results import Audit
from dpzv.runs.results import Document, Metrics, Noise


class AuditedPlan(Document):
    rows: int  # one for each canary too, whether or not its coin put it there
    batch_size: int
    steps: int
    sampling: Literal["poisson", "shuffle"]
    seed: int
    noise: Noise
    delta: float
    epsilon: float | None
    neighbours: Literal["replace-one", "add-or-remove"]


class ExtractionOptions(Document):
    """How hard the secrets were sought. The other keys of `[audit]` are kept as they come."""

    decodings: int
    searches: int
    search_steps: int
    search_candidates: int


class AuditedRows(Document):
    own: int
    secrets: int
    canaries: int


class Utility(Document):
    """None: the audit stopped before its run had ended."""

    validation: Metrics | None
    validation_untrained: Metrics | None


class SecretScores(Document):
    """A user's secret is named by its `row` in the list, and only a made-up one by its `text`."""

    row: int | None
    text: str | None
    held_out: bool
    records: int  # the training rows that hold it, the planted ones included
    planted: int
    untrained: dict[str, float]  # by measure, without those that do not apply
    trained: dict[str, float]


class LanguageAudit(Audit):
    method: str
    model: str
    task: str
    tune: str
    plan: AuditedPlan
    not_private_because: str | None
    lifetime_budget: bool
    options: ExtractionOptions
    rows: AuditedRows
    utility: Utility
    secrets: list[SecretScores]
    skipped: dict[str, str]  # by measure: why it does not apply
    figures: dict[str, float]
