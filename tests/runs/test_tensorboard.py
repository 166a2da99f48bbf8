import json

import pytest
import reviews

import dpzv
from dpzv.finetuning.running import finetune

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
ON = {"network.transport": "memory", "tensorboard": True}


def scalars(out):
    found = events.EventAccumulator(str(out / "server/tensorboard")).Reload()
    return {
        tag: {each.step: each.value for each in found.Scalars(tag)}
        for tag in found.Tags()["scalars"]
    }


@pytest.mark.slow
def test_a_vertical_runs_board_has_its_metrics_and_its_result(federation, tmp_path):
    result = dpzv.simulate(federation, tmp_path / "run", settings=ON)
    rows = map(json.loads, (tmp_path / "run/server/metrics.jsonl").read_text().splitlines())
    losses = {row["step"]: row["loss"] for row in rows if row.get("client") == "bank"}
    board = scalars(tmp_path / "run")
    assert board["loss/bank"] == pytest.approx(losses)
    assert board["validation/auc"][16] == pytest.approx(result["validation"]["auc"])
    assert board["result/test_refit_auc"] == {16: pytest.approx(result["test_refit"]["auc"])}
    assert {path.parent.name for path in tmp_path.rglob("events.*")} == {"tensorboard"}


@pytest.mark.slow
def test_fine_tuning_has_one_too(tmp_path):
    config = reviews.config(tmp_path, {"tensorboard": True, "train.evaluations": 3})
    result = finetune(config, tmp_path / "run")
    board = scalars(tmp_path / "run")
    assert list(board["validation/log_loss"]) == [1, 2]
    assert [*board["result/test_log_loss"].values()] == pytest.approx([result.test["log_loss"]])


def test_without_the_extra_nothing_begins(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("dpzv.runs.tensorboard.find_spec", lambda name: None)
    with pytest.raises(dpzv.InputError, match="needs the tensorboard extra"):
        dpzv.simulate(federation, tmp_path / "run", settings=ON)
    assert not (tmp_path / "run").exists()
