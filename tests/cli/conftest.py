import logging
import shlex
import sys

import pytest

from dpzv.cli import main


@pytest.fixture
def dpzv(tmp_path, monkeypatch, capsys):
    """Runs a command line in `tmp_path`, checks its exit code, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    for attribute in "handlers", "propagate", "level":  # commands set up logging
        logger = logging.getLogger("dpzv")
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["dpzv", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        shown = "".join(capsys.readouterr())
        assert stop.value.code == code, shown
        return shown

    return run
