"""Measurements in a fresh process."""

import pytest

from dpzv.benchmarks.runner import measure_in_child
from dpzv.errors import InputError, RunError

CHILD = """
import os, time
from dpzv.benchmarks.runner import serve_measurement
from dpzv.errors import InputError

def measure(job):
    if job["end"] == "refused":
        raise InputError("no such model")
    if job["end"] == "killed":
        os.kill(os.getpid(), 9)
    time.sleep(60)

serve_measurement(measure)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "timeout", "error", "words"),
    [
        ("refused", 60, InputError, "^no such model$"),
        ("killed", 60, RunError, "the probe failed: .*SIGKILL.*lower train.batch_size"),
        ("late", 0.2, RunError, "the probe took over 0.2 s"),
    ],
)
def test_a_child_that_measures_nothing_says_why(tmp_path, monkeypatch, end, timeout, error, words):
    (tmp_path / "measured_child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match=words):
        measure_in_child("measured_child", {"end": end}, "the probe", timeout)
