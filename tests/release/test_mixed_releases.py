"""One party runs the released code, taken from git, and the other runs this checkout."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from release.baseline import COMMIT, attempt, free_address, read_result, unpack_release
from release.figures import assert_same_scores

import dpzv

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored")]

# Several commands in one process, since most of a command's time is that of importing torch.
COMMANDS = """\
import json, os, runpy, sys, dpzv
assert dpzv.__file__.startswith(os.environ["PYTHONPATH"])
for words in json.loads(sys.argv[1]):
    sys.argv[1:] = words
    try:
        runpy.run_module("dpzv", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    if not unpack_release(folder):
        pytest.skip(f"git does not have the commit {COMMIT} here")
    return folder


def together(release, released_party, config, matching, stages):
    """Each stage is the flags of both parties. "{}" in one stands for the party's name."""
    with free_address() as first, free_address() as second, free_address() as third:
        roles = {"server": ["server", "--listen"], "bank": ["client", "--name", "bank", "--server"]}
        same = [config, "--insecure", "--set", f"data.matching={matching}"]
        commands = {
            party: [
                [*role, address, *same, *(flag.format(party) for flag in stage.split())]
                for stage, address in zip(stages, (first, second, third), strict=False)
            ]
            for party, role in roles.items()
        }
        script = [sys.executable, "-c", COMMANDS, json.dumps(commands.pop(released_party))]
        environment = os.environ | {"PYTHONPATH": str(release)}
        with subprocess.Popen(script, env=environment) as peer:
            try:
                for words in commands.popitem()[1]:
                    code, said = attempt(*words)
                    assert code == 0, said
                assert peer.wait(200) == 0
            finally:
                peer.kill()


@pytest.mark.psi
@pytest.mark.parametrize("released_party", ["server", "bank"])
def test_they_check_train_and_predict_with_private_matching(release, released_party):
    stages = "--check", "--out run", "--out run --predict new/{}.csv"
    together(release, released_party, "pair.toml", "psi", stages)
    result = read_result("run")
    assert (result["parties"]["bank"]["steps"], result["rows"]["train"]) == (12, 112)
    alone = dpzv.predict("run", {party: f"new/{party}.csv" for party in ("server", "bank")})
    joint = pd.read_csv("run/server/scores.csv", dtype={"id": str})
    assert len(joint) == 24
    assert_same_scores(joint.sort_values("id"), alone.sort_values("id").to_dict("list"))


@pytest.mark.parametrize("released_party", ["server", "bank"])
def test_with_upload_noise_they_train_and_finish_a_released_run(release, released_party):
    stages = "--out run", "--out run --predict new/{}.csv", "--out upload-noise --resume"
    together(release, released_party, "upload-noise.toml", "plain", stages)
    for run in "run", "upload-noise":
        bank = read_result(run)["parties"]["bank"]
        assert bank["steps"] >= 11
    assert len(pd.read_csv("run/server/scores.csv")) == 24
