"""The fields that every `audit.json` has: the claim, the bound, and what follows from the two."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from dpzv.runs.audit_results import Audit, Bound

EXCEEDED, NOT_EXCEEDED, NO_CLAIM, NOT_TESTED = "exceeded", "not exceeded", "no claim", "not tested"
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
    details: Sequence[str] = (),
) -> dict[str, Any]:
    """`claimed` is None, or inf, where the config claims no privacy.

    `bounds` are by what they audit, each at `confidence_each(confidence, len(bounds))`. `details`
    are the lines of `summary` that stand between the verdict and the caveat.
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
        "bounds": {name: bound.model_dump() for name, bound in bounds.items()},
        "summary": [*statement, *counts, *details, CAVEAT],
    }


def with_findings(audit: _Audit, lines: Sequence[str]) -> _Audit:
    """In the summary, `lines` stand between the verdict and the caveat."""
    *verdict, caveat = audit.summary
    return audit.model_copy(update={"summary": [*verdict, *lines, caveat]})


def _judge(
    claimed: float | None, lower: float | None, delta: float, confidence: float
) -> tuple[str, list[str]]:
    if lower is None:
        return NOT_TESTED, ["No lower bound on ε was measured, so the claim is not tested."]
    found = f"ε ≥ {lower:.3f} at δ = {delta:g}, with {100 * confidence:.6g}% confidence"
    if claimed is None:
        return NO_CLAIM, [f"This config is NOT private, and claims no ε. The audit shows {found}."]
    if lower <= claimed:
        return NOT_EXCEEDED, [f"The audit does not contradict ε = {claimed:.4g}: it shows {found}."]
    return EXCEEDED, [
        f"THE CLAIM OF ε = {claimed:.4g} IS REFUTED: the audit shows {found}.",
        f"Do not rely on this config. A true claim fails at most {100 * (1 - confidence):.6g}% of "
        "audits by chance, so repeat one that failed narrowly, at a higher confidence.",
    ]
