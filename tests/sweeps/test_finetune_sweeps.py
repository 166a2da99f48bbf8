import csv
import os

import numpy as np
import pytest
import tiny

from dpzv import storage
from dpzv.errors import InputError
from dpzv.runs.process import peak_memory
from dpzv.runs.sweep_results import Sweep
from dpzv.sweeps import run_sweep, running
from dpzv.sweeps.grid import expand

BASE = """
model = { name = "masked", save = false }
data = { train = "train.csv", validation = "train.csv", label = "label" }
train = { steps = 4, directions = 4 }
prompt.template = "{text} It was {mask} ."
prompt.label_words = { neg = "terrible", pos = "great" }
"""
SHARED = "shared_process = true\n"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    tiny.save(folder / "masked", layers=1)
    tiny.save(folder / "causal", "gpt2", layers=1)
    words = [(word, "pos") for word in tiny.GOOD] + [(word, "neg") for word in tiny.BAD]
    rows = [f"the {thing} is {word},{label}" for word, label in words for thing in ("film", "plot")]
    (folder / "train.csv").write_text("\n".join(["text,label", *rows]))
    (folder / "base.toml").write_text(BASE)
    (folder / "text.toml").write_text('data = { train = "train.csv", validation = "train.csv" }')
    return folder


@pytest.fixture
def spec(files, monkeypatch):
    monkeypatch.setattr(running, "_illustrate", lambda *_: None)

    def write(text, config="base.toml"):
        (files / "spec.toml").write_text(f'config = "{config}"\n{text}')
        return files / "spec.toml"

    return write


def results(sweep, out):
    return [storage.read_json(out / run.folder / "result.json") for run in sweep.runs]


def test_cells_stand_beside_the_untrained_model_and_relations_are_summed_apart(spec, tmp_path):
    path = spec(SHARED + 'seeds = [0, 1]\ngrid.privacy.sampling = ["poisson", "shuffle"]')
    sweep = run_sweep(path, tmp_path)
    first, second, *_ = results(sweep, tmp_path)
    with (tmp_path / "summary.csv").open(encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    losses = [result["validation"]["log_loss"] for result in (first, second)]
    assert float(row["validation_log_loss_std"]) == pytest.approx(np.std(losses, ddof=1))
    untrained = first["validation_untrained"]["log_loss"]
    assert float(row["validation_untrained_log_loss_mean"]) == pytest.approx(untrained)
    assert not [name for name in row if any(w in name for w in ("refit", "bytes", "staleness"))]
    spent = sweep.spent
    assert (spent.epsilon, spent.epsilon_of_private_runs) == (None, None)
    sums = {relation: total.epsilon for relation, total in spent.by_neighbours.items()}
    assert sums == pytest.approx({"add-or-remove": 2, "replace-one": 2}, rel=0.01)


def test_next_token_runs_are_judged_by_log_loss_for_each_model(spec, files, tmp_path):
    grid = 'model.name = ["causal", "./absent"]\ntrain.learning_rate = [1e-6, 1e-2, 1e30]'
    path = spec(SHARED + f'[set]\nmethod = "sgd"\ntrain.steps = 5\n[grid]\n{grid}', "text.toml")
    sweep = run_sweep(path, tmp_path, {"data.text": "text"})
    slow, fast, diverged, *failed = sweep.runs
    assert fast.figures["validation_log_loss"] < slow.figures["validation_log_loss"]
    assert "diverged" in diverged.error
    (winner,) = sweep.winners
    assert (winner.cell, winner.problem) == (fast.cell, {"model.name": "causal"})
    assert all(str(files / "absent") in run.error for run in failed)


def test_an_interrupted_run_is_charged_its_plan_and_resumes_under_free_changes(spec, tmp_path):
    def interrupt(progress):
        if progress.phase == "training":
            raise KeyboardInterrupt

    path = spec(SHARED + "grid.privacy.epsilon = [3]")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(path, tmp_path, report=interrupt)
    stopped = Sweep.read(tmp_path / "sweep.json")
    assert stopped.counts.pending == 1
    assert stopped.spent.epsilon == pytest.approx(3, rel=0.01)
    free = {"model.save": True, "train.micro_batch": 2, "device": "cpu"}
    sweep = run_sweep(path, tmp_path, free | {"model.cache_dir": str(tmp_path / "cache")})
    assert (sweep.counts.finished, sweep.spent) == (1, stopped.spent)
    with pytest.raises(InputError, match=r"train\.steps was 4, and is now 5"):
        run_sweep(path, tmp_path, {"train.steps": 5})
    with pytest.raises(InputError, match="shared_process was True"):
        run_sweep(spec(""), tmp_path)


@pytest.mark.slow
def test_a_runs_peak_is_that_of_its_own_process(spec, tmp_path):
    ballast = np.ones(2**27)
    phases = []
    settings = {"method": "mezo"}
    sweep = run_sweep(spec(""), tmp_path, settings, report=lambda p: phases.append(p.phase))
    (result,) = results(sweep, tmp_path)
    assert result["parties"]["server"]["pid"] != os.getpid()
    assert 0 < sweep.runs[0].figures["peak_memory_bytes"] < peak_memory() - ballast.nbytes / 2
    assert "training" in phases


def test_a_config_is_not_taken_for_a_spec(files):
    with pytest.raises(InputError, match="is a config, not a spec"):
        expand(files / "base.toml", {})


def test_a_method_without_noise_runs_once_for_all_epsilons(spec):
    grid = expand(spec('[grid]\nmethod = ["dpzero", "mezo"]\nprivacy.epsilon = [2, 6]'), {})
    cells = [tuple(run.settings.values()) for run in grid.trials]
    assert cells == [("dpzero", 2), ("dpzero", 6), ("mezo", "inf")]


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ('prompt.label_words = [{ "a.b" = "dull", 1 = "fine" }]', {"a.b": "dull", "1": "fine"}),
        (
            'prompt = [{ loss = "labels", label_words = { a = "x", b = "y" } }]',
            {"a": "x", "b": "y"},
        ),
        ('prompt.label_words.pos = ["fine"]', {"neg": "terrible", "pos": "fine"}),
    ],
)
def test_label_words_vary_whole_or_one_by_one(spec, grid, words):
    (run,) = expand(spec(f"[grid]\n{grid}"), {}).trials
    assert list(run.config.label_words.items()) == list(words.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid.train.step = [1]", "Did you mean 'train.steps'"),
        ("grid.audit.canaries = [10]", 'needs command = "audit"'),
        ('command = "audit"\ngrid.audit.canary = [10]', "Did you mean 'audit.canaries'"),
        ('command = "simulate"', "is a config for finetune"),
        ('winners.head = "refit"', "no refit head"),
        ('set.data.train = "absent.csv"', "no cell can run. data.train"),
    ],
)
def test_a_bad_spec_is_refused_before_any_write(spec, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        run_sweep(spec(text), tmp_path / "out")
    assert not (tmp_path / "out").exists()
