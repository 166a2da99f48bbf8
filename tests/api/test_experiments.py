"""Fine-tuning, audits and sweeps return what their commands write."""

import json
import math

import pandas as pd
import pytest

import dpzv
from simulations.audit_faults import FAULTS

FINETUNE = """
model = { name = "masked", save = false }
data = { train = "train.csv", validation = "train.csv", label = "label" }
train = { steps = 4, directions = 4 }
prompt.template = "{text} It was {mask} ."
prompt.label_words = { neg = "terrible", pos = "great" }
"""
SPEC = """
config = "run.toml"
set = { network.transport = "memory", method = "frozen" }
grid.privacy.epsilon = [8.0, inf, -1.0]
"""


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("dpzv.report.writing.write_report", lambda out: None)
    monkeypatch.setattr("dpzv.sweeps.running._illustrate", lambda *_: None)


def test_finetune_returns_its_result_and_resumes_only_when_asked(tmp_path):
    import tiny

    tiny.save(tmp_path / "masked", layers=1)
    words = [(word, "pos") for word in tiny.GOOD] + [(word, "neg") for word in tiny.BAD]
    rows = [f"the {thing} is {word},{label}" for word, label in words for thing in ("film", "plot")]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *rows]))
    (config := tmp_path / "run.toml").write_text(FINETUNE)
    out, settings = tmp_path / "run", {"train": {"steps": 2}, "privacy.epsilon": math.inf}
    result = dpzv.finetune(config, out, settings=settings)
    assert result == json.loads((out / "result.json").read_text())
    assert result["parties"]["server"]["steps"] == 2
    assert dpzv.finetune(str(config), str(out), settings=settings, resume=True) == result
    with pytest.raises(dpzv.InputError, match="resume"):
        dpzv.finetune(config, out, settings=settings)


def test_an_audit_that_refutes_its_claim_warns_and_returns(federation, tmp_path, caplog):
    settings = {"privacy.epsilon": 1, "train.directions": 32, "audit.parts": "replies"}
    with FAULTS["no clipping"]:
        found = dpzv.audit(federation, tmp_path / "audit", settings=settings)
    assert found == json.loads((tmp_path / "audit" / "audit.json").read_text())
    assert found["verdict"] == "exceeded"
    assert "REFUTED" in caplog.text


@pytest.mark.slow
def test_a_sweep_with_a_bad_cell_returns_and_becomes_a_frame(federation, tmp_path, caplog):
    (spec := federation.with_name("spec.toml")).write_text(SPEC)
    out = tmp_path / "sweep"
    sweep = dpzv.sweep(spec, out, settings={"head.steps": 5})
    assert sweep == json.loads((out / "sweep.json").read_text())
    assert sweep["counts"] == {"finished": 2, "failed": 1, "pending": 0}
    assert "failed" in caplog.text
    for per, file in ("run", "runs.csv"), ("cell", "summary.csv"):
        frame, written = dpzv.sweep_frame(sweep, per=per), pd.read_csv(out / file)
        assert list(frame) == list(written)
        numbers = [name for name in frame if name.startswith(("test_refit_auc", "privacy."))]
        pd.testing.assert_frame_equal(frame[numbers], written[numbers], check_dtype=False)
        assert frame["privacy.epsilon"].tolist() == [8, math.inf, -1]
        pd.testing.assert_frame_equal(dpzv.sweep_frame(out, per=per), frame)


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda out: dpzv.finetune({"method": "dpzero"}, out), r'config="run\.toml"'),
        (lambda out: dpzv.audit(out / "none.toml", out), r"none\.toml"),
        (lambda out: dpzv.sweep(None, out), r'spec="sweep\.toml"'),
        (lambda out: dpzv.sweep_frame(out), r"sweep\.json"),
        (lambda out: dpzv.sweep_frame({"runs": 3}), "what dpzv.sweep returned"),
        (lambda out: dpzv.sweep_frame(out, per="seed"), '"run" or "cell"'),
    ],
)
def test_a_wrong_argument_is_named(call, shown, tmp_path):
    with pytest.raises(dpzv.InputError, match=shown):
        call(tmp_path)
