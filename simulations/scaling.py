"""Time and memory on 100 synthetic columns over two clients, for a growing number of rows."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import dpzv
from dpzv.report.terminal import say_table
from dpzv.text import size

CONFIG = """\
server = { data = "server.csv", label = "y" }
clients.left = { data = "left.csv" }
clients.right = { data = "right.csv" }
"""


def write_tables(folder, rows):
    """Each party's rows come in an order of its own."""
    random = np.random.default_rng(0)
    weights, values = random.normal(size=100) / 4, random.standard_normal((100, rows), np.float32)
    score = weights.astype(np.float32) @ values + values[0] * values[99]
    tables = {
        "server": {"y": (score + random.logistic(size=rows) > 0).astype(int)},
        "left": {f"x{n}": values[n].round(3) for n in range(50)},
        "right": {f"x{n}": values[n].round(3) for n in range(50, 100)},
    }
    for name, columns in tables.items():
        table = pa.table({"id": np.arange(rows), **columns}).take(random.permutation(rows))
        csv.write_csv(table, folder / f"{name}.csv")
    (folder / "run.toml").write_text(CONFIG)


def measure(rows):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tables(folder, rows)
        started = time.monotonic()
        result = dpzv.simulate(folder / "run.toml", folder / "run")
        seconds = time.monotonic() - started
    peaks = [size(party["peak_memory_bytes"]) for party in result["parties"].values()]
    scores = (f"{result[head]['auc']:.4f}" for head in ("test_refit", "test"))
    return [f"{rows:,}", f"{seconds:.0f} s", f"{result['train_seconds']:.1f} s", *peaks, *scores]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    header = ["rows", "whole run", "training", "left", "right", "server", "AUC refit", "private"]
    say_table(header, [measure(rows) for rows in parser.parse_args().rows])
