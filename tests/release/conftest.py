import logging

import pytest
from release import baseline


@pytest.fixture(autouse=True)
def own_folder_and_logger(tmp_path, monkeypatch):
    """Commands run in this process, and they change the logger."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("dpzv")
    for name in "handlers", "propagate":
        monkeypatch.setattr(logger, name, getattr(logger, name))
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture
def stored(tmp_path):
    """The working directory, filled with all that the release stored."""
    baseline.copy_tree(baseline.RECORDED / "stored", tmp_path, baseline.PLACEHOLDER, tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def expected():
    return baseline.recorded("expected")
