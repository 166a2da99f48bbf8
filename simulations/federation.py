"""A made-up federation whose parties are real `dpzv` processes, for the scripts and their tests."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
import torch

from dpzv.config import SERVER, load_config
from dpzv.runs.process import interruptible
from dpzv.transport.certificates import issue
from dpzv.vertical.simulation import simulate

LOOPBACK = "127.0.0.1"
COLUMNS = 10
BATCHES = 8


@contextmanager
def workspace():
    """A temporary folder for a script. SIGTERM unwinds as Ctrl-C does, so nothing is left over."""
    torch.set_num_threads(1)  # as in the parties' processes
    with interruptible(), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def write_tables(folder, clients, rows, steps, delay=0.0):
    """Write each party's table and one config. Only trained encoders find the label's direction."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    ids = pd.Index([f"c{row:07}" for row in range(rows)], name="id")
    score = 0.3 * generator.normal(size=rows)
    for name in clients:
        values = generator.normal(size=(rows, COLUMNS)).round(3)
        score += values @ generator.choice([-1, 1], COLUMNS) / np.sqrt(COLUMNS * len(clients))
        pd.DataFrame(values, ids).add_prefix("x").to_csv(folder / f"{name}.csv")
    pd.DataFrame({"y": np.where(score > 0, "yes", "no")}, ids).to_csv(folder / "labels.csv")
    config = {
        "method": "dpzv",
        "privacy": {"epsilon": 2.0},
        "model": {"embedding_dim": 2, "init": "random"},
        "train": {"epochs": steps / BATCHES, "batch_size": -(-7 * rows // (10 * BATCHES))},
        "data": {"validation_fraction": 0.1, "test_fraction": 0.2},
        "server": {"data": "labels.csv", "label": "y"},
        "clients": {name: {"data": f"{name}.csv", "delay": delay} for name in clients},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    return folder / "run.toml"


def score(result):
    """The private head's, since every release shapes it."""
    return result["test"]["auc"]


def local_scores(config, folder, runs, method="dpzv"):
    """Undisturbed runs in this process. Their noise differs, so their scores do."""
    settings = {"network.transport": "memory", "method": method}
    settings |= {f"clients.{name}.delay": 0.0 for name in load_config(config).client_names}
    loaded = load_config(config, settings)
    outs = (folder / f"local-{method}-{run}" for run in range(runs))
    return [score(simulate(loaded, out).as_dict()) for out in outs]


def spread(scores):
    return f"{np.mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"


def free_port():
    """From below the ephemeral range, so no outgoing connection takes it while a server is down."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as trial:
            try:
                trial.bind((LOOPBACK, port))
            except OSError:
                continue
        return port
    raise OSError("no free port")


class Processes:
    """The parties, with mutual TLS and a folder each. Leaving the `with` block ends them all.

    `prefix` gives, for a party, the words that go before its command.
    """

    def __init__(self, config, folder, host=LOOPBACK, prefix=lambda party: []):
        self.config, self.folder = config, folder
        self.clients = load_config(config).client_names
        self.parties = (SERVER, *self.clients)
        self.address = f"{host}:{free_port()}"
        self.running = {}
        self._prefix = prefix
        issue(folder / "certs", [host], self.clients)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for party in self.running:
            self.kill(party)

    def out(self, party):
        return self.folder / party

    def files(self, party):
        return self.out(party) / party

    def start(self, party, *more, stderr=None):
        role = (
            ["server", "--listen"] if party == SERVER else ["client", "--name", party, "--server"]
        )
        command = [*self._prefix(party), sys.executable, "-m", "dpzv", *role, self.address]
        command += [self.config, "--out", self.out(party), "--certs", self.folder / "certs" / party]
        # gRPC would send its traffic to a proxy that the environment names.
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.out(party).mkdir(exist_ok=True)
        with (self.folder / f"{party}.log").open("ab") as log:
            self.running[party] = subprocess.Popen(
                [*command, *more],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=stderr or log,
                env=environment | {"OMP_NUM_THREADS": "1"},
            )

    def kill(self, party):
        """`kill -9`. Returns whether the party was still running."""
        self.running[party].kill()
        return self.running[party].wait(60) == -9

    def log(self, party):
        return (self.folder / f"{party}.log").read_text()

    def applied(self, client):
        """Every (step, CRC of its reply or "skipped") that a client has seen, in order."""
        path = self.files(client) / "applied.log"
        lines = path.read_text().split("\n")[1:-1] if path.exists() else []
        return [(int(step), crc) for step, crc in map(str.split, lines)]

    def steps(self):
        """How far the slowest client has ever come."""
        return min(max((s + 1 for s, _ in self.applied(c)), default=0) for c in self.clients)

    def until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            for party, process in self.running.items():
                if process.poll():
                    raise RuntimeError(f"{party} failed:\n{self.log(party)}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"stuck for {seconds} s:\n{self.log(SERVER)}")
            time.sleep(0.02)

    def result(self, seconds=240):
        """Wait for every party to end well."""
        self.until(lambda: all(p.poll() == 0 for p in self.running.values()), seconds)
        return json.loads((self.out(SERVER) / "result.json").read_text())
