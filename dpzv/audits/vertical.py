"""The audit of a vertical config, part by part."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.audits import open_games, sealed_games
from dpzv.audits.bound import confidence_each
from dpzv.audits.canaries import Game, canary_budget, play
from dpzv.audits.disclosure import column_disclosure
from dpzv.audits.label_inference import label_leakage, plan_label_runs
from dpzv.audits.options import FEATURES, HEAD, LABELS, REPLIES, Options, split_audit
from dpzv.audits.reconstruction import feature_leakage
from dpzv.audits.runner import AuditRunner, require_budget
from dpzv.audits.verdict import claim_directory, common_fields, with_findings, write_audit
from dpzv.config import Config, build_config
from dpzv.config.loading import anchored
from dpzv.errors import InputError
from dpzv.report.audit import findings
from dpzv.runs.audit_results import (
    Bound,
    ColumnDisclosure,
    FeatureLeakage,
    LabelLeakage,
    VerticalAudit,
)
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import Event, Sealed
from dpzv.vertical.deployment import require_clients

log = logging.getLogger("dpzv.audit")

_GAMES: dict[str, dict[str, type[Game]]] = {
    "open": {REPLIES: open_games.ReplyGame, HEAD: open_games.HeadGame},
    "encrypted": {REPLIES: sealed_games.EncryptedSumsGame, HEAD: sealed_games.HeadSumsGame},
    "randomised": {REPLIES: sealed_games.RandomisedLabelGame, HEAD: sealed_games.HeadSumsGame},
}
_MOST_CLIENTS = 4
_UNFINISHED = "the audit stopped before this part was done"


def audit_vertical(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> VerticalAudit:
    """Write `audit.json` and the report in `out`."""
    tree, settings, options = split_audit(config_path, settings, Options)
    config = build_config(anchored(tree, config_path.parent), settings, str(config_path))
    require_clients(config)
    clients = _audited_clients(config, options)
    with claim_directory(out):
        audit = _Audit(AuditRunner(out, announce, report), config, options, clients)
        try:
            with _warnings_once():
                audit.measure()
        except BaseException:
            if audit.has_findings:  # a refuted claim, or runs that cost budget, must not be lost
                audit.write(out, config_path.name)
            raise
        return audit.write(out, config_path.name)


class _Audit:
    def __init__(
        self, runner: AuditRunner, config: Config, options: Options, clients: list[str]
    ) -> None:
        """All that can be refused is settled here, before anything is spent or measured."""
        self._runner, self._config, self._options, self._clients = runner, config, options, clients
        with runner.open(config, made_up=np.zeros(1, bool)) as run:
            run.agree_plan()
        self._sealed = config.protocol == "sealed"
        self._planned, self._games = run, _GAMES[run.spec.terms.labels if self._sealed else "open"]
        asked = [part for part in (*self._games, LABELS, FEATURES) if options.asks_for(part)]
        if self._sealed and "parts" not in options.model_fields_set:
            asked.remove(LABELS)
        self._skipped = {part: why for part in asked if (why := self._obstacle(part))}
        self._pending = [part for part in asked if part not in self._skipped]
        self._budgets = {
            part: canary_budget(game, run, options)
            for part, game in self._games.items()
            if part in self._pending
        }
        self._label_runs = []
        if LABELS in self._pending:
            self._label_runs = plan_label_runs(config, run.spec, options)
        if FEATURES in self._pending and self._sealed:
            remedy = "Leave it out with --set audit.parts=bound."
            require_budget(config, [run.spec.terms.privacy], "rebuilding the columns", remedy)
        self._bounds: dict[str, Bound] = {}
        self._labels: LabelLeakage | None = None
        self._features: FeatureLeakage | None = None
        self._disclosure: ColumnDisclosure | None = None

    @property
    def has_findings(self) -> bool:
        return bool(self._bounds or self._labels or self._features or self._disclosure)

    def measure(self) -> None:
        runner, config, options, spec = (
            self._runner,
            self._config,
            self._options,
            self._planned.spec,
        )
        confidence = confidence_each(options.confidence, len(self._budgets))
        for part in list(self._pending):
            if budget := self._budgets.get(part):
                runner.announce(
                    f"{part}: {budget.canaries:,} canaries and {budget.guesses:,} guesses"
                )
                game = self._games[part]
                self._bounds[part] = play(game, runner, self._planned, budget, confidence)
            elif part == LABELS:
                self._labels = label_leakage(runner, self._label_runs, spec, self._clients, options)
            elif self._sealed:
                self._disclosure = column_disclosure(runner, config, spec, self._clients, options)
            else:
                self._features = feature_leakage(runner, config, spec, self._clients, options)
            self._pending.remove(part)

    def write(self, out: Path, name: str) -> VerticalAudit:
        privacy, spec, confidence = (
            self._config.privacy,
            self._planned.spec,
            self._options.confidence,
        )
        terms, plan = spec.terms, spec.terms.privacy
        # The claim is the ε that the user asked for, unless a run of this config would disown it.
        claim = None if plan.epsilon is None and spec.epsilon_claimed is None else privacy.epsilon
        audit = VerticalAudit(
            **common_fields("vertical", claim, privacy.delta, confidence, self._bounds),
            config=name,
            method=terms.method,
            accounting=privacy.accounting,
            epsilon_accounted=plan.epsilon,
            not_private_because=spec.not_private_because,
            rows=terms.counts.train,
            batch_size=terms.counts.train if self._sealed else terms.plan.schedule.largest_batch,
            clients=len(spec.offers),
            events=list(map(Event.of, plan.events())),
            lifetime_budget=privacy.ledger is not None,
            labels=self._labels,
            features=self._features,
            skipped=self._skipped | dict.fromkeys(self._pending, _UNFINISHED),
            complete=not self._pending,
            **(self._sealed_fields() if self._sealed else {}),
        )
        audit = with_findings(audit, findings(audit))
        write_audit(out, audit)
        return audit

    def _sealed_fields(self) -> dict[str, Any]:
        terms, found = self._planned.spec.terms, self._disclosure
        gains = [attack.sealed for attack in found.attacks if attack.sealed] if found else []
        return {
            "sealed": Sealed(
                labels=terms.labels, rounds=terms.rounds, scores=terms.scores, bits=terms.bits
            ),
            "holds_against": terms.holds_against,
            "disclosure": found,
            "figures": {
                "r2_gain_mean": max((gain.mean for gain in gains), default=None),
                "r2_gain_worst": max((gain.worst for gain in gains), default=None),
            },
        }

    def _obstacle(self, part: str) -> str | None:
        config = self._config
        if part in self._games:
            return self._games[part].obstacle(self._planned)
        if part == LABELS and self._sealed:
            return "it attacks replies to an encoder's steps, which sealed training does not send"
        if not config.has_backbone:
            return None
        tunings = {config.client(name).tune for name in config.client_names}
        if part == FEATURES and tunings - {None, "head"}:
            return (
                "it rebuilds columns, pixels or a frozen backbone's outputs, and this one is tuned"
            )
        if "parts" not in self._options.model_fields_set:
            return "it trains a large encoder many times over. Name it in audit.parts to run it"
        return None


def _audited_clients(config: Config, options: Options) -> list[str]:
    names = config.client_names
    for name in options.clients or ():
        if name not in names:
            raise InputError(f"audit.clients: {name!r} is none of the clients {', '.join(names)}")
    count = min(len(names), _MOST_CLIENTS)
    return options.clients or [names[(2 * n + 1) * len(names) // (2 * count)] for n in range(count)]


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
