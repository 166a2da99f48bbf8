"""Choosing, seeding and filling GPUs, with CUDA mocked, and on a real one where there is one."""

import tomllib

import pytest
import reviews
import torch
from federations import CONFIG
from harness import Rig
from torch._subclasses.fake_tensor import FakeTensorMode

from dpzv.config import build_config
from dpzv.errors import RunError
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import Trainer
from dpzv.models import devices
from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.custom import seeded
from dpzv.models.deep import BackboneOptions, DeepEncoder
from dpzv.models.devices import stored_for, streamed
from dpzv.models.encoders import LinearEncoder
from dpzv.runs.process import simulating
from dpzv.runs.usage import party_device
from dpzv.vertical.open.client import Training

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")


@pytest.fixture
def two_gpus(monkeypatch):
    """Their generators are the CPU's kind, and each has 4,000 bytes free."""
    generators = torch.Generator(), torch.Generator()
    mocks = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 2,
        "mem_get_info": lambda device: (4000, 8000),
        "default_generators": generators,
        "get_rng_state": lambda index: generators[index].get_state(),
        "set_rng_state": lambda state, index: generators[index].set_state(state),
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    return generators


def test_only_a_simulation_deals_out_the_gpus(two_gpus):
    def chosen(**settings):
        config = build_config(tomllib.loads(CONFIG), {"device": "auto"} | settings)
        return [str(party_device(config, party)) for party in ("bank", "telecom", "server")]

    with simulating():
        assert chosen() == ["cuda:0", "cuda:1", "cuda:0"]
        assert chosen(**{"clients.bank.device": "cpu"}) == ["cpu", "cuda:0", "cuda:1"]
        assert chosen(device="cuda") == ["cuda:0"] * 3
    assert chosen() == ["cuda:0"] * 3


def test_every_gpus_generator_is_seeded_and_put_back(two_gpus):
    before = [generator.manual_seed(index).get_state() for index, generator in enumerate(two_gpus)]
    with seeded(7):
        draws = [torch.rand(3, generator=generator) for generator in two_gpus]
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    assert all(torch.equal(draw, expected) for draw in draws)
    assert all(map(torch.equal, before, (generator.get_state() for generator in two_gpus)))


@pytest.mark.gpu
def test_draws_on_a_gpu_follow_the_seed():
    device = devices.select_device("cuda", "bank")

    def draw(seed):
        with seeded(seed):
            return torch.rand(4, device=device).tolist()

    before = torch.cuda.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_rows_that_do_not_fit_stay_on_the_host_and_go_in_parts(two_gpus, monkeypatch):
    monkeypatch.setattr(devices, "_STREAMED_BYTES", 1600)
    with FakeTensorMode():
        few, many = (stored_for(CUDA, torch.zeros(rows, 4)) for rows in (60, 250))
        assert (few.device, many.device) == (CUDA, CPU)
        assert [len(part) for part in streamed(few, CUDA)] == [60]
        parts = [(len(part), part.device) for part in streamed(many, CUDA)]
        assert parts == [(100, CUDA), (100, CUDA), (50, CUDA)]


def test_a_client_moves_each_batch_of_rows_that_stay_on_the_host(tmp_path):
    with Rig(tmp_path).until(0) as rig:
        manifest = rig.clients["bank"].side.training.manifest
    training = Training(
        "bank", manifest, LinearEncoder(4, 2), torch.zeros(600, 4), 1e-3, None, CUDA
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert training.inputs().device == CUDA


@pytest.mark.gpu
def test_streamed_rows_give_the_same_run(tmp_path, monkeypatch):
    def run(name):
        with Rig(tmp_path / name, {"device": "cuda:0", "privacy.insecure_noise_seed": 0}) as rig:
            result = rig.talk().finish()
            return rig.clients["bank"].side.training.features.device, result["test"]["auc"]

    held = run("held")
    monkeypatch.setattr(devices, "_ROWS_SHARE", 0.0)
    monkeypatch.setattr(devices, "_STREAMED_BYTES", 1000)
    assert (held[0], *run("streamed")) == (CUDA, CPU, pytest.approx(held[1], abs=0.01))


@pytest.mark.gpu
@pytest.mark.parametrize("tune", ["head", "top-k"])
def test_fine_tuning_streams_its_cached_states(tmp_path, monkeypatch, tune):
    settings = {"device": "cuda:0", "model.tune": tune, "privacy.insecure_noise_seed": 0}
    config = reviews.config(tmp_path, settings)
    held = finetune(config, tmp_path / "held").as_dict()["test"]["log_loss"]
    monkeypatch.setattr(devices, "_ROWS_SHARE", 0.0)
    found = finetune(config, tmp_path / "streamed").as_dict()["test"]["log_loss"]
    assert found == pytest.approx(held, rel=1e-3)


def exhausted(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_client_that_runs_out_of_memory_is_told_what_to_lower(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, Rig(tmp_path) as rig:
        patch.setattr(Training, "inputs", exhausted)
        with pytest.raises(RunError, match=r"client '\w+' ran out of GPU .* train\.micro_batch"):
            rig.talk()
    with Rig(tmp_path, {"train.micro_batch": 2}, resume=True) as rig:
        assert rig.talk().finish()["parties"]["bank"]["steps"] > 0


def test_fine_tuning_that_runs_out_of_memory_is_told_too(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "evaluate", lambda *_, **__: exhausted())
    with pytest.raises(RunError, match=r"ran out of GPU memory\. Lower train\.micro_batch"):
        finetune(reviews.config(tmp_path), tmp_path / "run")


def test_prefixes_of_another_type_are_not_taken_from_the_cache(tmp_path):
    with seeded(0):
        backbone = load_backbone(
            Settings("cnn", tune="top-k", precision="bf16"), (3, 8, 8), CPU, ""
        )
        rows = backbone.examples()
    options, lower = BackboneOptions(cache=True, cache_dir=tmp_path), backbone.encode_lower
    for dtype in torch.bfloat16, torch.float32:  # as autocast leaves a norm on a CPU, and on a GPU
        backbone.encode_lower = lambda samples, dtype=dtype: lower(samples).to(dtype)
        encoder = DeepEncoder(backbone, backbone.inputs, 2, options)
        assert torch.equal(encoder.split(encoder.with_prefixes(rows))[1], backbone.prefix(rows))
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
