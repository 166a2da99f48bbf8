"""The clipping benchmark's parts. Speed itself is never asserted."""

import pytest
import reviews
import torch
from federations import REPOSITORY

from dpzv.benchmarks import clipping
from dpzv.benchmarks.clipping import Steps
from dpzv.config.loading import to_toml
from dpzv.errors import InputError
from dpzv.finetuning.config import load_finetune
from dpzv.report.writing import write_report
from dpzv.sweeps.grid import expand

SETTINGS = {"method": "dp-sgd", "privacy.clip": 0.05, "train.batch_size": 4}


def released(folder, variant, tied):
    """Each tensor's sum of squares, since Opacus's model stores its matrices transposed."""
    config = reviews.config(folder, SETTINGS | {"model.tie_embeddings": tied}, "gpt2", "next-token")
    steps = Steps(config, variant, 2, multiplier=0.0)
    steps.timed(0)
    steps.release(1)
    return torch.stack([weight.grad.square().sum() for weight in steps.model.parameters()])


def test_opacuss_ghost_mode_does_the_same_arithmetic(tmp_path):
    ours, theirs = (released(tmp_path, variant, False) for variant in ("ghost", "opacus"))
    assert torch.allclose(ours, theirs, rtol=1e-3, atol=0)


def test_the_cross_term_is_really_left_out_and_matters_only_when_tied(tmp_path, monkeypatch):
    monkeypatch.setattr("dpzv.finetuning.gradients.clipping.GhostRows._is_small", lambda *_: False)
    for tied in True, False:
        ours, without = (released(tmp_path, name, tied) for name in ("ghost", "no cross term"))
        assert torch.allclose(ours, without, rtol=1e-4, atol=0) != tied


@pytest.mark.slow
def test_the_benchmark_fills_every_table(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.write_text(to_toml(reviews.config(tmp_path, SETTINGS, "gpt2")))
    fresh = clipping._in_fresh_process

    def one_real_process(name, config):  # each takes seconds to import transformers
        assert config.privacy.clipping == name
        made_up = {"peak_memory_bytes": 10**10, "peak_cuda_bytes": None, "seconds": 1.0}
        return fresh(name, config) if name == "ghost" else made_up

    monkeypatch.setattr(clipping, "_in_fresh_process", one_real_process)
    document = clipping.measure_clipping(path, {"device": "cpu"}, tmp_path / "out", print, 1)
    ratios, times, ((_, peak, saving, _), _) = (table.rows for table in document.tables)
    seconds = dict(times)
    assert len(ratios) == 3
    for one, other, ratio in ratios:
        assert ratio == pytest.approx(seconds[one] / seconds[other])
    assert 10**8 < peak < 10**10
    assert saving == pytest.approx(1 - peak / 10**10)
    assert "Opacus" in write_report(tmp_path / "out").read_text()


def test_another_method_is_refused_before_anything_runs(tmp_path):
    config = REPOSITORY / "configs" / "sst2-tied.toml"
    assert load_finetune(config).method == "dp-sgd"
    with pytest.raises(InputError, match='needs method = "dp-sgd"'):
        clipping.measure_clipping(config, {"method": "sgd"}, tmp_path / "out", print, 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "count", "batch"), [("weight-tying", 60, 24), ("weight-tying-reduced", 13, 256)]
)
def test_the_studys_specs_expand_to_valid_runs(name, count, batch):
    runs = expand(REPOSITORY / "simulations" / f"{name}.toml", {}).trials
    assert len(runs) == count
    assert {run.config.train.batch_size for run in runs} == {batch}
