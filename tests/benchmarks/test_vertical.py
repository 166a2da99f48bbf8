"""The benchmarks of vertical training. Speed itself is never asserted in tests."""

import tomllib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from dpzv.benchmarks import memory, speed
from dpzv.benchmarks.communication import Link
from dpzv.benchmarks.probe import run_job
from dpzv.benchmarks.runner import BenchRunner
from dpzv.benchmarks.speed import plain_loop_seconds, untrained_parties
from dpzv.cli import app
from dpzv.config import build_config, load_config
from dpzv.runs.bench_results import Benchmark
from dpzv.runs.progress import ignore
from dpzv.storage import read_tensors
from dpzv.vertical.in_memory import run_locally
from simulations.tune import no_refit


def test_the_plain_loop_does_the_arithmetic_of_a_real_run(federation, tmp_path):
    settings = {"privacy.epsilon": float("inf"), "train.codec": "fp32", "train.evaluations": 0}
    federation.write_text(federation.read_text().replace("clients.telecom", "# clients.telecom"))
    config = load_config(federation, settings)
    trainer, clients = untrained_parties(config, tmp_path / "plain")
    start = clients["bank"].encoder.linear.weight.clone()
    plain_loop_seconds(trainer, clients)
    run_locally(config, tmp_path / "run", False, ignore)
    real = read_tensors(tmp_path / "run" / "bank" / "encoder.safetensors")[0]["linear.weight"]
    assert trainer.head_training.step == trainer.plan.head_steps
    assert torch.dist(clients["bank"].encoder.linear.weight, real) < 0.01 * torch.dist(start, real)


@pytest.mark.slow
def test_the_speed_benchmark_fills_every_table(federation, tmp_path, monkeypatch):
    in_memory = {"network": {"transport": "memory"}, "train": speed._TINY["train"] | {"epochs": 1}}
    monkeypatch.setattr(speed, "_TINY", speed._TINY | in_memory)
    monkeypatch.setitem(speed._PROCESSES, "network.transport", "memory")
    monkeypatch.setattr("dpzv.vertical.result.fit_refit", no_refit)
    bench = BenchRunner(load_config(federation), tmp_path / "bench", print)
    overhead, exchanges, steps, slowed = (t.rows for t in speed.measure_speed(bench, 1).tables)
    for ours, limit, ratio in (*overhead, *exchanges):
        assert ratio == ours / limit
    assert [row[0] for row in steps] == ["unit", "dense"]
    assert [row[0] for row in slowed] == ["none slowed", "0 (a barrier)", "as configured", "inf"]


def test_network_time_is_that_of_the_busiest_client():
    def party(sent, steps):
        return SimpleNamespace(bytes_sent=sent, bytes_received=0, steps=steps)

    parties = {"a": party(10**6, 8), "b": party(10, 8), "server": party(10**9, 400)}
    result = SimpleNamespace(parties=parties)
    assert Link(8e6, 0.1).seconds(result) == pytest.approx(1 + 10 * 0.1)


@pytest.mark.slow
def test_the_backbone_benchmark_runs_each_rival_and_compares_over_idle(tmp_path, monkeypatch):
    tree = {"data": {"dataset": "digits", "clients": 2, "rows": 30}, "model": {"encoder": "cnn"}}
    bench, seen = BenchRunner(build_config(tree), tmp_path, print), []

    def in_this_process(module, job, *_):
        config = build_config(tomllib.loads(job["config"]))
        seen.append((config.method, config.client("client1").tune, config.train.recompute))
        found = run_job(job)
        found["peak_memory_bytes"] = 1000 + 10 * len(seen) ** 2
        return found

    monkeypatch.setattr(memory, "measure_in_child", in_this_process)
    monkeypatch.setattr(memory, "_idle_memory", {"grpc, torch": 1000}.get)
    tables = memory.measure_backbone(bench, ["dpzv", "vafl"], 2).tables
    peaks, step = (table.rows for table in tables)
    assert [method for method, *_ in seen[:2]] == ["frozen", "dpzv"]
    assert seen[2:] == [("vafl", t, again) for t in ("full", "lora") for again in (False, True)]
    assert [row[2:] for row in peaks[1:3]] == [[40, None, 4, None], [90, None, 9, 1 - 40 / 90]]
    assert step[0][2] == step[0][0] / step[0][1]


@pytest.mark.slow
def test_a_sealed_config_has_its_bytes_counted_and_its_speed_refused(federation, tmp_path):
    def bench(*what):
        settings = "method=sealed", "sealed.labels=randomised", "sealed.bits=4"
        flags = [part for setting in settings for part in ("--set", setting)]
        places = "--config", str(federation), "--out", str(tmp_path / "out")
        with mock.patch("dpzv.cli.benchmarking.show_logs"):
            return CliRunner().invoke(app, ["bench", *what, *places, *flags])

    assert "sealed training has none" in str(bench("speed").exception)
    assert not (tmp_path / "out").exists()
    assert bench("communication", "--method", "sealed").exit_code == 0
    (row,) = Benchmark.read(tmp_path / "out" / "bench.json").tables[0].rows
    assert row[:4] == ["sealed", "", None, None]
    assert row[4] == pytest.approx(2 * 600 * 4 / 8, abs=400)  # two clients, 600 rows of 4 bits
    assert row[5] == pytest.approx(2 * 420 * 4, abs=400)  # and 420 labels in float32 for each
