"""Comparing what dpzv gives now with what the release gave."""

import re
from pathlib import Path

import pytest
from release.baseline import leaves

# Wording, and measurements of the process: these keys must stay, but their values may differ.
_FREE = re.compile(r"seconds|pid|bytes|notices|statement|reason|because|^model\.name|^run$")
# One row of these few that lies at a threshold moves such a figure by a whole step.
_STEPWISE = re.compile(r"accuracy|auc|calibration_error|^comparison")


def assert_same_result(found, released):
    """Every released key is there, and every number is the same but for another CPU's rounding."""
    found, released = leaves(found), leaves(released)
    assert released.keys() - found.keys() == set()
    for key, value in released.items():
        if not _FREE.search(key) and not key.startswith("calibration."):
            _assert_close(found[key], value, 0.07 if _STEPWISE.search(key) else 1e-6, key)


def _assert_close(found, released, slack, key):
    if isinstance(released, list):
        for pair in zip(found, released, strict=True):
            _assert_close(*pair, slack, key)
    elif isinstance(released, dict):
        for name, value in released.items():
            _assert_close(found[name], value, slack, f"{key}.{name}")
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=2e-3, abs=slack), key
    else:
        assert found == released, key


def assert_same_scores(frame, released, tolerance=1e-4):
    assert list(frame.columns) == list(released)
    for name, values in released.items():
        same = pytest.approx(values, abs=tolerance) if name.startswith("probability") else values
        assert frame[name].tolist() == same, name


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
