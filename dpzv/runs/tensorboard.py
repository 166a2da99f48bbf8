"""A run's metrics as TensorBoard's event files. No ε covers them."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.errors import InputError

_SCORES = "validation", "validation_refit", "test", "test_refit"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            "tensorboard = true needs the tensorboard extra: pip install '.[tensorboard]' in a "
            "clone of dpzv"
        )


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder, self._step = folder, 0
        with storage.writing(folder):
            self._writer = SummaryWriter(str(folder), max_queue=1000, flush_secs=5)

    def log(self, row: Mapping[str, Any]) -> None:
        """A row of `metrics.jsonl`."""
        if row["kind"] == "step":
            figures = {f"{name}/{row['client']}": row[name] for name in ("loss", "staleness")}
        else:
            scores = row.get("validation", {})
            figures = {f"validation/{name}": value for name, value in scores.items()}
            figures["bytes"] = row.get("bytes")
        self._step = row.get("step", self._step)
        self._add(figures)

    def finish(self, result: Mapping[str, Any]) -> None:
        for part in _SCORES:
            self._add({f"result/{part}_{name}": v for name, v in result.get(part, {}).items()})

    def close(self) -> None:
        with storage.writing(self._folder):
            self._writer.close()

    def _add(self, figures: Mapping[str, float | None]) -> None:
        with storage.writing(self._folder):
            for tag, value in figures.items():
                if value is not None:
                    self._writer.add_scalar(tag, value, self._step)
