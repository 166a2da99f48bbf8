"""Small federations for tests, and ways to run the command on them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REPOSITORY = Path(__file__).parents[1]
DATA = Path(os.environ.get("DPZV_DATA") or REPOSITORY.parent / "shared" / "data").absolute()
COMMAND = [sys.executable, "-m", "dpzv"]

CONFIG = """\
method = "dpzv"
privacy = { epsilon = 8.0 }
model = { embedding_dim = 2 }
train = { epochs = 2, directions = 8 }
head = { steps = 40 }
server = { data = "labels.csv", id = "id", label = "y" }
clients.bank = { data = "bank.csv", id = "id" }
clients.telecom = { data = "telecom.csv", id = "id" }
"""


def make_frames(rows=600, seed=0):
    """The server's table, and two clients' with four columns each. Both help to predict y."""
    random = np.random.default_rng(seed)
    ids = [f"c{row:05}" for row in range(rows)]
    values = random.normal(size=(rows, 8)).round(4)
    values[:, 1] += values[:, 0]
    values[:, 5] += values[:, 4]
    score = values[:, 1] - values[:, 5] + 0.3 * random.normal(size=rows)
    server = pd.DataFrame({"id": ids, "y": np.where(score > 0, "yes", "no")})
    clients = {
        name: pd.DataFrame({"id": ids} | {f"x{n}": values[:, first + n] for n in range(4)})
        for name, first in (("bank", 0), ("telecom", 4))
    }
    return server, clients


def write_federation(folder, rows=600, seed=0):
    """Write `make_frames` as labels.csv, bank.csv and telecom.csv, and return their config."""
    folder.mkdir(parents=True, exist_ok=True)
    server, clients = make_frames(rows, seed)
    for name, frame in {"labels": server, **clients}.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"


def run_command(*arguments, timeout=120, **options):
    """`dpzv ARGUMENTS` in a process of its own."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def require_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not under $DPZV_DATA")
    return DATA / name
