import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from torchvision.models import resnet18

from dpzv.errors import InputError
from dpzv.models.backbones import Settings, convolutional, load_backbone
from dpzv.models.backbones.transformers import PADDING, tokenise
from dpzv.models.custom import seeded
from dpzv.models.deep import BackboneOptions, DeepEncoder
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.vertical.open.methods.vafl import first_order
from dpzv.vertical.open.optimisers import DecayingAdamW, make_optimiser
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable

CPU = torch.device("cpu")
TEXTS = [
    "the film is fine",
    "dull",
    "",
    "a very warm cast , and a clever plot . " * 9,
    "not cold .",
]
IMAGE = (3, 8, 16)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {name: tiny.save(folder / name, name) for name in ("distilbert", "roberta", "gpt2")}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit = transformers.ViTConfig(**sizes, intermediate_size=32, image_size=8, patch_size=4)
    convolutions = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    with seeded(0):
        transformers.ViTModel(vit).save_pretrained(folder / "vit")
        transformers.ResNetModel(convolutions).save_pretrained(folder / "hf-resnet")
        network = resnet18()
        network(torch.randn(8, 3, 32, 32))  # so that the batch statistics are not the default ones
    (folder / "resnet18").mkdir()
    save_file(network.state_dict(), folder / "resnet18" / "model.safetensors")
    return {name: str(folder / name) for name in (*found, "vit", "hf-resnet", "resnet18")}


def load(models, family, **settings):
    """A backbone, and five samples for it."""
    kind = {"vit": "vision", "hf-resnet": "vision", "cnn": "cnn", "resnet18": "resnet18"}
    if family in kind:
        settings = {"image_size": 16, "blocks": 3 if family == "resnet18" else None} | settings
        samples = np.random.default_rng(0).integers(256, size=(5, *IMAGE), dtype=np.uint8)
    else:
        samples = tokenise(models[family], [TEXTS], 12, "it")
    described = Settings(kind.get(family, "text"), models.get(family), **settings)
    with seeded(0):
        backbone = load_backbone(described, samples.shape[1:], CPU, "it")
    return backbone, torch.from_numpy(samples).flatten(1)


def deep(models, family, options=None, **settings):
    backbone, samples = load(models, family, **settings)
    with seeded(1):
        return DeepEncoder(backbone, samples.shape[1], 3, options or BackboneOptions()), samples


def standardised(values):
    return torch.nn.functional.layer_norm(values, values.shape[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_padded_rows_give_what_each_text_gives_alone(models, family):
    backbone, tokens = load(models, family)
    plain = transformers.AutoModel.from_pretrained(models[family])
    assert (tokens[:, -1] == PADDING).all()
    for row, pooled in zip(tokens, backbone.train()(tokens), strict=True):
        alone = plain(row[row != PADDING][None].long()).last_hidden_state[0].mean(0)
        assert torch.allclose(pooled, standardised(alone), atol=1e-4)


def test_a_resnet_gives_what_torchvision_gives_with_its_statistics_frozen(models):
    from safetensors.torch import load_file
    from torchvision.transforms.functional import normalize

    backbone, pixels = load(models, "resnet18", blocks=None)
    plain = resnet18().eval()
    plain.load_state_dict(load_file(f"{models['resnet18']}/model.safetensors"))
    plain.fc = torch.nn.Identity()
    images = normalize(pixels.view(5, *IMAGE) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert torch.allclose(backbone.train()(pixels), standardised(plain(images)), atol=1e-4)


def test_a_backbone_that_mixes_rows_is_refused(monkeypatch):
    monkeypatch.setattr(
        convolutional.nn,
        "GroupNorm",
        lambda _, n: torch.nn.BatchNorm2d(n, track_running_stats=False),
    )
    with pytest.raises(InputError, match="it: the model mixes rows"):
        load({}, "cnn")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["distilbert", "resnet18"])
def test_one_row_changes_no_bit_of_the_others_uploads(models, family, precision):
    encoder, samples = deep(models, family, tune="full", precision=precision)
    learner = LayeredLearner(encoder, Directions(b"seed"), 2, 1e-3)
    other = samples.clone()
    other[3] = samples[1]
    for ours, theirs in zip(learner.upload(0, samples), learner.upload(0, other), strict=True):
        assert (ours != theirs).flatten(1).any(1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("family", "tune"),
    [("distilbert", "full"), ("gpt2", "top-k"), ("vit", "lora"), ("cnn", "top-k")],
)
def test_differences_are_the_derivatives_along_the_directions(models, family, tune):
    encoder, samples = deep(models, family, BackboneOptions(directions=2), tune=tune, micro_batch=2)
    directions = Directions(b"seed")
    centre, differences = LayeredLearner(encoder, directions, 3, 1e-4).upload(7, samples)
    outputs, parts = encoder(samples), (trainable(encoder.backbone), trainable(encoder.top))
    assert torch.allclose(centre, outputs, atol=1e-3)
    outer = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    outputs.backward(outer)
    expected = [
        sum(
            (directions.signs(name, 7, k, 1, weight.numel(), CPU)[0] * weight.grad.flatten()).sum()
            for part in (parts if k < 2 else parts[1:])
            for name, weight in part.items()
        )
        for k in range(3)
    ]
    found = (differences * outer[:, None]).sum((0, 2))
    assert torch.allclose(found, torch.stack(expected), rtol=0.02, atol=0.05)


def test_with_every_direction_in_the_backbone_the_update_is_the_plain_estimators(models):
    encoder, samples = deep(models, "cnn", BackboneOptions(directions=2), tune="full")
    learner, reply = LayeredLearner(encoder, Directions(b"seed"), 2, 1e-3), torch.tensor([1.0, -3])
    plain = DenseEstimator(encoder.backbone, Directions(b"seed"), 2, 1e-3).gradient(0, reply)
    before = torch.nn.utils.parameters_to_vector(encoder.backbone.parameters())
    make_optimiser(encoder, learner, False, 0.1, 3).step(0, learner.gradient(0, samples, reply))
    moved = before - torch.nn.utils.parameters_to_vector(encoder.backbone.parameters())
    assert torch.cosine_similarity(moved, torch.cat([g.flatten() for g in plain]), 0) > 0.9999
    assert moved.square().mean().sqrt().item() == pytest.approx(encoder.learning_rate, rel=0.05)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("family", ["roberta", "hf-resnet", "resnet18"])
def test_a_frozen_prefix_runs_once_a_step_or_once_in_all(models, family, cache, tmp_path):
    options = BackboneOptions(directions=2, cache=cache, cache_dir=tmp_path)
    encoder, samples = deep(models, family, options, tune="top-k", precision="bf16")
    expected = LayeredLearner(encoder, Directions(b""), 2, 1e-2).upload(0, samples)
    rows, calls = encoder.with_prefixes(samples), []
    kinds = torch.nn.Linear, torch.nn.Conv2d
    frozen = [m for m in encoder.modules() if isinstance(m, kinds) and not m.weight.requires_grad]
    frozen[-1].register_forward_hook(lambda *_: calls.append(1))
    found = LayeredLearner(encoder, Directions(b""), 2, 1e-2).upload(0, rows)
    assert len(calls) == (0 if cache else 1)
    assert all(map(torch.equal, found, expected))
    assert len(list(tmp_path.glob("*.safetensors"))) == cache


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_probes_leave_no_trace_and_tiny_updates_do(models, precision):
    encoder, samples = deep(
        models, "distilbert", BackboneOptions(rate=5e-4), tune="full", precision=precision
    )
    learner = LayeredLearner(encoder, Directions(b"seed"), 1, 1e-3)
    start = torch.cat([w.detach().flatten().float() for w in encoder.backbone.parameters()])

    def moved():
        return torch.cat([w.detach().flatten() for w in encoder.backbone.parameters()]) - start

    learner.upload(0, samples)
    assert not moved().any()
    gradient = learner.gradient(0, samples, torch.ones(1))
    make_optimiser(encoder, learner, False, 0.1, 3).step(0, gradient)
    sizes = {name: weight.numel() for name, weight in trainable(encoder.backbone).items()}
    signs = torch.cat([Directions(b"seed").signs(n, 0, 0, 1, s, CPU)[0] for n, s in sizes.items()])
    assert -(moved() * signs).mean().item() == pytest.approx(encoder.learning_rate, rel=0.3)


def test_recomputed_micro_batches_give_the_whole_batchs_gradient(models):
    gradients = []
    for recompute in False, True:
        encoder, samples = deep(
            models, "roberta", BackboneOptions(recompute=recompute), tune="full", micro_batch=2
        )
        learner = first_order(encoder, lambda step, rows, reply: reply)
        learner.upload(0, samples)
        gradients.append(learner.gradient(0, samples, torch.linspace(-1, 1, 15)))
    for whole, summed in zip(*gradients, strict=True):
        assert torch.allclose(whole, summed, atol=1e-4)


def test_adamw_is_pytorchs_with_linear_decay():
    with seeded(0):
        ours, gradients = torch.randn(4, 3), torch.randn(3, 3, 4)
    theirs = ours.clone().requires_grad_()
    optimiser, plain = DecayingAdamW([ours], 0.1, 3), torch.optim.AdamW([theirs], lr=0.1)
    for step, gradient in enumerate(gradients):
        optimiser.step(step, [gradient.T])
        theirs.grad, plain.param_groups[0]["lr"] = gradient.T.contiguous(), 0.1 * (1 - step / 3)
        plain.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        (("resnet34", "resnet18"), IMAGE, "is not a resnet34"),
        (("resnet18", "vit"), IMAGE, 'needs encoder = "vision"'),
        (("vision", "roberta"), IMAGE, "failed on samples of shape"),
        (("text", "gpt2", 9), (12,), "blocks is 9, but the model has only 3"),
    ],
)
def test_weights_that_do_not_fit_are_named(models, settings, shape, message):
    with pytest.raises(InputError, match=message):
        load_backbone(Settings(settings[0], models[settings[1]], *settings[2:]), shape, CPU, "it")


def test_more_tokens_than_the_model_takes_are_refused(models):
    with pytest.raises(InputError, match=f"max_tokens is 99, but .* takes {tiny.POSITIONS}"):
        tokenise(models["roberta"], [TEXTS], 99, "it")


def test_a_real_text_model_puts_like_sentences_together():
    from dpzv.config.backbones import TEXT_MODEL

    texts = ["The kettle broke after a week.", "My kettle stopped working.", "A moving novel."]
    try:
        tokens = tokenise(TEXT_MODEL, [texts], 16, "it")
        backbone = load_backbone(Settings("text", TEXT_MODEL, precision="bf16"), (16,), CPU, "it")
    except InputError as error:
        pytest.skip(f"the model is not at hand: {error}")
    first, alike, unlike = backbone(torch.from_numpy(tokens))
    assert torch.cosine_similarity(first, alike, 0) > 0.4 + torch.cosine_similarity(
        first, unlike, 0
    )
