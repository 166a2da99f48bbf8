"""A network that learns from the sealed private head, and replaces it."""

import pandas as pd
import pytest
import torch
from federations import write_federation
from harness import RANDOMISED
from safetensors.torch import load_file

import dpzv
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.vertical.sealed.head import PrivateHead
from dpzv.vertical.sealed.self_training import self_train

TASK = Task(classes=("left", "right"))
SETTINGS = RANDOMISED | {"head.self_training": True, "network.transport": "memory"}


def test_the_student_mends_scattered_mistakes_and_is_restored_exactly():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(600) % 2
    inputs = torch.randn(600, 2, generator=generator) + 6.0 * labels[:, None]
    guesses = labels ^ (torch.rand(600, generator=generator) < 0.2)
    student = self_train(lambda _: 3.0 * torch.eye(2)[guesses], inputs, TASK, 0)
    head = PrivateHead(TASK, student=student)
    assert (guesses == labels).float().mean() < 0.85
    assert (head(inputs).argmax(1) == labels).float().mean() > 0.98
    assert torch.equal(PrivateHead.restore(TASK, head.state_dict())(inputs), head(inputs))


def test_a_run_stores_its_student_and_predicts_with_it(tmp_path):
    config, out = write_federation(tmp_path / "files"), tmp_path / "run"
    result = dpzv.simulate(config, out, settings=SETTINGS | {"privacy.epsilon": 4})
    assert result["privacy"]["epsilon"] == 4
    assert "student.shares" in load_file(out / "server" / "head.safetensors")
    tables = {name: pd.read_csv(config.with_name(f"{name}.csv")) for name in ("bank", "telecom")}
    scores = dpzv.predict(out, tables, head="private")
    rows = scores.merge(pd.read_csv(config.with_name("labels.csv")), on="id")
    assert (rows.prediction == rows.y).mean() > 0.75


def test_a_regression_is_refused(tmp_path):
    config = write_federation(tmp_path / "files")
    labels = pd.read_csv(path := config.with_name("labels.csv"))
    labels.assign(y=labels.index / 1000).to_csv(path, index=False)
    with pytest.raises(InputError, match="self_training needs classes"):
        dpzv.simulate(config, tmp_path / "run", settings=SETTINGS | {"server.label_range": [0, 1]})
