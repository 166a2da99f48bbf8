"""A run from start to end, and what a crash may not undo."""

import json
import math
import re

import pytest
import reviews
import tomli_w
from federations import run_command

from dpzv.errors import InputError, RunError
from dpzv.finetuning.optimisers import FirstOrderOptimiser, ZerothOrderOptimiser
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import TrainingLoop
from dpzv.runs.process import Interrupted


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mezo", "sgd"])
@pytest.mark.parametrize("mode", ["head", "lora"])
def test_an_interrupted_run_ends_where_a_whole_one_does(folder, tmp_path, method, mode):
    config = reviews.config(folder, {"method": method, "model.tune": mode, "train.steps": 6})
    whole = finetune(config, tmp_path / "whole")
    with pytest.raises(Interrupted):
        finetune(config, tmp_path / "cut", report=reviews.stop_at(3))
    assert finetune(config, tmp_path / "cut", resume=True).test == whole.test


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "optimiser", "skipped"),
    [("dpzero", ZerothOrderOptimiser, 1), ("dp-sgd", FirstOrderOptimiser, 4)],
)
def test_a_charged_step_is_never_computed_again(
    folder, tmp_path, monkeypatch, method, optimiser, skipped
):
    config = reviews.config(folder, {"method": method, "model.tune": "lora", "train.steps": 6})
    computed, release = [], optimiser.release

    def dying(self, step, rows):
        ledger = (tmp_path / "server" / "ledger.jsonl").read_text().splitlines()[-1]
        assert json.loads(ledger.rpartition(" ")[0])["charged"] > step
        computed.append(step)
        if step == 3:
            raise Interrupted("a kill")
        return release(self, step, rows)

    monkeypatch.setattr(optimiser, "release", dying)
    monkeypatch.setattr(TrainingLoop, "_save", lambda self: None)  # a kill leaves none
    with pytest.raises(Interrupted):
        finetune(config, tmp_path)
    result = finetune(config, tmp_path, resume=True)
    assert computed == list(range(6))
    assert result.parties["server"].steps_skipped == skipped
    assert result.privacy.events[0].count == 6


def test_a_run_resumes_only_with_its_own_plan_rows_and_ledger(tmp_path):
    config, out = reviews.config(tmp_path), tmp_path / "run"
    with pytest.raises(Interrupted):
        finetune(config, out, report=reviews.stop_at(2))
    with pytest.raises(InputError, match="never overwritten"):
        finetune(config, out)
    with pytest.raises(InputError, match=r"privacy\.epsilon was 1\.0, and is now 2\.0"):
        finetune(reviews.config(tmp_path, {"privacy.epsilon": 2.0}), out, resume=True)
    reviews.write(tmp_path / "train.csv", reviews.rows(seed=5))
    with pytest.raises(InputError, match="training rows are not those"):
        finetune(config, out, resume=True)
    reviews.write(tmp_path / "train.csv", reviews.rows())
    (out / "server" / "ledger.jsonl").unlink()
    with pytest.raises(InputError, match="cannot read the ledger"):
        finetune(config, out, resume=True)


def test_runs_share_a_lifetime_budget_of_one_neighbouring_relation(folder, tmp_path):
    lifetime = {"ledger": str(tmp_path / "ledger"), "lifetime_epsilon": 1.5, "lifetime_delta": 1e-3}
    finetune(reviews.config(folder, {"privacy": lifetime}), tmp_path / "first")
    with pytest.raises(InputError, match="have spent"):
        finetune(reviews.config(folder, {"privacy": lifetime}), tmp_path / "second")
    shuffled = lifetime | {"epsilon": 0.1, "sampling": "shuffle"}
    with pytest.raises(InputError, match="cannot be added"):
        finetune(reviews.config(folder, {"privacy": shuffled}), tmp_path / "third")


@pytest.mark.parametrize(
    "change",
    [{"method": "mezo"}, {"privacy.epsilon": math.inf}, {"privacy.insecure_noise_seed": 1}],
)
def test_a_run_without_a_guarantee_claims_none(folder, tmp_path, change):
    privacy = finetune(reviews.config(folder, change), tmp_path).privacy
    card = json.loads((tmp_path / "server" / "model" / "dpzv.json").read_text())
    assert (privacy.epsilon, privacy.protects) == (None, "nothing")
    assert card["privacy"] == privacy.as_dict()
    assert card.keys() == {"format_version", "method", "task", "privacy"}


def test_a_run_that_diverges_fails_and_saves_no_model(folder, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        finetune(reviews.config(folder, {"method": "sgd", "train.learning_rate": 1e30}), tmp_path)
    assert not (tmp_path / "server" / "model").exists()


@pytest.mark.slow
def test_the_command_writes_the_result_that_scripts_rely_on(tmp_path):
    tree = reviews.tree(tmp_path)
    tree["model"]["name"], tree["data"]["train"] = "roberta", "train.csv"  # beside the config
    (tmp_path / "run.toml").write_text(tomli_w.dumps(tree))
    done = run_command("finetune", tmp_path / "run.toml", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert re.search(r"training: \d/3 steps, ε spent", done.stderr)
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["privacy"]["neighbours"] == "add-or-remove"
    assert result["privacy"]["epsilon"] == pytest.approx(1, abs=0.01)
    assert list(result["parties"]) == ["server"]
    assert {"accuracy", "auc"} <= result["test"].keys()
    assert list((tmp_path / "out" / "server").glob("ledger*"))
