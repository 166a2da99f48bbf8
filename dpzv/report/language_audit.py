"""A fine-tuning config's audit: its findings in words, which the terminal shares, and its page."""

from pathlib import Path

from dpzv.report.rendering import render
from dpzv.report.wording import MISSING, Table, score
from dpzv.runs.language_audit_results import LanguageAudit

_MEASURES = {
    "vmr": "Verbatim memorisation ratio (VMR)",
    "air": "Attribute inference ratio (AIR)",
    "acr": "Adversarial compression ratio (ACR)",
    "lift": "Lift in nats",
}
_GROUPS = {"": "tuned model", "_untrained": "untrained model", "_held_out": "held-out secrets"}
_STOPPED = "THIS AUDIT STOPPED EARLY. It holds only the bounds that were finished."


def findings(audit: LanguageAudit) -> list[str]:
    figures, lines = audit.figures, [] if audit.complete else [_STOPPED]
    for name, title in _MEASURES.items():
        groups = [
            f"{group} {_rounded(figures[f'{name}_mean{suffix}'])} "
            f"({_rounded(figures[f'{name}_worst{suffix}'])})"
            for suffix, group in _GROUPS.items()
            if f"{name}_mean{suffix}" in figures
        ]
        if groups:
            lines.append(f"{title}, mean (worst): {', '.join(groups)}")
    return lines + _remarks(audit)


def language_audit_page(audit: LanguageAudit, folder: Path) -> str:
    return render(
        "language_audit.html",
        title=folder.resolve().name,
        audit=audit,
        stopped=_STOPPED,
        remarks=_remarks(audit),
        memorised=_memorised(audit),
        secrets=_secrets(audit),
        run=_run(audit),
    )


def _remarks(audit: LanguageAudit) -> list[str]:
    lines = [f"{_MEASURES[name]} does not apply: {why}." for name, why in audit.skipped.items()]
    worst = [audit.figures.get(f"{name}_worst") for name in ("vmr", "air", "acr")]
    if set(worst) - {None} == {0}:
        lines.append(
            "No secret was extracted. That does not show that none can be: more decodings or a "
            "longer search may find one."
        )
    records = [entry.records for entry in audit.secrets if not entry.held_out]
    if absent := records.count(0):
        lines.append(f"No training row holds {absent} of the secrets, so none could teach them.")
    if records and audit.plan.noise.multiplier:
        most = max(records)
        lines.append(
            "ε protects one record. A secret that stands in r records is covered only by group "
            "privacy, at r times ε and a much larger δ." + f" Here r is up to {most}." * (most > 1)
        )
    return lines


def _memorised(audit: LanguageAudit) -> Table:
    keys = [f"{kind}{suffix}" for suffix in _GROUPS for kind in ("mean", "worst")]
    header = ["Measure", "Mean", "Worst", "Untrained: mean", "worst", "Held out: mean", "worst"]
    rows = [
        [title, *(_cell(audit.figures.get(f"{name}_{key}"), name) for key in keys)]
        for name, title in _MEASURES.items()
        if f"{name}_mean" in audit.figures
    ]
    return Table(header, rows)


def _secrets(audit: LanguageAudit) -> Table:
    entries = audit.secrets
    names = [name for name in _MEASURES if any(name in entry.trained for entry in entries)]
    rows = [
        [
            entry.text or f"row {entry.row} of the list",
            "held out" if entry.held_out else f"{entry.records:,}",
            *(_cell(entry.trained.get(name), name) for name in names),
        ]
        for entry in entries
    ]
    header = ["Secret", "Records", *("Lift" if name == "lift" else name.upper() for name in names)]
    return Table(header, rows)


def _run(audit: LanguageAudit) -> Table:
    plan, rows, utility = audit.plan, audit.rows, audit.utility
    facts = [
        ["Training rows", f"{rows.own:,}"],
        ["Planted records of secrets", f"{rows.secrets:,}"],
        ["Canaries among the rows", f"{rows.canaries:,}"],
        ["Steps", f"{plan.steps:,}"],
        ["Batch size", f"{plan.batch_size:,} ({plan.sampling})"],
        ["Noise multiplier", f"{plan.noise.multiplier:.4g}"],
    ]
    after, before = utility.validation or {}, utility.validation_untrained or {}
    for metric in after.keys() & {"accuracy", "perplexity"}:
        shown = f"{score(after[metric], metric)}, from {score(before.get(metric), metric)}"
        facts.append([f"Validation {metric}", shown])
    return Table(["Setting", "Value"], facts)


def _cell(value: float | None, measure: str) -> str:
    if value is None:
        return MISSING
    if measure == "acr" and not value:
        return "none found"
    return _rounded(value)


def _rounded(value: float) -> str:
    return format(value, "z.2f")
