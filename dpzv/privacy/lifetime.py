"""A budget that several runs on the same labels share. Their ε and δ add up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy.ledger import chain, read_chain
from dpzv.privacy.plan import Neighbours

_LOCK_SECONDS = 30.0
_ROUNDING = 1 + 1e-12  # 3 × 1e-5 exceeds 3e-5 in floating point


@dataclass(frozen=True)
class LifetimeBudget:
    path: Path
    epsilon: float
    delta: float
    neighbours: Neighbours = "replace-one"

    def check(self, epsilon: float | None, delta: float) -> None:
        """Refuse a run that would not fit, without reserving anything."""
        self._require_room(self._records(), epsilon, delta)

    def reserve(self, run: str, epsilon: float | None, delta: float) -> None:
        """Charge a run's whole plan. Nothing is refunded, even if the run fails."""
        with self._locked():
            records = self._records()
            self._require_room(records, epsilon, delta)
            records.append({"run": run, "epsilon": epsilon, "delta": delta})
            storage.write_bytes(self.path, chain(records)[0])
            with storage.writing(self._lock_path):
                self._lock_path.write_text("The ledger beside this file has been charged.\n")

    def require_reserved(self, run: str) -> None:
        if not any(record["run"] == run for record in self._records()[1:]):
            raise InputError(
                f"privacy.ledger: {self.path} is missing or does not list this run, though the "
                "run was charged to it. Restore the current file."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with storage.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        held = storage.lock(self._lock_path, _LOCK_SECONDS)
        if held is None:
            raise RunError(f"another run has held the lock on {self.path} for {_LOCK_SECONDS:g} s")
        with held:
            yield

    @property
    def _lock_path(self) -> Path:
        return self.path.with_name(self.path.name + ".lock")

    def _records(self) -> list[dict[str, Any]]:
        limits = {"lifetime_epsilon": self.epsilon, "lifetime_delta": self.delta}
        used = self._lock_path.exists() and self._lock_path.stat().st_size
        if not used and not self.path.exists():
            return [
                {"format_version": storage.FORMAT_VERSION, "neighbours": self.neighbours, **limits}
            ]
        records, torn = read_chain(self.path)
        if torn:  # the file is replaced whole, so this is no interrupted write
            raise InputError(f"privacy.ledger: {self.path} is damaged at its end. Restore it.")
        header = storage.check_version(self.path, records[0])
        for key, limit in limits.items():
            if header.get(key) != limit:
                raise InputError(
                    f"privacy.{key} is {limit:g}, but the ledger {self.path} was opened with "
                    f"{header.get(key)}. A lifetime budget cannot be changed."
                )
        if (theirs := header.get("neighbours", "replace-one")) != self.neighbours:
            raise InputError(
                f"the ledger {self.path} adds up ε for {theirs} neighbours, and this run's is for "
                f"{self.neighbours}. The two cannot be added: give this run another privacy.ledger."
            )
        return records

    def _require_room(
        self, records: list[dict[str, Any]], epsilon: float | None, delta: float
    ) -> None:
        if epsilon is None:
            raise InputError(
                f"this run is not private, so the lifetime budget in {self.path} cannot cover it"
            )
        for key, cost, limit in ("epsilon", epsilon, self.epsilon), ("delta", delta, self.delta):
            used = math.fsum(record[key] for record in records[1:])
            if not used + cost <= limit * _ROUNDING:
                raise InputError(
                    f"this run needs {key} = {cost:.4g}, but earlier runs in {self.path} have "
                    f"spent {used:.4g} of the lifetime budget privacy.lifetime_{key} = {limit:g}"
                )
