"""`dpzv simulate` with real processes."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from federations import COMMAND, REPOSITORY, require_data, run_command
from safetensors.torch import load_file

from dpzv.config import load_config

pytestmark = pytest.mark.slow


@contextmanager
def training(federation, out):
    """A slow run that has begun to step, and its parties' processes by name."""
    slow = ["--set", "clients.bank.delay=0.5", "--set", "train.epochs=100"]
    command = [*COMMAND, "simulate", federation, "--out", out, *slow]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        parties = {}
        try:
            assert "ε spent" in launcher.stderr.readline()
            parties = {p.cmdline()[-2]: p for p in psutil.Process(launcher.pid).children()}
            yield launcher, parties
        finally:
            launcher.kill()
            for process in parties.values():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def all_end(processes, seconds=10):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, processes))


def test_mnist_trains_in_five_processes_to_the_promised_scores(tmp_path):
    data = f"data.root={require_data('mnist')}"
    config = REPOSITORY / "configs" / "mnist.toml"
    done = run_command("simulate", config, "--set", data, "--out", tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "ε spent" in done.stderr
    assert "\x1b" not in done.stderr + done.stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["rows"] == {"train": 54_000, "validation": 6000, "test": 10_000, "unlabelled": 0}
    assert result["test_refit"]["accuracy"] >= 0.91
    assert result["test"]["accuracy"] >= 0.85
    privacy, parties = result["privacy"], result["parties"]
    assert 0.99 < privacy["epsilon"] <= 1
    assert (privacy["neighbours"], privacy["protects"]) == ("replace-one", "labels and features")
    assert len({party["pid"] for party in parties.values()}) == 5
    server = parties.pop("server")
    assert server["bytes_received"] == sum(party["bytes_sent"] for party in parties.values())
    assert result["staleness"]["max"] <= result["staleness"]["bound"]
    assert load_file(tmp_path / "client1" / "encoder.safetensors")["linear.weight"].shape == (
        4,
        196,
    )
    assert load_config(tmp_path / "config.resolved.toml").model.embedding_dim == 4
    steps = (tmp_path / "server" / "metrics.jsonl").read_text().count('"kind": "step"')
    assert steps == sum(party["steps"] for party in parties.values())

    before = (tmp_path / "result.json").read_bytes()
    again = run_command("simulate", config, "--out", tmp_path)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
    resumed = run_command("simulate", config, "--set", data, "--out", tmp_path, "--resume")
    assert resumed.returncode == 0, resumed.stderr
    assert (tmp_path / "result.json").read_bytes() == before


def test_the_others_do_not_wait_for_a_slowed_client(federation, tmp_path):
    settings = ["--set", "clients.bank.delay=0.3", "--set", "train.max_staleness=5"]
    assert run_command("simulate", federation, "--out", tmp_path / "run", *settings).returncode == 0
    assert json.loads((tmp_path / "run" / "result.json").read_text())["staleness"]["max"] == 5


@pytest.mark.parametrize("victim", ["bank", "server"])
def test_when_a_party_dies_all_end_and_the_message_names_it(federation, tmp_path, victim):
    with training(federation, tmp_path / "run") as (launcher, parties):
        parties[victim].kill()
        assert launcher.wait(10) == 1
        assert all_end(parties.values())
        message = launcher.stderr.read()
    assert f"party '{victim}' failed: it was killed by signal 9" in message
    assert "Traceback" not in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_party_outlives_the_launcher(federation, tmp_path, number):
    with training(federation, tmp_path / "run") as (launcher, parties):
        launcher.send_signal(number)
        assert all_end(parties.values())
        launcher.wait(10)
        assert number == signal.SIGKILL or "interrupted by Ctrl-C" in launcher.stderr.read()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epocs=1", "Did you mean 'train.epochs'"),
        ("clients.bank.data=no.csv", "does not exist"),
    ],
)
def test_a_bad_config_exits_2_before_anything_starts(federation, tmp_path, setting, message):
    done = run_command("simulate", federation, "--out", tmp_path / "run", "--set", setting)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not (tmp_path / "run").exists()


def test_bad_data_exits_2_and_leaves_the_directory_usable(federation, tmp_path):
    bank = federation.with_name("bank.csv")
    clean = bank.read_text()
    bank.write_text(clean + clean.splitlines()[1] + "\n")
    done = run_command("simulate", federation, "--out", tmp_path / "run")
    assert done.returncode == 2
    assert all(word in done.stderr for word in ("'bank'", "bank.csv", "line 602"))
    bank.write_text(clean)
    settings = "--set", "network.transport=memory", "--set", "privacy.delta=0.01"
    done = run_command("simulate", federation, "--out", tmp_path / "run", *settings)
    assert (done.returncode, "above 1/rows" in done.stderr) == (0, True)


def test_a_terminal_gets_a_live_bar_with_the_epsilon_spent(federation, tmp_path):
    ours, theirs = pty.openpty()
    settings = "--set", "network.transport=memory", "--set", "clients.bank.delay=0.1"
    command = [*COMMAND, "simulate", federation, "--out", tmp_path / "run", *settings]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while select.select([ours], [], [], 120)[0] and (more := os.read(ours, 65_536)):
                shown += more
    os.close(ours)
    assert "━" in shown.decode()
    assert "ε spent" in shown.decode()
