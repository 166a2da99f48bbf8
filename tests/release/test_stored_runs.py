"""What users stored with the release opens, resumes, reports and scores."""

import json
import tomllib
import zlib
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from release.baseline import RESUMED, SCORED, attempt, command, leaves, read_result, set_flags
from release.figures import assert_same_result, assert_same_scores, contents
from safetensors.torch import load_file, save_file

import dpzv

pytestmark = pytest.mark.usefixtures("stored")

WITH_TRANSFORMER = "backbone", "dpzero-unfinished", "dp-sgd-unfinished"
WITH_RANDOM_START = "cnn", "dp-sgd-unfinished"
DRAWS_WHEN_RECORDED = 0x1BF1C89  # a CRC-32
FINISHED = {
    "finished": ("simulate",),
    "backbone": ("simulate",),
    "finetuned": ("finetune", "head.toml"),
}


@pytest.fixture
def run(request, expected):
    """The release hashed a model as its library prints it, and every bit of its random start."""
    if request.param in WITH_RANDOM_START:
        draws = torch.empty(999).uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(0))
        if zlib.crc32(draws.numpy().tobytes()) != DRAWS_WHEN_RECORDED:
            pytest.skip("this processor rounds random draws in another way")
    if request.param in WITH_TRANSFORMER:
        printed = repr(transformers.AutoModelForMaskedLM.from_pretrained("tiny"))
        if printed != expected["printed"]:
            pytest.skip("this version of transformers prints the model in another way")
    return request.param


@pytest.mark.parametrize("head", ["refit", "private"])
@pytest.mark.parametrize("run", SCORED, indirect=True)
def test_a_finished_run_gives_the_released_scores(run, head, expected):
    assert_same_scores(
        dpzv.predict(run, SCORED[run], head=head), expected["scores"][f"{run} {head}"]
    )


def test_the_predict_command_writes_the_released_scores(expected):
    files = (f"{party}={file}" for party, file in SCORED["finished"].items())
    command("predict", "finished", "--data", *files, "--out", "scores.csv")
    written = pd.read_csv("scores.csv", dtype={"id": str})
    assert_same_scores(written, expected["scores"]["finished refit"])


@pytest.mark.parametrize("run", FINISHED, indirect=True)
def test_resuming_a_finished_run_changes_nothing(run):
    before, ledger = contents(run), Path("budget.jsonl").read_bytes()
    said = command(*FINISHED[run], "--out", run, "--resume")
    assert f"{read_result(run)['test']['auc']:.4f}" in said
    assert before.items() <= contents(run).items()
    assert Path("budget.jsonl").read_bytes() == ledger


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_reported(name):
    command("report", name, "--out", "page.html")
    assert f"{read_result(name)['test']['auc']:.4f}" in Path("page.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("run", RESUMED, indirect=True)
def test_a_killed_run_ends_as_it_did_under_the_release(run, expected):
    log = Path(run, "server/releases.log").read_bytes()
    command(*RESUMED[run], "--out", run, "--resume")
    assert_same_result(read_result(run), expected["resumed"][run])
    assert Path(run, "server/releases.log").read_bytes().startswith(log)


def test_a_stored_run_refuses_another_plan():
    code, said = attempt("simulate", "--out", "unfinished", "--resume", "--set", "train.steps=13")
    assert code == 2
    assert "train.steps" in said


@pytest.mark.parametrize("run", WITH_TRANSFORMER[:2], indirect=True)
def test_a_stored_run_refuses_other_pretrained_weights(run):
    weights = {name: tensor.clone() for name, tensor in load_file("tiny/model.safetensors").items()}
    weights["roberta.embeddings.LayerNorm.bias"] += 0.5
    save_file(weights, "tiny/model.safetensors", {"format": "pt"})
    if run == "backbone":
        with pytest.raises(dpzv.InputError, match="that this run began with"):
            dpzv.predict(run, SCORED[run])
    else:
        code, said = attempt(*RESUMED[run], "--out", run, "--resume")
        assert code == 2
        assert "that this run began with" in said


def lifetime_keys():
    resolved = leaves(tomllib.loads(Path("charged/config.resolved.toml").read_text()))
    return set_flags({k: v for k, v in resolved.items() if "lifetime" in k or "ledger" in k})


@pytest.mark.slow
def test_the_lifetime_ledger_keeps_its_two_charges_and_its_limit():
    command("simulate", "--out", "charged", "--resume")
    result = read_result("charged")
    assert 7.8 < result["privacy"]["epsilon"] <= 8
    assert result["privacy"]["private"]
    command("simulate", "tables.toml", "--out", "third", *lifetime_keys())
    code, said = attempt("simulate", "tables.toml", "--out", "fourth", *lifetime_keys())
    assert code == 2
    assert "lifetime" in said


def test_the_marker_beside_a_deleted_ledger_keeps_it_from_starting_anew():
    Path("budget.jsonl").unlink()
    code, said = attempt("simulate", "tables.toml", "--out", "third", *lifetime_keys())
    assert code == 2
    assert "budget.jsonl" in said


@pytest.mark.slow
def test_a_sweep_keeps_its_runs_and_takes_a_new_cell():
    released, runs = json.loads(Path("sweep/sweep.json").read_text("utf-8")), contents("sweep/runs")
    command("report", "sweep", "--out", "page.html")
    assert "frozen" in Path("page.html").read_text("utf-8")
    command("sweep", "sweep.toml", "--out", "sweep", "--resume")
    assert_same_result(json.loads(Path("sweep/sweep.json").read_text("utf-8")), released)

    spec = Path("sweep.toml")
    spec.write_text(spec.read_text().replace('"dpzv"]', '"dpzv", "vafl"]'))
    command("sweep", spec, "--out", "sweep")
    assert runs.items() <= contents("sweep/runs").items()
    assert len(list(Path("sweep/runs").glob("*/result.json"))) == 3
