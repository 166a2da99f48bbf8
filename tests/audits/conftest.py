import pytest

from dpzv.audits.vertical import audit_vertical

# The seed makes a test repeat. The claim stands under it, though a run would disown its ε.
QUICK = {"privacy.epsilon": 1.0, "privacy.insecure_noise_seed": 0, "head.steps": 20}


@pytest.fixture
def run_audit(federation, tmp_path, monkeypatch):
    """The audit of the small federation, in a new directory each time, and with no page."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("dpzv.report.writing.write_report", lambda out: None)
    folders = (tmp_path / f"audit{number}" for number in range(100))

    def run(settings, config=federation):
        return audit_vertical(config, QUICK | settings, next(folders))

    return run
