"""Rounding stays out of two-point differences: TF32 on a GPU, and bfloat16 anywhere."""

import pytest
import reviews
import tiny
import torch
import transformers
from torch import nn

from dpzv.finetuning.plan import derive_hyperparameters
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.trainer import Trainer
from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.custom import seeded
from dpzv.models.deep import BackboneOptions, DeepEncoder
from dpzv.privacy.randomness import SecretRandom
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.zeroth import precision
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.layered import LayeredEstimator
from dpzv.zeroth.precision import smoothing_for, without_tf32

SWITCHES = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def switches():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.fixture
def tf32():
    before = switches()
    for switch in SWITCHES:
        switch.fp32_precision = "tf32"
    yield
    for switch, value in zip(SWITCHES, before, strict=True):
        switch.fp32_precision = value


def cosine(left, right):
    return torch.cosine_similarity(left.flatten().cpu(), right.flatten().cpu(), 0).item()


@pytest.mark.parametrize("layered", [False, True])
def test_tf32_is_off_in_both_passes_and_back_afterwards(tf32, layered):
    module, rows, seen = nn.Linear(3, 2), torch.ones(4, 3), []
    module.register_forward_hook(lambda *_: seen.append(switches()))
    drawn = Directions(b"seed"), 1, 1e-3
    if layered:
        LayeredEstimator(trainable(module), *drawn).probe(0, lambda: module(rows))
    else:
        DenseEstimator(module, *drawn).probe(0, rows)
    assert seen == [["ieee"] * 3] * 2
    assert switches() == ["tf32"] * 3


def test_the_last_to_leave_restores_tf32_even_after_an_error(tf32):
    first, second = without_tf32(), without_tf32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert switches() == ["ieee"] * 3
    assert not second.__exit__(KeyError, KeyError(), None)
    assert switches() == ["tf32"] * 3


def test_torchs_older_switches_read_as_before():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    with without_tf32():
        assert "tf32" not in switches()
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == before


def test_only_bf16_raises_lambda_and_a_larger_one_stands():
    assert smoothing_for(1e-4, "fp32", "lora") == 1e-4
    assert smoothing_for(1e-3, "bf16", "lora") > 1e-2
    assert smoothing_for(0.05, "bf16", "lora") == 0.05


def differences(tune, chosen, device, random_start=True):
    settings = Settings("cnn", tune=tune, precision=chosen, random_start=random_start)
    shape = 3, 16, 16
    with seeded(0):
        backbone = load_backbone(settings, shape, torch.device(device), "it")
        encoder = DeepEncoder(backbone, backbone.inputs, 8, BackboneOptions(directions=2))
        samples = torch.randint(256, (8, backbone.inputs), dtype=torch.uint8).to(device)
    nn.init.zeros_(encoder.top.linear.bias)
    learner = LayeredLearner(encoder, Directions(b"seed"), 2, 1e-3)
    with torch.no_grad():  # the backbone's part alone: the last layer's is exact, and larger
        return learner._probe(0, samples)[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tune", ["full", "top-k", "lora"])
@pytest.mark.parametrize(("random_start", "least"), [(True, 0.99), (False, 0.98)])
def test_a_backbones_bf16_differences_point_as_the_fp32_ones(tune, device, random_start, least):
    exact = differences(tune, "fp32", "cpu", random_start)
    assert cosine(differences(tune, "bf16", device, random_start), exact) > least


def test_the_stated_lambda_would_not_do_for_lora(monkeypatch):
    monkeypatch.setitem(precision._BFLOAT16_SMOOTHING, "lora", 0.0)
    assert cosine(differences("lora", "bf16", "cpu"), differences("lora", "fp32", "cpu")) < 0.97


@pytest.mark.gpu
@pytest.mark.parametrize("tune", ["full", "lora"])
def test_a_gpus_convolutions_give_the_cpus_differences(tf32, tune):
    ours, exact = (differences(tune, "fp32", device).cpu() for device in ("cuda:0", "cpu"))
    assert (ours - exact).norm() < 0.005 * exact.norm()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model's logits lie near −100, as GPT-2's do, where bfloat16 has steps of 0.5."""
    folder = tmp_path_factory.mktemp("reviews")
    config = tiny.model("roberta", width=32).config
    config.initializer_range = 0.1
    with seeded(0):
        model = transformers.RobertaForMaskedLM(config)
    nn.init.constant_(model.lm_head.bias, -100.0)
    model.save_pretrained(folder / "roberta")
    tiny.tokenizer().save_pretrained(folder / "roberta")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tune", ["full", "top-k", "lora"])
def test_bf16_slopes_of_a_loss_over_the_vocabulary_point_as_the_fp32_ones(folder, tune, device):
    def slopes(chosen, where):
        settings = {"model.tune": tune, "model.precision": chosen, "device": where}
        settings |= {"method": "mezo", "prompt.loss": "vocabulary", "train.directions": 4}
        config = reviews.config(folder, settings)
        trainer = Trainer(config, read_corpus(config))
        optimiser = trainer.create_optimiser(derive_hyperparameters(config, 120), SecretRandom(0))
        return torch.cat(optimiser.slopes(0, "train", range(16)), dim=1)

    assert cosine(slopes("bf16", device), slopes("fp32", "cpu")) > 0.95
