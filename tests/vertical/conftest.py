import logging

import pytest
from threads import Threads

from simulations.tune import no_refit


@pytest.fixture
def parties(federation, tmp_path):
    return Threads(federation, tmp_path)


@pytest.fixture
def quick_refit(monkeypatch):
    """For tests that do not look at the refit head, which takes most of a small run's time."""
    monkeypatch.setattr("dpzv.vertical.result.fit_refit", no_refit)


@pytest.fixture(autouse=True)
def logs(caplog, monkeypatch):
    """`caplog`, with the logger put back afterwards, since commands change it."""
    logger = logging.getLogger("dpzv")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "dpzv")
    return caplog
