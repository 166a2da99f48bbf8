"""What every audit ends in: the claim, the bound, what follows from the two, and their file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from dpzv import storage
from dpzv.errors import InputError
from dpzv.runs.audit_results import Audit, Bound, PartnerAudit, Verdict
from dpzv.runs.directory import AUDIT_FILE, claim

CAVEAT = (
    "A low bound does not prove privacy. It says only that these tests found no more: a better "
    "test, or a fault that they do not reach, may show more. The guarantee rests on its proof."
)

_Audit = TypeVar("_Audit", bound=Audit)


def common_fields(
    kind: Literal["vertical", "finetune"],
    claimed: float | None,
    delta: float,
    confidence: float,
    bounds: Mapping[str, Bound],
) -> dict[str, Any]:
    """`claimed` is None, or inf, where the config claims no privacy.

    `bounds` are by what they audit, each at `confidence_each(confidence, len(bounds))`.
    """
    if math.fsum(1 - bound.confidence for bound in bounds.values()) > (1 - confidence) + 1e-12:
        raise ValueError(f"the largest of these bounds would not have confidence {confidence}")
    claimed = None if claimed == math.inf else claimed
    lower = max((bound.epsilon for bound in bounds.values()), default=None)
    verdict, statement = _judge(claimed, lower, delta, confidence)
    ceiling = max((bound.ceiling for bound in bounds.values()), default=math.inf)
    if claimed is not None and ceiling <= claimed:
        statement.append(
            f"This audit could not have refuted the claim: with every guess right, it would show "
            f"only ε ≥ {ceiling:.2f}. That takes more canaries and guesses."
        )
    counts = [
        f"{name}: ε ≥ {bound.epsilon:.3f}, from {bound.correct:,} right of {bound.guesses:,} "
        f"guesses at {bound.canaries:,} canaries"
        for name, bound in bounds.items()
    ]
    return {
        "kind": kind,
        "epsilon_claimed": claimed,
        "epsilon_lower_bound": lower,
        "delta": delta,
        "confidence": confidence,
        "verdict": verdict,
        "statement": statement,
        "caveat": CAVEAT,
        "bounds": dict(bounds),
        "summary": [*statement, *counts, CAVEAT],
    }


def with_findings(audit: _Audit, lines: Sequence[str]) -> _Audit:
    """In the summary, `lines` stand between the verdict and the caveat."""
    *verdict, caveat = audit.summary
    return audit.model_copy(update={"summary": [*verdict, *lines, caveat]})


def _judge(
    claimed: float | None, lower: float | None, delta: float, confidence: float
) -> tuple[Verdict, list[str]]:
    if lower is None:
        return "not tested", ["No lower bound on ε was measured, so the claim is not tested."]
    found = f"ε ≥ {lower:.3f} at δ = {delta:g}, with {100 * confidence:.6g}% confidence"
    if claimed is None:
        return "no claim", [
            f"This config is NOT private, and claims no ε. The audit shows {found}."
        ]
    if lower <= claimed:
        return "not exceeded", [
            f"The audit does not contradict ε = {claimed:.4g}: it shows {found}."
        ]
    return "exceeded", [
        f"THE CLAIM OF ε = {claimed:.4g} IS REFUTED: the audit shows {found}.",
        f"Do not rely on this config. A true claim fails at most {100 * (1 - confidence):.6g}% of "
        "audits by chance, so repeat one that failed narrowly, at a higher confidence.",
    ]


@contextmanager
def claim_directory(out: Path) -> Iterator[None]:
    """Create `out` and hold its lock. It must hold no earlier result of any kind."""
    with claim(out, AUDIT_FILE):
        if (out / AUDIT_FILE).exists():
            raise InputError(
                f"{out} already holds an audit, and none is ever overwritten. Choose another --out."
            )
        yield


def write_audit(out: Path, audit: Audit | PartnerAudit) -> None:
    """`audit.json` and its page."""
    from dpzv.report.writing import write_report

    storage.write_json(out / AUDIT_FILE, audit.as_dict())
    write_report(out)
