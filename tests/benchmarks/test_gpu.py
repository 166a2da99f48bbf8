"""`dpzv bench gpu`, on the CPU at a tiny size. Speed itself is never asserted."""

import importlib
import json

import pytest
import torch
from typer.testing import CliRunner

from dpzv.benchmarks import gpu, memory
from dpzv.benchmarks.synthetic import Sizes
from dpzv.cli import app
from dpzv.errors import RunError
from dpzv.report.writing import write_report
from dpzv.runs.bench_results import Benchmark

TINY = Sizes(16, 1, 2, 40, 8, 8, 4, "cnn", 8, 1)


def in_this_process(module, job, what, timeout):
    """A real child would take seconds to import transformers."""
    assert 0 < timeout <= gpu._DEADLINE_SECONDS
    return json.loads(json.dumps(importlib.import_module(module).run_job(job)))


@pytest.mark.slow
def test_every_measurement_is_in_one_table(tmp_path, monkeypatch):
    for module in gpu, memory:
        monkeypatch.setattr(module, "measure_in_child", in_this_process)
    assert gpu.measure_gpu(tmp_path, print, "cpu", TINY)[1] == []
    assert [path.name for path in tmp_path.glob("*.json")] == ["bench.json"]
    (table,) = Benchmark.read(tmp_path / "bench.json").tables
    found = {row[0]: next(cell for cell in row[2:] if cell is not None) for row in table.rows}
    assert len(found) == 14
    for encoder in "text", "cnn":
        assert found[f"{encoder} in fp32: error against the CPU"] == 0
        assert 0 < found[f"{encoder} in bf16: error against the CPU"] < 0.5
    assert found["that against a forward pass"] > 0 < found["that against Opacus's ghost mode"]
    assert found["their accuracy"] == pytest.approx(
        found["that of one process on the CPU"], abs=0.2
    )
    assert "Opacus" in write_report(tmp_path).read_text()


def test_a_failed_measurement_is_named_and_the_others_go_on(tmp_path, monkeypatch):
    def child(module, job, what, timeout):
        if job.get("name") != "processes":
            raise RunError("it took over 1 s")
        return {"figures": [["the last", "", "seconds", 2.0]]}

    for module in gpu, memory:
        monkeypatch.setattr(module, "measure_in_child", child)
    benchmark, failures = gpu.measure_gpu(tmp_path, print, "cpu", TINY)
    assert benchmark.tables[0].rows == [["the last", "", None, None, None, 2.0]]
    names = "agreement", "client", "clipping"
    assert benchmark.notes == failures == [f"Not measured ({n}): it took over 1 s." for n in names]


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("dpzv.cli.benchmarking.show_logs", lambda: None)
    done = CliRunner().invoke(app, ["bench", "gpu", "--out", str(tmp_path / "out")])
    assert "needs a CUDA device" in str(done.exception)
    assert not (tmp_path / "out").exists()
