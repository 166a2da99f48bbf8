"""A run's files: never replaced, never taken from another run, and tried before ε is spent."""

import hashlib
import json
import os
import resource
import shutil
import stat
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import reviews
import transformers

from dpzv.errors import InputError, RunError
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import TrainingLoop
from dpzv.privacy.ledger import read_chain
from dpzv.runs.process import Interrupted

METHODS = ["dpzero", "dp-sgd"]


def config(folder, home, method="dp-sgd", **settings):
    """A run that is charged to a lifetime ledger in `home`, which has room for only one."""
    lifetime = {"ledger": str(home / "budget"), "lifetime_epsilon": 1.5, "lifetime_delta": 1e-3}
    chosen = {"method": method, "model.tune": "lora", "privacy": lifetime}
    return reviews.config(folder, chosen | {k.replace("__", "."): v for k, v in settings.items()})


def contents(home):
    return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def as_version_1(out):
    """Without the copy of the result, the rows' digests and the model's checksums."""
    for name in "done.json", "rows.json":
        (out / "server" / name).unlink()
    result = json.loads((out / "result.json").read_text())
    del result["model"]["checksums"]
    (out / "result.json").write_text(json.dumps(result))


@contextmanager
def largest_file(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # an import would leave a cut .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_resuming_a_finished_run_changes_nothing(folder, tmp_path, caplog, method):
    chosen, out = config(folder, tmp_path, method), tmp_path / "run"
    result = finetune(chosen, out)
    before = contents(tmp_path)
    weights = before[out / "server/model/model.safetensors"]
    assert result.model.checksums["model.safetensors"] == hashlib.sha256(weights).hexdigest()
    caplog.clear()
    assert finetune(chosen, out, resume=True) == result
    assert "finished" not in caplog.text
    (out / "result.json").unlink()
    assert finetune(chosen, out, resume=True) == result
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_version_1_run_that_lost_its_result_keeps_its_model(folder, tmp_path, method):
    chosen, out = config(folder, tmp_path, method), tmp_path / "run"
    result = finetune(chosen, out)
    as_version_1(out)
    assert finetune(chosen, out, resume=True).test == result.test
    (out / "result.json").unlink()
    before, weights = contents(tmp_path), out / "server/model/model.safetensors"
    inode = weights.stat().st_ino
    if method == "dpzero":  # its log gives the scores again
        assert finetune(chosen, out, resume=True).test == result.test
        del before[out / "server/metrics.jsonl"]
    else:
        with pytest.raises(InputError, match=r"is left as it is.*result\.json is missing"):
            finetune(chosen, out, resume=True)
    assert before.items() <= contents(tmp_path).items()
    assert weights.stat().st_ino == inode


@pytest.mark.slow
def test_a_finished_run_names_the_file_that_differs(folder, tmp_path, caplog):
    chosen, out = config(folder, tmp_path), tmp_path / "run"
    finetune(chosen, out)
    damages = [
        ("server/model/model.safetensors", flip, "model.safetensors is not the file"),
        ("server/model/dpzv.json", flip, "dpzv.json is not the file"),
        ("server/model/tokenizer.json", os.unlink, "tokenizer.json is missing"),
        ("server/model", shutil.rmtree, "config.json is missing"),
        ("server/ledger.jsonl", flip, "ledger.jsonl is damaged"),
        ("server/run.json", flip, "run.json is damaged"),
        ("result.json", lambda path: path.write_text('{"format_version": 1}'), "json is damaged"),
    ]
    for number, (name, damage, message) in enumerate(damages):
        copy = shutil.copytree(out, tmp_path / f"copy{number}")
        damage(copy / name)
        before = contents(tmp_path)
        with pytest.raises(InputError, match=message):
            finetune(chosen, copy, resume=True)
        assert contents(tmp_path) == before
    (out / "server/model/adapter_config.json").write_text("{}")
    finetune(chosen, out, resume=True)
    assert "did not save: adapter_config.json" in caplog.text


@pytest.mark.slow
def test_a_finished_run_says_which_data_differ(folder, tmp_path, caplog):
    out = tmp_path / "run"
    result = finetune(config(folder, tmp_path, model__save=False), out)
    other = str(reviews.write(tmp_path / "other.csv", reviews.rows(40, seed=7)))
    with pytest.raises(InputError, match="has finished, and the training rows are not those"):
        finetune(config(folder, tmp_path, data__train=other), out, resume=True)
    changes = {
        "the test rows have changed": {"data__test": other},
        "cannot be compared: data.train": {"data__train": str(tmp_path / "gone.csv")},
        "is not the model that": {"model__name": reviews.tree(folder, "bert")["model"]["name"]},
        "cannot save it now": {},
    }
    for warning, change in changes.items():
        caplog.clear()
        assert finetune(config(folder, tmp_path, **change), out, resume=True) == result
        assert warning in caplog.text


def test_both_models_are_scored_on_the_test_rows_that_a_resumed_run_has(folder, tmp_path):
    other = {"data.test": str(reviews.write(tmp_path / "other.csv", reviews.rows(30, seed=7)))}
    first, second = (reviews.config(folder, {"method": "sgd"} | more) for more in ({}, other))
    with pytest.raises(Interrupted):
        finetune(first, tmp_path / "cut", report=reviews.stop_at(1))
    cut, whole = finetune(second, tmp_path / "cut", True), finetune(second, tmp_path / "whole")
    assert (cut.test_untrained, cut.test) == (whole.test_untrained, whole.test)


@pytest.mark.slow
def test_a_checkpoint_must_be_whole_and_the_runs_own(folder, tmp_path):
    chosen = reviews.config(folder, {"model.tune": "lora"})
    for name in "ab":
        with pytest.raises(Interrupted):
            finetune(chosen, tmp_path / name, report=reviews.stop_at(2))
    own, other = (tmp_path / name / "server/checkpoint.safetensors" for name in "ab")
    whole = own.read_bytes()
    flip(own)
    with pytest.raises(InputError, match="does not match its checksum"):
        finetune(chosen, tmp_path / "a", resume=True)
    shutil.copy(other, own)
    with pytest.raises(InputError, match="belongs to another run"):
        finetune(chosen, tmp_path / "a", resume=True)
    own.write_bytes(whole)
    assert finetune(chosen, tmp_path / "a", resume=True).parties["server"].steps == 3
    log = other.with_name("releases.log")
    log.write_bytes(log.read_bytes()[:-3])
    with pytest.raises(InputError, match="damaged or an older copy"):
        finetune(chosen, tmp_path / "b", resume=True)


@pytest.mark.slow
def test_a_run_that_lost_every_step_saves_no_untrained_model(folder, tmp_path, monkeypatch):
    chosen, out = config(folder, tmp_path), tmp_path / "run"
    with monkeypatch.context() as killed:
        killed.setattr(TrainingLoop, "_save", lambda self: None)
        with pytest.raises(Interrupted):
            finetune(chosen, out, report=reviews.stop_at(3))
    for _ in range(2):
        with pytest.raises(InputError, match=r"all 3 steps .* are charged"):
            finetune(chosen, out, resume=True)
    assert not (out / "server/model").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("step", "message"), [(1, "has steps left"), (3, "not this run's model")])
def test_another_folder_in_the_models_place_is_left_alone(folder, tmp_path, step, message):
    chosen, out = config(folder, tmp_path), tmp_path / "run"
    with pytest.raises(Interrupted):
        finetune(chosen, out, report=reviews.stop_at(step))
    before = contents(shutil.copytree(folder / "roberta", out / "server/model"))
    with pytest.raises(InputError, match=message):
        finetune(chosen, out, resume=True)
    assert contents(out / "server/model") == before
    assert read_chain(out / "server/ledger.jsonl")[0][-1]["charged"] == step


@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("privacy__ledger", "result.json"),
        ("privacy__ledger", "server/checkpoint.safetensors"),
        ("privacy__ledger", "server/model"),
        ("privacy__ledger", "server/.model.partial/budget"),
        ("model__cache_dir", "server/model/cache"),
    ],
)
def test_no_output_takes_the_place_of_a_ledger_or_a_cache(folder, tmp_path, key, place):
    out = tmp_path / "run"
    with pytest.raises(InputError, match=key.replace("__", ".")):
        finetune(config(folder, tmp_path, **{key: str(out / place)}), out)
    assert [path.name for path in contents(tmp_path)] == ["lock"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings", "limit"),
    [
        ("dpzero", {}, 20_000),  # the weights
        ("dpzero", {}, 300),  # the model's config
        ("dp-sgd", {"model__tune": "full", "model__save": False}, 60_000),  # Adam's state
    ],
)
def test_a_file_that_will_not_fit_is_found_before_anything_is_charged(
    folder, tmp_path, method, settings, limit
):
    chosen, out = config(folder, tmp_path, method, **settings), tmp_path / "run"
    with largest_file(limit), pytest.raises(RunError, match=r"^cannot write .* spent no privacy"):
        finetune(chosen, out)
    assert [path.name for path in contents(tmp_path)] == ["lock"]
    assert finetune(chosen, out).parties["server"].steps == 3


def test_a_nearly_full_disk_is_found_before_anything_is_charged(folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(RunError, match=r"the run needs .* and the disk has 10\.0 kB free"):
        finetune(config(folder, tmp_path), tmp_path / "run")
    assert not (tmp_path / "budget").exists()


def test_a_model_that_cannot_be_saved_is_found_before_anything_is_charged(folder, tmp_path):
    chosen, invalid = reviews.config(folder, {}, "gpt2"), ValueError("temperature is invalid")
    with (
        patch.object(transformers.GenerationConfig, "save_pretrained", side_effect=invalid),
        pytest.raises(InputError, match=r"refuses to save this model.*temperature"),
    ):
        finetune(chosen, tmp_path)
    assert not list(tmp_path.rglob("ledger*"))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("phase", ["training", "scoring"])
def test_a_disk_that_fills_later_gets_one_line_and_the_run_resumes(folder, tmp_path, method, phase):
    chosen, out = config(folder, tmp_path, method, train__steps=5), tmp_path / "run"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(progress):
        if progress.phase == phase and progress.done >= 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, before[1]))

    with largest_file(before[0]), pytest.raises(RunError, match=r"^cannot write .*--resume\.$"):
        finetune(chosen, out, report=fill)
    assert not list(out.rglob("*.partial"))
    result = finetune(chosen, out, resume=True)
    lost = 2 if (method, phase) == ("dp-sgd", "training") else 0  # since its last checkpoint
    assert result.parties["server"].steps_skipped == lost
    assert len(read_chain(tmp_path / "budget")[0][1:]) == 1
    transformers.AutoModelForMaskedLM.from_pretrained(out / "server/model")


def test_only_its_owner_can_read_what_derives_from_rows(folder, tmp_path):
    cache = {"model.cache_dir": str(tmp_path / "cache"), "train.evaluations": 3}
    chosen, before = reviews.config(folder, cache), os.umask(0)
    try:
        finetune(chosen, tmp_path / "run")
    finally:
        os.umask(before)
    shared = [path for path in tmp_path.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert sorted(path.name for path in shared) == ["cache", "config.resolved.toml", "run"]
