"""With its noise fixed, a new run gives the numbers that the release gave."""

import tomllib
from pathlib import Path

import pytest
from release.baseline import GOLDEN, REPEATABLE, command, leaves, read_result
from release.figures import assert_same_result

import dpzv

pytestmark = pytest.mark.usefixtures("stored")

RELEASED_FORM = {"train.direction_shape": "unit"}  # unless it is stated, new runs share directions


def assert_same_defaults(run, released):
    found, then = (
        leaves(tomllib.loads(Path(folder, "config.resolved.toml").read_text()))
        for folder in (run, released)
    )
    then = {k: v for k, v in then.items() if "lifetime" not in k and "ledger" not in k}
    assert {key: found.get(key) for key in then} == then


@pytest.mark.slow
@pytest.mark.parametrize("case", GOLDEN)
def test_a_vertical_run_gives_the_released_numbers(case, expected):
    result = dpzv.simulate("tables.toml", "run", settings=REPEATABLE | RELEASED_FORM | GOLDEN[case])
    assert_same_result(result, expected["golden"][case])
    if case == "dpzv":
        assert_same_defaults("run", "unfinished")


def test_a_fine_tuning_has_the_released_plan_defaults_and_files():
    command("finetune", "head.toml", "--out", "run")
    found, released = read_result("run"), read_result("finetuned")
    assert leaves(released).keys() <= leaves(found).keys()
    del released["plan"]["last_clip"]
    fixed = "privacy", "plan", "model", "rows", "test_untrained"
    assert_same_result(found, {key: released[key] for key in fixed})
    assert_same_defaults("run", "finetuned")
    for file in Path("finetuned/server/model").iterdir():
        assert Path("run/server/model", file.name).exists()


def test_check_finds_what_it_found(expected):
    tables = {name: f"{name}.csv" for name in ("bank", "telecom")}
    assert_same_result(dpzv.check("server.csv", tables, label="y", epsilon=8), expected["check"])
