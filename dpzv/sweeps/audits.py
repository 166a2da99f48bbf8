"""A sweep's runs, where each is `dpzv audit`."""

import itertools
import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import create_model

from dpzv import storage
from dpzv.audits.verdict import EXCEEDED
from dpzv.config.loading import overridden, to_toml, validate
from dpzv.config.schema import Section
from dpzv.errors import InputError, RunError
from dpzv.runs.directory import AUDIT_FILE
from dpzv.sweeps.kinds import ORIGIN, Cost, Kind, Report, Row

log = logging.getLogger("dpzv.sweep")

_TABLE = "audit"


@dataclass(frozen=True)
class Audited:
    config: Any
    options: Any

    def model_dump(self) -> dict[str, Any]:
        return {**self.config.model_dump(), _TABLE: self.options.model_dump()}


class Audits:
    """Audits of the `inner` kind's configs. `schema` is that of their `[audit]` table.

    They run in the sweep's own process, since a peak of memory would be the auditor's anyway.
    """

    def __init__(self, inner: Kind, schema: type[Section]) -> None:
        self._inner = inner
        self._holder: Any = create_model("Holder", __base__=Section, audit=(schema, ...))
        self.family: str = inner.family
        self.free: re.Pattern[str] = inner.free
        self.problem_keys: tuple[str, ...] = inner.problem_keys

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> Audited:
        merged = overridden(tree, settings)
        options = validate(self._holder, {_TABLE: merged.pop(_TABLE, {})}, ORIGIN).audit
        return Audited(self._inner.build(merged, {}), options)

    def require_files(self, config: Audited) -> None:
        self._inner.require_files(config.config)

    def facts(self, config: Audited) -> Row:
        return self._inner.facts(config.config) | {"shared_process": True}

    def has_begun(self, folder: Path) -> bool:
        """A vertical audit trains in a scratch folder, and may leave no more than its lock."""
        if self.family == "vertical":
            return folder.is_dir() and any(folder.iterdir())
        return self._inner.has_begun(folder) or (folder / AUDIT_FILE).exists()

    def run(self, config: Audited, folder: Path, report: Report) -> Row:
        """An audit cannot resume. What an earlier attempt spent or found stays beside it."""
        if self.has_begun(folder):
            names = (folder.with_name(f"{folder.name}.attempt-{n}") for n in itertools.count(1))
            storage.rename(folder, next(name for name in names if not name.exists()))
        (_audit_vertical if self.family == "vertical" else _audit_finetune)(config, folder, report)
        if (findings := self.findings(folder)) is None:
            raise RunError(f"the audit ended, but {folder / AUDIT_FILE} is not complete")
        return findings

    def findings(self, folder: Path) -> Row | None:
        path = folder / AUDIT_FILE
        audit = storage.read_json(path) if path.exists() else None
        if audit is None or not audit.get("complete", True):
            return None
        if self.family == "vertical":
            true, claimed = audit["epsilon_accounted"], audit["epsilon_claimed"]
            holds = true is not None and claimed is not None and true <= claimed * 1.001
            run: Row = {"figures": {"epsilon": true, "epsilon_claimed": None if holds else claimed}}
        elif (trained := self._inner.findings(folder)) is not None:
            run = trained
        else:
            raise InputError(f"{folder} holds an audit, but the result of its run is missing")
        measured = {"epsilon_lower_bound": audit["epsilon_lower_bound"], **audit.get("figures", {})}
        return run | {"verdict": audit["verdict"], "figures": run["figures"] | measured}

    def cost(self, folder: Path) -> Cost | None:
        """A vertical audit may train many times, and without privacy too."""
        return None if self.family == "vertical" else self._inner.cost(folder)


def _audit_finetune(audited: Audited, folder: Path, report: Report) -> None:
    from dpzv.audits.language import audit_finetune

    audit_finetune(audited.config, audited.options, folder, log.info, report)


def _audit_vertical(audited: Audited, folder: Path, report: Report) -> None:
    from dpzv.audits.vertical import audit_vertical

    options = {_TABLE: audited.options.model_dump(exclude_unset=True)}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / f"{folder.name}.toml"
        storage.write_bytes(path, to_toml(audited.config).encode())
        audit_vertical(path, options, folder, log.info, report)


def refutations(folders: Sequence[Path]) -> list[Row]:
    """Every audit whose bound exceeds its claim, even if it is unfinished or has left the grid."""
    found = []
    for folder in folders:
        try:
            audit = storage.read_json(folder / AUDIT_FILE)
        except InputError:  # there is none yet, or its run is recorded as failed
            continue
        if audit.get("verdict") == EXCEEDED:
            keys = "epsilon_claimed", "epsilon_lower_bound", "confidence"
            found.append({"run": folder.name, **{key: audit[key] for key in keys}})
    return found
