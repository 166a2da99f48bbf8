"""The audit of a vertical config, part by part."""

import logging
from abc import ABC, abstractmethod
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
from dpzv.audits.pool import AttackPool, default_jobs
from dpzv.audits.reconstruction import feature_leakage
from dpzv.audits.runner import AuditRunner, require_budget
from dpzv.audits.verdict import claim_directory, common_fields, with_findings, write_audit
from dpzv.config import Config, build_config
from dpzv.config.loading import anchored
from dpzv.errors import InputError
from dpzv.report.audit import findings
from dpzv.runs.audit_results import (
    Bound,
    VerticalAudit,
)
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import Event
from dpzv.vertical.deployment import require_clients

log = logging.getLogger("dpzv.audit")

Fields = dict[str, Any]  # of a `VerticalAudit`

_MOST_CLIENTS = 4
_UNFINISHED = "the audit stopped before this part was done"


def audit_vertical(
    config_path: Path,
    settings: Mapping[str, Any],
    out: Path,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
    jobs: int | None = 1,
) -> VerticalAudit:
    """Write `audit.json` and the report in `out`. `jobs` None means as many as suit the machine."""
    tree, settings, options = split_audit(config_path, settings, Options)
    config = build_config(anchored(tree, config_path.parent), settings, str(config_path))
    require_clients(config)
    clients = _audited_clients(config, options)
    with claim_directory(out):
        kind = _SealedAudit if config.protocol == "sealed" else _OpenAudit
        audit = kind(AuditRunner(out, announce, report), config, options, clients)
        try:
            with _warnings_once():
                audit.measure(jobs or default_jobs(config))
        except BaseException:
            if audit.has_findings:  # a refuted claim, or runs that cost budget, must not be lost
                audit.write(out, config_path.name)
            raise
        return audit.write(out, config_path.name)


class _Audit(ABC):
    """The canary games, which bound ε, and then the attacks, which measure what leaks."""

    _usual_attacks: tuple[str, ...]  # those that run unless `audit.parts` says otherwise

    def __init__(
        self, runner: AuditRunner, config: Config, options: Options, clients: list[str]
    ) -> None:
        """All that can be refused is settled here, before anything is spent or measured."""
        self._runner, self._config, self._options, self._clients = runner, config, options, clients
        self._pool = AttackPool(runner)
        with runner.open(config, made_up=np.zeros(1, bool)) as run:
            run.agree_plan()
        self._planned, self._spec = run, run.spec
        attacks = (LABELS, FEATURES) if "parts" in options.model_fields_set else self._usual_attacks
        asked = [part for part in (*self._games, *attacks) if options.asks_for(part)]
        self._skipped = {part: why for part in asked if (why := self._obstacle(part))}
        self._pending = [part for part in asked if part not in self._skipped]
        games = [part for part in self._pending if part in self._games]
        self._budgets = {part: canary_budget(self._games[part], run, options) for part in games}
        self._attacks = {part: self._prepare(part) for part in self._pending if part not in games}
        self._bounds: dict[str, Bound] = {}
        self._leaks: Fields = {}

    @property
    @abstractmethod
    def _games(self) -> Mapping[str, type[Game]]: ...

    @abstractmethod
    def _prepare(self, part: str) -> Callable[[], Fields]:
        """An attack, whose runs have been found to fit the lifetime budget."""

    @abstractmethod
    def _describe(self) -> Fields:
        """What is particular to this protocol, and known before any measurement."""

    @property
    def has_findings(self) -> bool:
        return bool(self._bounds or self._leaks)

    def measure(self, jobs: int) -> None:
        with self._pool.working(jobs):
            self._play_games()
            for part, attack in self._attacks.items():
                self._leaks |= attack()
                self._pending.remove(part)

    def _play_games(self) -> None:
        runner = self._runner
        confidence = confidence_each(self._options.confidence, len(self._budgets))
        for part, budget in self._budgets.items():
            runner.announce(f"{part}: {budget.canaries:,} canaries and {budget.guesses:,} guesses")
            self._bounds[part] = play(self._games[part], runner, self._planned, budget, confidence)
            self._pending.remove(part)

    def write(self, out: Path, name: str) -> VerticalAudit:
        privacy, spec, plan = self._config.privacy, self._spec, self._spec.terms.privacy
        # The claim is the ε that the user asked for, unless a run of this config would disown it.
        claim = None if plan.epsilon is None and spec.epsilon_claimed is None else privacy.epsilon
        audit = VerticalAudit(
            **common_fields("vertical", claim, plan.delta, self._options.confidence, self._bounds),
            config=name,
            method=spec.terms.method,
            accounting=privacy.accounting,
            epsilon_accounted=plan.epsilon,
            not_private_because=spec.not_private_because,
            rows=spec.terms.counts.train,
            clients=len(spec.offers),
            events=list(map(Event.of, plan.events())),
            lifetime_budget=privacy.ledger is not None,
            skipped=self._skipped | dict.fromkeys(self._pending, _UNFINISHED),
            complete=not self._pending,
            **{"labels": None, "features": None, **self._describe(), **self._leaks},
        )
        audit = with_findings(audit, findings(audit))
        write_audit(out, audit)
        return audit

    def _obstacle(self, part: str) -> str | None:
        config = self._config
        if part in self._games:
            return self._games[part].obstacle(self._planned)
        if not config.has_backbone:
            return None
        tuned = any(config.client(name).tune not in (None, "head") for name in config.client_names)
        if part == FEATURES and tuned:
            return (
                "it rebuilds columns, pixels or a frozen backbone's outputs, and this one is tuned"
            )
        if "parts" not in self._options.model_fields_set:
            return "it trains a large encoder many times over. Name it in audit.parts to run it"
        return None


class _OpenAudit(_Audit):
    _usual_attacks = (LABELS, FEATURES)

    @property
    def _games(self) -> Mapping[str, type[Game]]:
        return {REPLIES: open_games.ReplyGame, HEAD: open_games.HeadGame}

    def _prepare(self, part: str) -> Callable[[], Fields]:
        pool, config, spec, options = self._pool, self._config, self._spec, self._options
        if part == FEATURES:
            features = feature_leakage(pool, config, spec, self._clients, options)
            return lambda: {FEATURES: features()}
        runs = plan_label_runs(config, spec, options)
        labels = label_leakage(pool, runs, spec, self._clients, options)
        return lambda: {LABELS: labels()}

    def _describe(self) -> Fields:
        return {"batch_size": self._spec.terms.plan.schedule.largest_batch}


class _SealedAudit(_Audit):
    _usual_attacks = (FEATURES,)

    @property
    def _games(self) -> Mapping[str, type[Game]]:
        encrypted = self._spec.terms.labels == "encrypted"
        replies = sealed_games.EncryptedSumsGame if encrypted else sealed_games.RandomisedLabelGame
        return {REPLIES: replies, HEAD: sealed_games.HeadSumsGame}

    def _prepare(self, part: str) -> Callable[[], Fields]:
        remedy = "Leave it out with --set audit.parts=bound."
        require_budget(self._config, [self._spec.terms.privacy], "rebuilding the columns", remedy)
        return self._rebuild_columns

    def _rebuild_columns(self) -> Fields:
        runner, config, spec, options = self._runner, self._config, self._spec, self._options
        found = column_disclosure(runner, config, spec, self._clients, options)
        gains = [attack.sealed for attack in found.attacks if attack.sealed]
        figures = {
            "r2_gain_mean": max((gain.mean for gain in gains), default=None),
            "r2_gain_worst": max((gain.worst for gain in gains), default=None),
        }
        return {"disclosure": found, "figures": figures}

    def _describe(self) -> Fields:
        terms = self._spec.terms
        return {
            "batch_size": terms.counts.train,
            "sealed": terms.findings()["sealed"],
            "holds_against": terms.holds_against,
        }

    def _obstacle(self, part: str) -> str | None:
        if part == LABELS:
            return "it attacks replies to an encoder's steps, which sealed training does not send"
        return super()._obstacle(part)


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
