import math
import warnings

import numpy as np
import pytest
import torch
from finetuning.gradients.language_models import (
    FAMILIES,
    autograd_rows,
    batch,
    build,
    clipped_sum,
    error,
    losses,
    randomised,
    release,
    take,
    trainable,
    unchanged,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

both_kinds = pytest.mark.parametrize("clipping", ["ghost", "per-sample"])
ROWS = batch([5, 2, 7, 1, 4], distinct=9)


def assert_matches_autograd(model, clipping, tolerance=1e-9):
    gradients = autograd_rows(model, ROWS)
    clip = float(gradients.norm(dim=1).median())  # some rows are clipped, and some are not
    ours = release(model, [lambda: losses(model, ROWS)], clip, clipping, divisor=4)
    assert error(ours, clipped_sum(gradients, clip) / 4) < tolerance


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_release_is_the_sum_of_autograds_clipped_rows(family, tied, clipping):
    # These compute their norm layers or their attention in float32.
    rounded = family in ("llama", "gemma", "gpt_neo")
    assert_matches_autograd(unchanged(family, tied), clipping, 1e-5 if rounded else 1e-9)


@both_kinds
@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_a_classification_head_is_covered(family, clipping):
    model = build(family, head="AutoModelForSequenceClassification")
    assert_matches_autograd(model, clipping)


@both_kinds
@pytest.mark.parametrize(("family", "layer"), [("gpt2", "c_attn"), ("roberta", "query")])
def test_lora_is_covered(family, layer, clipping):
    import peft

    config = peft.LoraConfig(r=2, target_modules=[layer], fan_in_fan_out=family == "gpt2")
    model = randomised(peft.inject_adapter_in_model(config, build(family)))
    assert all("lora_" in name for name in trainable(model))
    assert_matches_autograd(model, clipping)


@both_kinds
@pytest.mark.parametrize("part", [".h.1.", "wpe", "bias", "ln_"])
def test_only_trainable_tensors_count_and_get_a_gradient(part, clipping):
    model = build("gpt2")
    for name, weight in model.named_parameters():
        weight.requires_grad_(part in name)
    assert_matches_autograd(model, clipping)
    assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())


@both_kinds
def test_micro_batches_give_the_whole_batchs_release_noise_and_all(clipping):
    model = unchanged("gpt2")
    whole = release(model, [lambda: losses(model, ROWS)], 1.0, clipping, multiplier=1e-3)
    parts = (lambda part=part: losses(model, take(ROWS, part)) for part in ([3], [0, 4], [1, 2]))
    assert torch.equal(release(model, parts, 1.0, clipping, multiplier=1e-3), whole)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("family", ["gpt2", "roberta"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(length=st.integers(1, 12), seed=st.integers(0, 2**31), weight=st.floats(1e-3, 1e30))
def test_adding_a_row_moves_the_sum_by_at_most_the_clip(family, clipping, length, seed, weight):
    model, rows = unchanged(family), batch([length, 3, 6], seed, distinct=4)
    weights = torch.tensor([weight, 1, 1], dtype=torch.float64)
    with_row = release(model, [lambda: weights * losses(model, rows)], 0.01, clipping)
    without = release(model, [lambda: losses(model, take(rows, [1, 2]))], 0.01, clipping)
    assert 0 < (with_row - without).norm() <= 0.01 * (1 + 1e-12)


@both_kinds
def test_the_bound_holds_in_float32(clipping):
    model = build("gpt2").float()
    for seed in range(5):
        rows = batch([12], seed, distinct=2)
        ours = release(model, [lambda rows=rows: losses(model, rows)], 0.01, clipping)
        assert ours.dtype == torch.float32
        assert float(ours.double().norm()) == pytest.approx(0.01, rel=1e-7)  # .grad's rounding


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("cause", ["token", "loss", "gradient"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_row_adds_nothing_and_spoils_no_other(bad, cause, family, clipping):
    model, rows = build(family, tied=False), tuple(tensor.clone() for tensor in ROWS)
    expected = clipped_sum(autograd_rows(model, take(rows, [0, 1, 3, 4])), 1.0)
    change = torch.tensor([0, 0, bad, 0, 0])
    if cause == "token":
        rows[0][2, 0] = 40
        model.get_input_embeddings().weight.data[40] = bad

    def spoiled():
        each = losses(model, rows)
        if cause == "gradient":
            each.register_hook(lambda gradient: gradient + change)
        return each + change if cause == "loss" else each

    with warnings.catch_warnings(action="error"):
        assert error(release(model, [spoiled], 1.0, clipping), expected) < 1e-5


@both_kinds
def test_an_empty_batch_releases_noise_of_the_planned_size(clipping):
    model = unchanged("gpt2")
    noise = release(model, [], 0.5, clipping, multiplier=6.0, divisor=4).numpy()
    assert noise.std() == pytest.approx(0.75, rel=0.02)
    assert stats.kstest(noise / 0.75, "norm").pvalue > 0.01
    assert np.array_equal(noise * 2**10, np.round(noise * 2**10))  # a grid of 2^-8, over 4
    tied = model.get_input_embeddings().weight.grad
    assert float(tied.std()) == pytest.approx(0.75, rel=0.1)  # noised once, and not twice


def test_the_noise_is_the_same_with_rows_as_without():
    model = unchanged("roberta")
    rows = [lambda: losses(model, ROWS)]
    signal, noise = release(model, rows, 1.0), release(model, [], 1.0, multiplier=1.0)
    assert (release(model, rows, 1.0, multiplier=1.0) - signal - noise).abs().max() <= 2**-10


def test_an_untied_release_equals_that_of_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = build("bert", tied=False)
    model.cls.predictions.bias.requires_grad_(False)  # unused, which Opacus refuses
    tokens, mask, targets = ROWS
    tokens = tokens.clamp(min=2)  # Opacus gives padding_idx a gradient, and autograd does not
    places = torch.arange(tokens.shape[1]).expand_as(tokens)  # Opacus cannot broadcast them

    def each_loss():
        logits = model(input_ids=tokens, attention_mask=mask, position_ids=places).logits
        return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").sum(dim=1)

    ours = release(model, [each_loss], 2.0, divisor=5)
    model.zero_grad()
    for layer in model.modules():
        layer.training = not isinstance(layer, torch.nn.Dropout) and not any(layer.children())
    GradSampleModule(model)
    optimizer = DPOptimizer(
        torch.optim.SGD(trainable(model).values(), lr=0),
        noise_multiplier=0,
        max_grad_norm=2.0,
        expected_batch_size=5,
    )
    with warnings.catch_warnings(action="ignore"):
        each_loss().mean().backward()
    optimizer.step()
    theirs = torch.cat([weight.grad.flatten() for weight in trainable(model).values()])
    assert error(ours, theirs) < 1e-6  # Opacus adds 1e-6 to each norm


@pytest.mark.gpu
@both_kinds
def test_a_gpu_gives_the_same_release(clipping):
    model = build("gpt2")
    on_cpu = release(model, [lambda: losses(model, ROWS)], 1.0, clipping, multiplier=1e-3)
    model, rows = model.cuda(), [tensor.cuda() for tensor in ROWS]
    on_gpu = release(model, [lambda: losses(model, rows)], 1.0, clipping, multiplier=1e-3)
    assert error(on_gpu.cpu(), on_cpu) < 1e-6
