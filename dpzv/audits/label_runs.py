"""The runs in which label leakage is measured. They use the real labels, so they cost budget."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dpzv.audits.labels import known_count, measure_labels, metric_of
from dpzv.audits.options import Options
from dpzv.audits.staging import Stage, sample_of, varied
from dpzv.config import Config
from dpzv.errors import InputError
from dpzv.report.wording import counted
from dpzv.runs.budget import lifetime_budget
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.plan import derive_plan
from dpzv.vertical.open.spec import OpenPlan, ServerSpec

_METHODS = ("split", "vafl", "dpzv")
_LOOSER = (8.0, math.inf)
# What suits the config's own method would only handicap another.
_TUNED = ("privacy.clip", "privacy.head_share", "train.rate", "train.directions")


class LabelRun(NamedTuple):
    method: str
    epsilon: float
    config: Config | None = None
    plan: OpenPlan | None = None
    shortened: bool = False
    skipped: str | None = None


def plan_label_runs(config: Config, setup: ServerSpec, options: Options) -> list[LabelRun]:
    """Under a lifetime budget, only the config's own method and ε are run unless more are named."""
    rivals, looser = ((), ()) if config.privacy.ledger else (_METHODS, _LOOSER)
    epsilons = sorted(options.epsilons or {config.privacy.epsilon, *looser})
    methods = options.methods or dict.fromkeys((*rivals, setup.terms.method))
    runs = [
        _label_run(config, setup, method, epsilon, options)
        for method in methods
        # Clients that never train are the same at every ε.
        for epsilon in (epsilons if method_class(method).tuning.weak.epochs else epsilons[:1])
    ]
    _require_room(config, [run.plan for run in runs if run.plan])
    return runs


def label_leakage(
    stage: Stage,
    runs: Sequence[LabelRun],
    setup: ServerSpec,
    clients: Sequence[str],
    options: Options,
) -> dict[str, Any]:
    known, rows = known_count(options.known_labels, _rows(setup, options)), []
    for number, run in enumerate(runs, 1):
        row: dict[str, Any] = {
            "method": run.method,
            "epsilon": run.epsilon if math.isfinite(run.epsilon) else None,
            "skipped": run.skipped,
        }
        if run.config is not None and run.plan is not None:
            stage.announce(
                f"labels, run {number} of {len(runs)}: {run.method}, ε = {run.epsilon:g}"
            )
            row |= {
                "epsilon_accounted": run.plan.epsilon,
                "epochs": run.plan.schedule.steps / run.plan.schedule.batches,
                "shortened": run.shortened,
                "clients": measure_labels(stage, run.config, clients, known),
            }
        rows.append(row)
    return {
        "metric": metric_of(setup.task),
        "rows": _rows(setup, options),
        "known": known,
        "runs": rows,
    }


def _rows(setup: ServerSpec, options: Options) -> int:
    return min(options.label_rows, setup.terms.counts.train)


def _label_run(
    config: Config, setup: ServerSpec, method: str, epsilon: float, options: Options
) -> LabelRun:
    changes: dict[str, Any] = {"method": method, "privacy.epsilon": epsilon, "train.evaluations": 0}
    changes |= sample_of(setup.terms.counts, options.label_rows)
    counts = setup.terms.counts.model_copy(update={"train": _rows(setup, options)})
    if method != setup.terms.method:
        changes |= dict.fromkeys(_TUNED) | {"privacy.accounting": "strict"}
        changes["upload.epsilon"] = math.inf  # which first-order methods refuse

    def planned() -> tuple[Config, OpenPlan]:
        changed = varied(config, changes)
        return changed, derive_plan(changed, counts, setup.task, setup.offers).terms.plan

    try:
        changed, plan = planned()
        schedule = plan.schedule
        steps = (
            max(options.most_replies // len(plan.clients) // schedule.batches, 1) * schedule.batches
        )
        if steps >= schedule.steps:
            return LabelRun(method, epsilon, changed, plan)
        changes["train.steps"] = steps
        return LabelRun(method, epsilon, *planned(), shortened=True)
    except InputError as error:
        return LabelRun(method, epsilon, skipped=str(error))


def _require_room(config: Config, plans: Sequence[OpenPlan]) -> None:
    """All or nothing: half an audit would spend budget and answer little."""
    if (budget := lifetime_budget(config)) is None or not plans:
        return
    costs = [plan.epsilon for plan in plans if plan.epsilon is not None]
    try:
        total = math.fsum(costs) if len(costs) == len(plans) else None
        budget.check(total, math.fsum(plan.delta for plan in plans))
    except InputError as error:
        raise InputError(
            f"label leakage takes {counted(len(plans), 'run')} on the real labels. Taken together, "
            f"{error}. Nothing was spent. Ask for fewer with audit.methods and "
            "audit.epsilons, or for none with --set audit.parts=bound,features."
        ) from error
