import logging

import pytest
from threads import Threads


@pytest.fixture
def parties(federation, tmp_path):
    return Threads(federation, tmp_path)


@pytest.fixture(autouse=True)
def logs(caplog, monkeypatch):
    """`caplog`, with the logger put back afterwards, since commands change it."""
    logger = logging.getLogger("dpzv")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "dpzv")
    return caplog
