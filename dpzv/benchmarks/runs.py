"""What every benchmark needs: runs of one config under other settings, and its tables."""

import os
import platform
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import Config, build_config
from dpzv.config.loading import to_toml
from dpzv.errors import InputError
from dpzv.runs.directory import BENCH_FILE, claim
from dpzv.runs.process import thread_share
from dpzv.vertical.simulation import simulate

DEFAULT_CONFIG = {
    "method": "dpzv",
    "data": {"dataset": "mnist", "clients": 4},
    "model": {"embedding_dim": 4, "init": "random"},
    "train": {"batch_size": 4096},
}
Cell = str | float | None


def table(
    title: str,
    note: str,
    columns: Mapping[str, str],
    rows: Sequence[Sequence[Cell]],
    chart: Sequence[str] | None = None,
) -> dict[str, Any]:
    """`columns` maps names to units, and `chart` names those that the report draws as bars."""
    described = [{"name": name, "unit": unit} for name, unit in columns.items()]
    return {"title": title, "note": note, "columns": described, "rows": rows, "chart": chart}


def claim_folder(out: Path) -> None:
    if (out / BENCH_FILE).exists():
        raise InputError(f"{out} already holds a benchmark. Choose another --out.")
    claim(out, BENCH_FILE).close()


def write_bench(
    out: Path, name: str, title: str, notes: Sequence[str], tables: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Write `bench.json`, and return its contents."""
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    document = {
        "benchmark": name,
        "title": title,
        "machine": f"{thread_share(1)} of {os.cpu_count()} cores, {platform.machine()}, {gpu}, "
        f"torch {torch.__version__}",
        "notes": notes,
        "tables": tables,
    }
    storage.write_json(out / BENCH_FILE, document)
    return storage.read_json(out / BENCH_FILE)


@dataclass
class Bench:
    config: Config
    out: Path
    announce: Callable[[str], None]

    def __post_init__(self) -> None:
        claim_folder(self.out)

    def variant(self, settings: Mapping[str, Any]) -> Config:
        return build_config(tomllib.loads(to_toml(self.config)), settings)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A run directory that is removed again. It lies in `out`, so that syncs reach a disk."""
        with tempfile.TemporaryDirectory(dir=self.out) as folder:
            yield Path(folder)

    def run(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        self.announce("running " + ", ".join(f"{key}={value}" for key, value in settings.items()))
        with self.scratch() as folder:
            return simulate(self.variant(settings), folder)

    def write(self, name: str, title: str, tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        data = self.config.data.dataset or "the config's tables"
        notes = [
            f"On {data}, with {len(self.config.client_names)} clients, at "
            f"ε = {self.config.privacy.epsilon:g}.",
            "Each run of a benchmark spends its own ε on the same labels.",
        ]
        return write_bench(self.out, name, title, notes, tables)


def clients_of(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [party for name, party in result["parties"].items() if name != "server"]
