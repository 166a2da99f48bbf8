"""Every command of the tutorial, in its order."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from federations import COMMAND, REPOSITORY
from threads import DEADLINE, until

from simulations.federation import free_port


@pytest.mark.slow
def test_the_tutorial_goes_from_two_files_to_scores_over_http(dpzv, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "tutorial.md").read_text()
    page = page.replace(":7443", f":{free_port()}").replace(":8000", f":{free_port()}")
    (script,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(script, {})
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines()
    first_job = next(at for at, line in enumerate(lines) if line.endswith("&"))
    shown = "".join(dpzv(line.removeprefix("dpzv ")) for line in lines[:first_job])
    commands = [line.split()[1] for line in lines[:5]]
    assert commands == ["init", "check", "simulate", "report", "predict"]
    assert re.search(r"against the server alone: AUC gain \+.*better", shown)
    with open(tmp_path / "scores.csv") as file:
        header, *rows = csv.reader(file)
    assert header == ["customer_id", "prediction", "probability_no", "probability_yes"]
    assert len(rows) == 95
    assert len((tmp_path / "scores.missing.csv").read_text().splitlines()) == 1 + 5

    if not shutil.which("curl"):
        pytest.skip("the rest needs curl")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.delenv("DPZV_TOKEN", raising=False)
    together, alone = run_with_jobs(lines[first_job:], tmp_path / "jobs.log")
    (example,) = json.loads(re.findall(r"```json\n(.*?)```", page, re.S)[-1])["rows"]
    assert together.keys() == example.keys()
    assert (together["missing_at"], alone["missing_at"]) == ([], ["telecom"])
    assert together["probabilities"] != alone["probabilities"]


def run_with_jobs(lines, log):
    """As a shell would. Returns the row that each `curl` got."""
    jobs, rows = [], []

    def has_joined():
        assert all(job.poll() is None for job in jobs), log.read_text()
        return "'telecom' joined" in log.read_text()

    with log.open("ab") as output, ExitStack() as stack:
        for line in lines:
            words = shlex.split(line)
            if words[-1] == "&":
                jobs.append(
                    stack.enter_context(subprocess.Popen(COMMAND + words[1:-1], stderr=output))
                )
                stack.callback(jobs[-1].kill)
            elif words[0] == "kill":
                job = jobs[int(words[1].strip("%;")) - 1]
                job.terminate()
                assert job.wait(DEADLINE) == 0, log.read_text()
            else:
                if not rows:
                    until(has_joined)
                rows += json.loads(subprocess.check_output(words, timeout=DEADLINE))["rows"]
    return rows
