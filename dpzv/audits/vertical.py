"""The audit of a vertical config, part by part."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.audits.bound import Bound, confidence_each
from dpzv.audits.directory import claim_directory, write_audit
from dpzv.audits.feature_runs import feature_leakage
from dpzv.audits.games import GAMES, fix_stakes, play
from dpzv.audits.label_runs import label_leakage, plan_label_runs
from dpzv.audits.options import FEATURES, LABELS, Options, split_audit
from dpzv.audits.staging import Stage
from dpzv.audits.verdict import common_fields
from dpzv.config import Config, build_config
from dpzv.config.loading import anchored
from dpzv.errors import InputError
from dpzv.report.audit import findings
from dpzv.runs.audit_results import VerticalAudit
from dpzv.runs.progress import Progress, ignore
from dpzv.vertical.deployment import require_clients
from dpzv.vertical.open.spec import ServerSpec

log = logging.getLogger("dpzv.audit")

_MOST_CLIENTS = 4
_UNFINISHED = "the audit stopped before this part was done"


def audit_vertical(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> dict[str, Any]:
    """Write `audit.json` and the report in `out`, and return the former."""
    tree, settings, options = split_audit(config_path, settings, Options)
    config = build_config(anchored(tree, config_path.parent), settings, str(config_path))
    require_clients(config)
    clients = _audited_clients(config, options)
    with claim_directory(out):
        stage = Stage(out, announce, report)
        with stage.open(config, made_up=np.zeros(1)) as run:
            run.enrol()
            setup = run.setup
        # All that can be refused is settled here, before anything is spent or measured.
        parts = [part for part in (*GAMES, LABELS, FEATURES) if options.asks_for(part)]
        skipped = {part: why for part in parts if (why := _obstacle(part, config, setup, options))}
        parts = [part for part in parts if part not in skipped]
        stakes = {part: fix_stakes(part, setup, options) for part in parts if part in GAMES}
        label_runs = plan_label_runs(config, setup, options) if LABELS in parts else []
        each = confidence_each(options.confidence, len(stakes))
        bounds: dict[str, Bound] = {}
        leaks: dict[str, Any] = {}

        def save() -> dict[str, Any]:
            missing = {part: _UNFINISHED for part in parts if part not in bounds | leaks}
            fields = _describe(config_path, config, setup) | {
                LABELS: leaks.get(LABELS),
                FEATURES: leaks.get(FEATURES),
                "skipped": skipped | missing,
                "complete": not missing,
            }
            claim, delta = _claim(config, setup), config.privacy.delta
            bare = common_fields("vertical", claim, delta, options.confidence, bounds)
            lines = findings(VerticalAudit.model_validate(bare | fields))
            common = common_fields("vertical", claim, delta, options.confidence, bounds, lines)
            return write_audit(out, common | fields)

        try:
            with _warnings_once():
                for part, (canaries, guesses) in stakes.items():
                    announce(f"{part}: {canaries:,} canaries and {guesses:,} guesses")
                    bounds[part] = play(part, stage, config, setup, stakes[part], each)
                if LABELS in parts:
                    leaks[LABELS] = label_leakage(stage, label_runs, setup, clients, options)
                if FEATURES in parts:
                    leaks[FEATURES] = feature_leakage(stage, config, setup, clients, options)
        except BaseException:
            if bounds or leaks:  # a refuted claim, or runs that cost budget, must not be lost
                save()
            raise
        return save()


def _claim(config: Config, setup: ServerSpec) -> float | None:
    """The ε that the user asked for, unless a run of this config would disown it."""
    plan = setup.terms.plan
    return None if plan.epsilon is None and plan.epsilon_claimed is None else config.privacy.epsilon


def _obstacle(part: str, config: Config, setup: ServerSpec, options: Options) -> str | None:
    if part in GAMES:
        return GAMES[part].obstacle(setup)
    if not config.has_backbone:
        return None
    if part == FEATURES and any(config.client(n).tune not in (None, "head") for n in setup.offers):
        return "it rebuilds columns, pixels or a frozen backbone's outputs, and this one is tuned"
    if "parts" not in options.model_fields_set:
        return "it trains a large encoder many times over. Name it in audit.parts to run it"
    return None


def _audited_clients(config: Config, options: Options) -> list[str]:
    names = config.client_names
    for name in options.clients or ():
        if name not in names:
            raise InputError(f"audit.clients: {name!r} is none of the clients {', '.join(names)}")
    count = min(len(names), _MOST_CLIENTS)
    return options.clients or [names[(2 * n + 1) * len(names) // (2 * count)] for n in range(count)]


def _describe(path: Path, config: Config, setup: ServerSpec) -> dict[str, Any]:
    terms, plan = setup.terms, setup.terms.plan
    return {
        "config": path.name,
        "method": terms.method,
        "accounting": config.privacy.accounting,
        "epsilon_accounted": plan.epsilon,
        "not_private_because": setup.not_private_because,
        "rows": terms.counts.train,
        "batch_size": plan.schedule.largest_batch,
        "clients": len(plan.clients),
        "events": [event.model_dump() for event in plan.privacy.events()],
        "lifetime_budget": config.privacy.ledger is not None,
    }


@contextmanager
def _warnings_once() -> Iterator[None]:
    """The first run has given every notice about the data. The others would repeat them."""
    logger = logging.getLogger("dpzv")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
