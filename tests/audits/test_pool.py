"""Runs side by side, and IDs matched once, must change nothing that an audit finds."""

import os
import queue
import signal

import numpy as np
import pytest

from dpzv.audits import pool
from dpzv.audits.label_inference import infer_labels
from dpzv.audits.pool import AttackPool, default_jobs
from dpzv.audits.reconstruction import rebuild_features
from dpzv.audits.runner import AuditRunner, varied
from dpzv.audits.vertical import audit_vertical
from dpzv.config import load_config
from dpzv.config.loading import flatten
from dpzv.runs.children import Child
from dpzv.runs.process import core_limits
from dpzv.runs.progress import ignore
from tests.audits.conftest import QUICK


@pytest.fixture
def config(federation):
    return load_config(federation, QUICK | {"method": "dpzv", "train.epochs": 3})


@pytest.fixture
def runner(tmp_path):
    return AuditRunner(tmp_path / "out", lambda line: None, ignore)


@pytest.fixture
def workers(monkeypatch):
    """Each worker's process and event, once the pool has dealt with the event."""
    heard = queue.SimpleQueue()

    def start(module, arguments, environment, hear):
        child = Child(
            module, arguments, environment, lambda event: (hear(event), heard.put((child, event)))
        )
        return child

    monkeypatch.setattr(pool, "Child", start)
    return lambda: heard.get(timeout=120)


@pytest.mark.slow
def test_a_worker_finds_what_the_audit_itself_would(config, runner, workers, monkeypatch):
    attacks, shared = (infer_labels, rebuild_features), AttackPool(runner)
    expected = [flatten(attack(runner, config, ["bank"], 20)) for attack in attacks]
    results = [shared.submit(attack, config, ["bank"], 20, charged=False) for attack in attacks]
    monkeypatch.setattr(runner, "open", None)  # this process can make no run now
    with shared.working(2):
        for _ in range(3):  # its start, and two results
            child, _ = workers()
        for result, alone in zip(results, expected, strict=True):
            assert flatten(result()) == pytest.approx(alone, abs=0.01)
    assert child.process.poll() is not None
    assert not list(runner.out.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_audit_makes_the_run_of_a_dead_or_stuck_worker(
    config, runner, workers, monkeypatch, fault
):
    monkeypatch.setattr(pool, "_LEAST_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(pool, "GRACE_SECONDS", 0.5)
    shared = AttackPool(runner)
    result = shared.submit(infer_labels, config, ["bank"], 20, charged=False)
    with shared.working(2):
        child, _ = workers()  # it has just been given the run
        os.kill(child.process.pid, fault)
        found = result()
    assert found == infer_labels(runner, config, ["bank"], 20)
    assert child.process.poll() == -signal.SIGKILL
    assert not list(runner.out.iterdir())


def test_a_run_that_costs_budget_goes_to_no_worker(federation, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "Child", None)
    settings = {
        "audit.parts": "labels",
        "privacy.epsilon": 1.0,
        "head.steps": 20,
        "privacy.ledger": str(tmp_path / "lifetime.jsonl"),
        "privacy.lifetime_epsilon": 1.5,
        "privacy.lifetime_delta": 1e-3,
    }
    (run,) = audit_vertical(federation, settings, tmp_path / "out", jobs=4).labels.runs
    assert list(run.clients) == ["bank", "telecom"]


@pytest.mark.parametrize(
    ("cores", "share_of_memory", "jobs"), [(1, 0.01, 1), (3, 0.01, 3), (64, 0.01, 4), (8, 0.1, 2)]
)
def test_the_default_fits_the_cores_and_the_memory(
    config, monkeypatch, cores, share_of_memory, jobs
):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(pool, "peak_memory", lambda: share_of_memory * memory)
    for name, value in core_limits(cores).items():
        monkeypatch.setenv(name, value)
    assert default_jobs(varied(config, {"device": "cpu"})) == jobs


def test_rows_are_matched_once_and_stay_real(config, runner, tmp_path):
    def rows(runner, config, made_up=None):
        with runner.open(config, made_up) as run:
            reused = run.server.rows is not None
            run.agree_plan()
        return reused, run.aligned.keys, run.aligned.labels.tolist(), run.aligned.digest

    def fresh(config):
        return rows(AuditRunner(tmp_path / "fresh", lambda line: None, ignore), config)[1:]

    assert set(rows(runner, config, made_up=np.zeros(1, bool))[2]) == {0}
    assert rows(runner, varied(config, {"method": "vafl"})) == (True, *fresh(config))
    assert set(rows(runner, config, made_up=np.ones(1, bool))[2]) == {1}
    for change in {"seed": 5}, {"data.rows": 200}:
        assert rows(runner, varied(config, change)) == (False, *fresh(varied(config, change)))
