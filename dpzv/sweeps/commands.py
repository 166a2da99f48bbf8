"""The commands that a sweep can repeat: `simulate`, `finetune` and `audit`.

Trainers are imported where they are used: runs in the sweep's own process count them as memory.
"""

import itertools
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import tomli_w

from dpzv import storage
from dpzv.config import SERVER, Config, build_config
from dpzv.config.loading import flatten, is_finetune, overridden, to_toml
from dpzv.config.schema import Section
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig, build_finetune
from dpzv.runs.audit_results import Audit, VerticalAudit
from dpzv.runs.directory import AUDIT_FILE, RESULT_FILE, RUN_FILE, PartyFiles, holds_run
from dpzv.runs.progress import Progress
from dpzv.runs.results import FinetuneResult, Result, VerticalResult, read_result
from dpzv.runs.sweep_results import Facts, Family, Figures, Number
from dpzv.sweeps.jobs import Job, LocalPool, run_jobs
from dpzv.sweeps.spec import Settings, Spec, plain

log = logging.getLogger("dpzv.sweep")

Report = Callable[[Progress], None]

ORIGIN = "the config"
_DEVICE_KEY = re.compile(r"((server|clients\.[^.]+)\.)?device")


class Cost(NamedTuple):
    epsilon: float
    delta: float
    neighbours: str


class Outcome(NamedTuple):
    """A finished run's figures, and the facts that it has settled. The names are `SweepRun`'s."""

    figures: Figures
    method: str | None = None
    protects: str | None = None
    holds_against: str | None = None
    metric: str | None = None
    verdict: str | None = None


class Command(Protocol):
    """A config is whatever `build` returns. It compares by value, and has `model_dump`."""

    family: Family
    free_keys: re.Pattern[str]  # may change between attempts: where a sweep runs, not what it runs
    problem_keys: tuple[str, ...]  # by default, each of their values gets its own winner

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        """A checked config. Errors start with `ORIGIN`."""

    def require_files(self, config: Any) -> None: ...

    def facts(self, config: Any) -> Facts:
        """What is known of a run before it begins."""

    def has_begun(self, folder: Path) -> bool: ...

    def make_way(self, folder: Path) -> None:
        """Before `run`, move aside an attempt that cannot go on."""

    def run(self, config: Any, folder: Path, report: Report) -> None:
        """Run, or go on with the run in `folder`."""

    def outcome(self, folder: Path) -> Outcome | None:
        """None until the run has finished."""

    def cost(self, folder: Path) -> Cost | None:
        """An unfinished run is charged its whole plan. None means that no ε holds."""


def choose_command(
    spec: Spec, origin: Path, tree: Mapping[str, Any], settings: Settings
) -> Command:
    """`tree` is the base config, and `settings` are all that one cell sets on top of it."""
    name = "finetune" if is_finetune(tree, settings) else "simulate"
    if spec.command not in (None, "audit", name):
        raise InputError(
            f'{origin}: command is "{spec.command}", but {spec.config} is a config for {name}. '
            "A fine-tuning config is one that sets model.name."
        )
    if spec.command != "audit" and any(key.split(".")[0] == "audit" for key in (*tree, *settings)):
        raise InputError(f'{origin}: audit.* keys are set, so the spec needs command = "audit"')
    if name == "finetune":
        if spec.winners.head == "refit":
            raise InputError(f"{origin}: fine-tuning has no refit head. Remove winners.head.")
        return (
            FinetuneAuditCommand()
            if spec.command == "audit"
            else FinetuneCommand(spec.shared_process)
        )
    if spec.shared_process:
        raise InputError(
            f"{origin}: shared_process is for fine-tuning. Vertical runs share a process under "
            'network.transport = "memory".'
        )
    return VerticalAuditCommand() if spec.command == "audit" else SimulateCommand()


def command_of(tree: Mapping[str, Any]) -> Command:
    """What makes the run of a `Job`'s config, in this process."""
    if is_finetune(tree):
        return FinetuneAuditCommand() if "audit" in tree else FinetuneCommand(shared_process=True)
    return VerticalAuditCommand() if "audit" in tree else SimulateCommand()


def job_for(config: Any, folder: Path) -> Job:
    audited = isinstance(config, AuditConfig)
    text = to_toml(config.config if audited else config)
    if audited:
        text += "\n" + tomli_w.dumps({"audit": config.options.model_dump(exclude_unset=True)})
    names_gpu = any(":" in device for device in devices(config))
    return Job(config=text, out=str(folder.absolute()), names_gpu=names_gpu)


def devices(config: Any) -> set[str]:
    """All that a config states."""
    flat = flatten(config.model_dump())
    return {str(value) for key, value in flat.items() if value and _DEVICE_KEY.fullmatch(key)}


def pending_facts(
    method: str | None = None,
    dataset: str | None = None,
    model: str | None = None,
    epsilon: Number | None = None,
    shared_process: bool | None = None,
) -> Facts:
    """The facts of a run that has not finished."""
    return Facts(
        method=method,
        dataset=dataset,
        model=model,
        epsilon_asked=plain(epsilon),
        protects=None,
        metric=None,
        shared_process=shared_process,
    )


class SimulateCommand:
    family: Family = "vertical"
    free_keys = re.compile(
        r"tensorboard|data\.root|network\.timeout|((server|clients\.[^.]+)\.)?(device|threads)"
    )
    problem_keys: tuple[str, ...] = ("data.dataset", "privacy.epsilon", "method", "sealed.labels")

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
        """An open method is the same under all `sealed.*` values, so it runs once, without them."""
        merged = overridden(tree, settings)
        if merged.get("method") not in (None, "sealed"):
            merged.pop("sealed", None)
        return build_config(merged, {}, ORIGIN)

    def require_files(self, config: Config) -> None:
        from dpzv.vertical.simulation import require_files

        require_files(config)

    def facts(self, config: Config) -> Facts:
        shared = config.network.transport == "memory"
        return pending_facts(
            config.method, config.data.dataset, None, config.privacy.epsilon, shared
        )

    def has_begun(self, folder: Path) -> bool:
        return holds_run(folder, SERVER)

    def make_way(self, folder: Path) -> None:
        return

    def run(self, config: Config, folder: Path, report: Report) -> None:
        from dpzv.vertical.simulation import simulate

        simulate(config, folder, folder.exists(), report)

    def outcome(self, folder: Path) -> Outcome | None:
        if not (folder / RESULT_FILE).exists():
            return None
        result = VerticalResult.read(folder / RESULT_FILE)
        privacy, server = result.privacy, result.parties[SERVER]
        clients = [party for name, party in result.parties.items() if name != SERVER]
        peaks = [client.peak_memory_bytes for client in clients if client.peak_memory_bytes]
        figures = _figures(result, "refit") | {
            "bytes_up": server.bytes_received,
            "bytes_down": server.bytes_sent,
            "client_peak_memory_bytes": max(peaks, default=None),
            "server_peak_memory_bytes": server.peak_memory_bytes,
        }
        if result.staleness is not None:
            figures["staleness"] = result.staleness.mean
        if bits := [c.disclosed_bits_per_row for c in clients if c.disclosed_bits_per_row]:
            figures["disclosed_bits_per_row"] = max(bits)
        return Outcome(
            figures | {"seconds": result.train_seconds},
            method=result.method,
            protects="nothing" if privacy.epsilon is None else privacy.protects,
            holds_against=privacy.holds_against if result.protocol == "sealed" else None,
            metric={0: "rmse", 2: "auc"}.get(len(result.task.classes), "accuracy"),
        )

    def cost(self, folder: Path) -> Cost | None:
        if (folder / RESULT_FILE).exists():
            return _final_cost(folder)
        from dpzv.vertical.server import read_spec

        plan = read_spec(PartyFiles(folder, SERVER).read_record()).terms.privacy
        return None if plan.epsilon is None else Cost(plan.epsilon, plan.delta, plan.neighbours)


class FinetuneCommand:
    """A peak of memory is its process's, so a run in a `shared_process` reports none."""

    family: Family = "finetune"
    free_keys = re.compile(
        r"tensorboard|device|data\.root|model\.(cache_\w+|save)|train\.micro_batch"
    )
    problem_keys: tuple[str, ...] = (
        "data.dataset",
        "data.train",
        "task",
        "model.name",
        "privacy.epsilon",
        "method",
    )

    def __init__(self, shared_process: bool) -> None:
        self._shared_process = shared_process

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> FinetuneConfig:
        """A method that adds no noise is the same at every ε, so it runs once, at `inf`."""
        config = build_finetune(tree, settings, ORIGIN)
        if config.noisy:
            return config
        privacy = config.privacy.model_copy(update={"epsilon": math.inf})
        return config.model_copy(update={"privacy": privacy})

    def require_files(self, config: FinetuneConfig) -> None:
        for key in "train", "validation", "test":
            if (path := getattr(config.data, key)) and not os.path.isfile(path):
                raise InputError(f"data.{key}: the file {path} does not exist")

    def facts(self, config: FinetuneConfig) -> Facts:
        dataset, epsilon = config.data.dataset or config.data.train, config.privacy.epsilon
        return pending_facts(
            config.method, dataset, config.model.name, epsilon, self._shared_process
        )

    def has_begun(self, folder: Path) -> bool:
        return holds_run(folder, SERVER)

    def make_way(self, folder: Path) -> None:
        return

    def run(self, config: FinetuneConfig, folder: Path, report: Report) -> None:
        if not self._shared_process:
            _finetune_in_child(config, folder, report)
            return
        from dpzv.finetuning.running import finetune

        finetune(config, folder, folder.exists(), report)

    def outcome(self, folder: Path) -> Outcome | None:
        if not (folder / RESULT_FILE).exists():
            return None
        result = FinetuneResult.read(folder / RESULT_FILE)
        privacy, plan, party = result.privacy, result.plan, result.parties[SERVER]
        figures = _figures(result, "untrained") | {
            "batch_size": plan.batch_size,
            "steps": plan.steps,
            # A decaying rate has other units than a constant one, so the two share no column.
            "learning_rate" if plan.constant else "decaying_rate": plan.rate,
            "steps_skipped": party.steps_skipped,
            "tuned_weights": result.model.tuned_weights,
        }
        if excess := result.clip_excess:
            figures |= {f"clip_excess_{name}": value for name, value in excess.as_dict().items()}
        if not self._shared_process:
            figures["peak_memory_bytes"] = party.peak_memory_bytes
            figures["peak_cuda_bytes"] = party.peak_cuda_bytes
        protects = f"{privacy.protects}, {privacy.neighbours}"
        return Outcome(
            figures | {"seconds": result.train_seconds},
            protects="nothing" if privacy.epsilon is None else protects,
            metric="accuracy" if result.task.classes else "log_loss",
        )

    def cost(self, folder: Path) -> Cost | None:
        from dpzv.finetuning.plan import SinglePlan

        if (folder / RESULT_FILE).exists():
            return _final_cost(folder)
        plan = SinglePlan(**storage.read_checked_json(folder / SERVER / RUN_FILE)["recipe"]["plan"])
        return None if plan.epsilon is None else Cost(plan.epsilon, plan.delta, plan.neighbours)


def _figures(result: Result, rival: str) -> Figures:
    """The guarantee, and the metrics of the private model and of the `rival` one."""
    parts = "validation", f"validation_{rival}", "test", f"test_{rival}"
    figures: Figures = {
        f"{part}_{name}": value for part in parts for name, value in getattr(result, part).items()
    }
    return figures | {
        "epsilon": result.privacy.epsilon,
        "epsilon_claimed": result.privacy.epsilon_claimed,
        "delta": result.privacy.delta,
    }


def _final_cost(folder: Path) -> Cost | None:
    privacy = read_result(folder / RESULT_FILE).privacy
    if privacy.epsilon is None:
        return None
    return Cost(privacy.epsilon, privacy.delta, privacy.neighbours)


def _finetune_in_child(config: FinetuneConfig, folder: Path, report: Report) -> None:
    """In a process of its own, whose peak memory is that run's alone."""
    with closing(LocalPool(1)) as pool:
        for _, failure in run_jobs(pool, [(None, job_for(config, folder))], report):
            if failure:
                raise failure


@dataclass(frozen=True)
class AuditConfig:
    """A trainer's config, and its `[audit]` table."""

    config: Any
    options: Any

    def model_dump(self) -> dict[str, Any]:
        return {**self.config.model_dump(), "audit": self.options.model_dump()}


class _AuditCommand:
    """An audit needs no process of its own: a peak of memory would be the auditor's anyway."""

    def __init__(self, trainer: Command, schema: type[Section]) -> None:
        self._trainer, self._schema = trainer, schema
        self.family: Family = trainer.family
        self.free_keys: re.Pattern[str] = trainer.free_keys
        self.problem_keys: tuple[str, ...] = trainer.problem_keys

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> AuditConfig:
        from dpzv.audits.options import parse_options

        merged = overridden(tree, settings)
        options = parse_options(merged.pop("audit", {}), self._schema, ORIGIN)
        return AuditConfig(self._trainer.build(merged, {}), options)

    def require_files(self, config: AuditConfig) -> None:
        self._trainer.require_files(config.config)

    def facts(self, config: AuditConfig) -> Facts:
        return self._trainer.facts(config.config).model_copy(update={"shared_process": True})

    def has_begun(self, folder: Path) -> bool:
        return self._trainer.has_begun(folder) or (folder / AUDIT_FILE).exists()

    def make_way(self, folder: Path) -> None:
        """An audit cannot resume. What an earlier attempt spent or found stays beside it."""
        if self.has_begun(folder):
            names = (folder.with_name(f"{folder.name}.attempt-{n}") for n in itertools.count(1))
            storage.rename(folder, next(name for name in names if not name.exists()))


class VerticalAuditCommand(_AuditCommand):
    def __init__(self) -> None:
        from dpzv.audits.options import Options

        super().__init__(SimulateCommand(), Options)

    def has_begun(self, folder: Path) -> bool:
        """It trains in a scratch folder, and may leave no more than its lock."""
        return folder.is_dir() and any(folder.iterdir())

    def run(self, config: AuditConfig, folder: Path, report: Report) -> None:
        from dpzv.audits.vertical import audit_vertical

        options = {"audit": config.options.model_dump(exclude_unset=True)}
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / f"{folder.name}.toml"
            storage.write_bytes(path, to_toml(config.config).encode())
            audit_vertical(path, options, folder, log.info, report)

    def outcome(self, folder: Path) -> Outcome | None:
        path = folder / AUDIT_FILE
        if not path.exists() or not (audit := VerticalAudit.read(path)).complete:
            return None
        true, claimed = audit.epsilon_accounted, audit.epsilon_claimed
        holds = true is not None and claimed is not None and true <= claimed * 1.001
        figures: Figures = {
            "epsilon": true,
            "epsilon_claimed": None if holds else claimed,
            "epsilon_lower_bound": audit.epsilon_lower_bound,
        }
        return Outcome(
            figures | dict(audit.figures), holds_against=audit.holds_against, verdict=audit.verdict
        )

    def cost(self, folder: Path) -> Cost | None:
        """It may train many times, and without privacy too."""
        return None


class FinetuneAuditCommand(_AuditCommand):
    def __init__(self) -> None:
        from dpzv.audits.language import LanguageOptions

        super().__init__(FinetuneCommand(shared_process=True), LanguageOptions)

    def run(self, config: AuditConfig, folder: Path, report: Report) -> None:
        from dpzv.audits.language import audit_finetune

        audit_finetune(config.config, config.options, folder, log.info, report)

    def outcome(self, folder: Path) -> Outcome | None:
        path = folder / AUDIT_FILE
        if not path.exists() or not (audit := Audit.read(path)).complete:
            return None
        if (trained := self._trainer.outcome(folder)) is None:
            raise InputError(f"{folder} holds an audit, but the result of its run is missing")
        measured = {"epsilon_lower_bound": audit.epsilon_lower_bound, **audit.figures}
        return trained._replace(figures=trained.figures | measured, verdict=audit.verdict)

    def cost(self, folder: Path) -> Cost | None:
        return self._trainer.cost(folder)
