"""Sweeps beyond one process: side by side here, and on a Ray cluster on loopback."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import language_audits
import psutil
import pytest
from federations import COMMAND

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy.ledger import read_chain
from dpzv.runs.process import core_limits, thread_share
from dpzv.sweeps import cluster, jobs, run_sweep, running

SPEC = """config = "run.toml"
[set]
network.transport = "memory"
privacy = { epsilon = 1.0, ledger = "books/ledger", lifetime_epsilon = 2.5, lifetime_delta = 0.1 }
clients.bank.delay = %s
[grid]
seed = [0, 1, 2]
"""


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(running, "_illustrate", lambda *_: None)


@pytest.fixture
def on_loopback(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # it holds on Linux too
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # Ray would ask DNS for this machine's name
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def ray_address(on_loopback, tmp_path_factory, monkeypatch):
    home, port = tmp_path_factory.mktemp("home"), free_port()
    # Without this file, Ray's head asks the cloud providers' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(home))
    options = f"--port={port}", "--num-cpus=2", "--num-gpus=0", "--object-store-memory=80000000"
    options += "--include-dashboard=false", "--min-worker-port=0", "--max-worker-port=0"
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *options]
    with (home / "log").open("wb") as log:
        head = psutil.Popen(
            command, stdout=log, stderr=log, env=os.environ | {"PYTHONUNBUFFERED": "1"}
        )
    try:
        wait_for(lambda: b"runtime started" in (home / "log").read_bytes() or head.poll())
        assert head.poll() is None, (home / "log").read_text()
        yield f"127.0.0.1:{port}"
    finally:
        started = [] if head.poll() else [*head.children(recursive=True), head]
        for process in psutil.wait_procs(started, timeout=0)[1]:
            process.kill()
        psutil.wait_procs(started, timeout=10)


def assert_resumes_within_the_budget(federation, out, **where):
    """Kill a sweep in its first two runs. They then finish, and the third does not fit."""
    spec = federation.with_name("spec.toml")
    spec.write_text(SPEC % 0.15)
    flags = [f"--{name}={value}" for name, value in where.items()]
    first = subprocess.Popen(
        [*COMMAND, "sweep", spec, "--out", out, *flags], stderr=subprocess.DEVNULL
    )
    ledger = federation.parent / "books/ledger"
    try:
        wait_for(lambda: ledger.exists() and ledger.read_text().count("\n") == 3)
    finally:
        first.send_signal(signal.SIGKILL)
        first.wait(10)
    begun = sorted(out.glob("runs/*/server/run.json"))
    records = [path.read_bytes() for path in begun]
    for path in begun:  # the orphans stop, and let go of their folders
        storage.lock(path.with_name("lock"), 60).close()
    assert len(begun) == 2
    assert not list(out.glob("runs/*/result.json"))

    sweep = run_sweep(spec, out, **where)
    assert [run.status for run in sweep.runs] == ["finished", "finished", "failed"]
    assert "lifetime budget" in sweep.runs[2].error
    assert [path.read_bytes() for path in begun] == records
    assert [round(run["epsilon"], 1) for run in read_chain(ledger)[0][1:]] == [1, 1]
    results = [storage.read_json(out / run.folder / "result.json") for run in sweep.runs[:2]]
    assert len({os.getpid(), *(result["parties"]["server"]["pid"] for result in results)}) == 3


@pytest.mark.slow
def test_a_killed_sweep_of_two_jobs_resumes_within_its_lifetime_budget(federation, tmp_path):
    assert_resumes_within_the_budget(federation, tmp_path / "out", jobs=2)


@pytest.mark.slow
def test_so_does_one_on_ray(federation, tmp_path, ray_address):
    assert_resumes_within_the_budget(federation, tmp_path / "out", ray=ray_address)
    assert not list(tmp_path.rglob(".witness-*"))


@pytest.mark.slow
def test_audits_side_by_side_find_what_they_find_one_by_one(tmp_path):
    language_audits.write_config(tmp_path, {"method": "sgd", "audit.canaries": 6})
    spec = tmp_path / "spec.toml"
    spec.write_text('config = "config.toml"\ncommand = "audit"\nseeds = [0, 1]')
    alone, beside = (run_sweep(spec, tmp_path / str(n), jobs=n).runs for n in (1, 2))
    for one, other in zip(alone, beside, strict=True):
        assert one.status == other.status == "finished"
        assert one.figures | {"seconds": 0} == pytest.approx(other.figures | {"seconds": 0})


@pytest.mark.parametrize(
    ("size", "names_gpu", "expected"),
    [(2, False, ["3,6", "5"]), (4, False, ["3", "5", "6", "3"]), (2, True, [None, None])],
)
def test_cores_and_gpus_are_shared_out(monkeypatch, size, names_gpu, expected):
    for name, value in (core_limits(8) | {"CUDA_VISIBLE_DEVICES": "3,5,6"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    given = []
    monkeypatch.setattr(jobs, "start_worker", lambda job, environment, _: given.append(environment))
    pool = jobs.LocalPool(size)
    for place in range(size):
        pool.start(place, {"config": "", "out": "", "names_gpu": names_gpu})
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in given] == expected
    assert {environment["OMP_NUM_THREADS"] for environment in given} == {str(8 // size)}
    for name, value in given[0].items():
        monkeypatch.setenv(name, value)
    assert thread_share(2) == 4 // size  # a run's own parties divide its share


@pytest.mark.slow
def test_a_worker_that_is_killed_fails_its_own_run_alone():
    with closing(jobs.LocalPool(2)) as pool:
        real = pool.start

        def start(place, job):
            real(place, job)
            if not place:
                pool._children[place].process.kill()

        pool.start = start
        job = {"config": "seed = -1", "out": "unused", "names_gpu": False}
        failures = dict(jobs.run_jobs(pool, [("killed", job), ("refused", job)]))
    assert "SIGKILL" in str(failures["killed"])
    assert "seed must be" in str(failures["refused"])


@pytest.mark.parametrize(
    ("nodes", "size", "use_gpus", "expected"),
    [
        ([{"CPU": 4}, {"CPU": 8}, {}], None, True, (12, 1, 0)),
        ([{"CPU": 4}, {"CPU": 8}], 2, True, (2, 4, 0)),
        ([{"CPU": 4}], 9, True, (4, 1, 0)),
        ([{"CPU": 3}, {"CPU": 3}], 3, True, (2, 2, 0)),
        ([{"CPU": 2}, {"CPU": 16, "GPU": 2}], None, True, (2, 8, 1)),
        ([{"CPU": 16, "GPU": 2}], 5, True, (5, 3, 0.3333)),
        ([{"CPU": 2}, {"CPU": 16, "GPU": 2}], None, False, (18, 1, 0)),
    ],
)
def test_a_clusters_resources_are_shared_out(nodes, size, use_gpus, expected):
    assert pytest.importorskip("dpzv.sweeps.ray_driver").shares(nodes, size, use_gpus) == expected


def test_a_node_without_the_sweeps_files_or_its_locks_takes_no_run(tmp_path):
    driver = pytest.importorskip("dpzv.sweeps.ray_driver")
    (tmp_path / "unlocked").touch()
    for name in "absent", "unlocked":
        why = driver.Node().start({}, {}, driver.version("dpzv"), [str(tmp_path / name)])
        assert f"does not share {tmp_path}" in why
    assert "the sweep has 0.0.1" in driver.Node().start({}, {}, "0.0.1", [])


@pytest.mark.slow
def test_bad_options_and_an_absent_cluster_are_named(
    on_loopback, federation, tmp_path, monkeypatch
):
    spec = federation.with_name("spec.toml")
    spec.write_text(SPEC % 0)
    for options in {"jobs": 0}, {"jobs": 1.5}, {"ray": "local"}:
        with pytest.raises(InputError, match="jobs"):
            run_sweep(spec, tmp_path / "out", **options)
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2.0)
    with pytest.raises(RunError, match=r"cannot use the Ray cluster at 127.0.0.1:\d+: no answer"):
        run_sweep(spec, tmp_path / "out", ray=f"127.0.0.1:{free_port()}")
    assert storage.read_json(tmp_path / "out/sweep.json")["counts"]["pending"] == 3
