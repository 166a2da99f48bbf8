"""What each method and mode does to a model, seen through plain `from_pretrained`."""

import pytest
import reviews
import tiny
import torch
import transformers
from federations import require_data

from dpzv.finetuning.config import build_finetune
from dpzv.finetuning.plan import derive_hyperparameters
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import finetune
from dpzv.finetuning.trainer import Trainer
from dpzv.models.tuning import find_blocks
from dpzv.privacy.randomness import SecretRandom

KINDS = {"roberta": transformers.AutoModelForMaskedLM, "gpt2": transformers.AutoModelForCausalLM}


BLOCKS = {"roberta": "roberta.encoder.layer.", "gpt2": "transformer.h."}


def plain_loss(model, tokenizer, rows, words):
    """The mean loss of a user who knows nothing of dpzv."""
    total = 0.0
    for text, label in rows:
        masked = tokenizer.mask_token is not None
        ids = tokenizer(f"{text} It was" + " <mask> ." * masked, return_tensors="pt").input_ids
        place = ids[0].tolist().index(tokenizer.mask_token_id) if masked else -1
        logits = model(ids).logits[0, place, tokenizer.convert_tokens_to_ids(list(words.values()))]
        total -= logits.log_softmax(0)[list(words).index(label)].item()
    return total / len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("mode", ["full", "head", "top-k", "lora"])
@pytest.mark.parametrize("method", ["dpzero", "dp-sgd"])
def test_a_mode_changes_exactly_the_tensors_that_it_names(folder, tmp_path, family, mode, method):
    settings = {"method": method, "model.tune": mode, "model.top_k": 2}
    result = finetune(reviews.config(folder, settings, family), tmp_path)
    saved = tmp_path / result.model.folder
    tuned, before = KINDS[family].from_pretrained(saved), tiny.model(family).state_dict()
    after = tuned.state_dict()
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    blocks = [name for name in before if name.startswith(BLOCKS[family])]
    projection = {"roberta": "lm_head.decoder.weight", "gpt2": "lm_head.weight"}[family]
    assert projection in changed
    assert (
        changed - {projection}
        == {
            "full": set(before) - {projection},
            "head": set(),
            "top-k": {name for name in blocks if not name.startswith(f"{BLOCKS[family]}0.")},
            "lora": {name for name in blocks if before[name].ndim == 2},
        }[mode]
    )
    if mode != "full":
        moved = (before[projection] != after[projection]).any(1).nonzero().flatten().tolist()
        assert [tiny.WORDS[token] for token in moved] == ["great", "terrible"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    loss = plain_loss(tuned, tokenizer, reviews.rows(40, seed=1), reviews.WORDS)
    assert loss == pytest.approx(result.test["log_loss"], rel=1e-3)
    assert result.test != result.test_untrained


@pytest.mark.slow
@pytest.mark.parametrize("apart", [{"model.last_layer": False}, {"train.learning_rate": 0.01}])
def test_without_its_own_last_layer_a_model_stays_tied(folder, tmp_path, apart):
    result = finetune(reviews.config(folder, {"model.tune": "lora"} | apart, "gpt2"), tmp_path)
    tuned = KINDS["gpt2"].from_pretrained(tmp_path / result.model.folder)
    assert tuned.lm_head.weight is tuned.get_input_embeddings().weight
    assert torch.equal(tuned.lm_head.weight, tiny.model("gpt2").lm_head.weight)
    assert result.plan.last_layer is None


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "head", "top-k", "lora"])
@pytest.mark.parametrize("method", ["dpzero", "dp-sgd"])
def test_every_mode_learns_on_its_default_rates_and_clip(folder, tmp_path, method, mode):
    settings = {"method": method, "model.tune": mode, "model.save": False}
    settings |= {"privacy.epsilon": 8, "privacy.insecure_noise_seed": 0}
    settings |= {"train": {"steps": 20, "batch_size": 64, "pad": True, "micro_batch": 128}}
    result = finetune(reviews.config(folder, settings, "gpt2"), tmp_path)
    assert result.test["auc"] > result.test_untrained["auc"] + 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("roberta", "head"),
        ("bert", "lora"),
        ("distilbert", "top-k"),
        ("gpt2", "head"),
        ("llama", "full"),
    ],
)
def test_a_classifier_loads_with_its_class_names(folder, tmp_path, family, mode):
    result = finetune(reviews.config(folder, {"model.tune": mode}, family, "classifier"), tmp_path)
    saved = tmp_path / result.model.folder
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
    tokenizer, total = transformers.AutoTokenizer.from_pretrained(saved), 0.0
    for text, label in reviews.rows(40, seed=1):
        logits = model(tokenizer(text, return_tensors="pt").input_ids).logits[0]
        total -= logits.log_softmax(0)[model.config.label2id[label]].item()
    assert total / 40 == pytest.approx(result.test["log_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dpzero", "privacy.epsilon": 8, "train.steps": 40, "train.batch_size": 200},
        {"method": "dp-sgd", "privacy.epsilon": 8, "model.tune": "head", "train.batch_size": 200},
        {"method": "mezo", "model.tune": "top-k", "train.directions": 2, "train.rate": 80},
        {"method": "mezo", "model.tune": "full", "train.learning_rate": 1e-3},
        {"method": "mezo", "model.tune": "full", "train.rate": 200, "model.precision": "bf16"},
        {"method": "sgd", "train.rate": 100},
    ],
    ids=["dpzero", "dp-sgd", "top-k", "plain-rate", "bf16", "sgd"],
)
def test_every_method_learns(folder, tmp_path, settings):
    fixed = {"train.steps": 40, "model.save": False, "privacy.insecure_noise_seed": 0}
    result = finetune(reviews.config(folder, fixed | settings, "gpt2"), tmp_path)
    assert result.test["log_loss"] < 0.9 * result.test_untrained["log_loss"]


def test_next_token_loss_is_the_models_own_and_falls(folder, tmp_path):
    settings = {"method": "sgd", "train.steps": 20, "train.rate": 200}
    result = finetune(reviews.config(folder, settings, "gpt2", "next-token"), tmp_path)
    model, tokenizer, total, count = tiny.model("gpt2"), tiny.tokenizer(False), 0.0, 0
    for text, _ in reviews.rows(40, seed=1):
        ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
        total += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    assert result.test_untrained["log_loss"] == pytest.approx(total / count, rel=1e-4)
    assert result.test["perplexity"] < 0.5 * result.test_untrained["perplexity"]


@pytest.mark.slow
@pytest.mark.parametrize(("megabytes", "passes"), [(0, 2), (10, 1)])
def test_a_frozen_prefix_runs_once_a_step_or_once_in_all(folder, megabytes, passes):
    settings = {"model.tune": "top-k", "model.cache_megabytes": megabytes, "train.directions": 3}
    config = reviews.config(folder, settings)
    trainer, seen = Trainer(config, read_corpus(config)), []
    optimiser = trainer.create_optimiser(
        derive_hyperparameters(config, len(trainer.corpus.train)), SecretRandom()
    )
    lowest = find_blocks(trainer.model.module)[0].attention
    lowest.register_forward_hook(lambda module, args, output: seen.append(1))
    for step in range(2):
        optimiser.apply(step, optimiser.release(step, list(range(10))))
    runs = sum(seen)
    assert runs == len(list(trainer.trainable.fixed_passes("train", range(10)))) * passes


def test_cached_states_serve_another_run_but_not_another_prompt(folder, tmp_path):
    fixed = {"model.cache_dir": str(tmp_path / "cache"), "method": "mezo", "model.save": False}
    phases, scores = [], []
    for number, more in enumerate([{}, {}, {"prompt.template": "{text} is {mask}"}]):
        seen = set()
        config = reviews.config(folder, fixed | more)
        result = finetune(config, tmp_path / str(number), report=lambda p, s=seen: s.add(p.phase))
        phases.append("running the frozen model" in seen)
        scores.append(result.test)
    assert phases == [True, False, True]
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "head", "top-k", "lora"])
@pytest.mark.parametrize("method", ["dpzero", "dp-sgd"])
def test_a_gpu_run_matches_the_cpu(folder, tmp_path, mode, method):
    fixed = {"method": method, "model.tune": mode, "privacy.insecure_noise_seed": 0}
    cpu, gpu = (
        finetune(reviews.config(folder, fixed | {"device": device}), tmp_path / device).test
        for device in ("cpu", "cuda")
    )
    assert gpu["log_loss"] == pytest.approx(cpu["log_loss"], rel=0.02)


@pytest.mark.slow
def test_a_real_model_improves_on_sst2(tmp_path):
    root, name = require_data("sst2"), "distilbert/distilgpt2"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    data = {
        "dataset": "sst2",
        "root": str(root),
        "shots": 32,
        "validation_rows": 0,
        "test_rows": 80,
    }
    tree = {"model": {"name": name, "save": False}, "data": data, "train": {"steps": 30}}
    result = finetune(
        build_finetune(tree, {"privacy": {"epsilon": 20, "insecure_noise_seed": 0}}), tmp_path
    )
    assert result.test["log_loss"] < result.test_untrained["log_loss"]
    assert result.test["accuracy"] > 0.6


@pytest.mark.parametrize(("family", "task"), [("roberta", "prompt"), ("gpt2", "next-token")])
def test_scoring_spends_nothing_on_padding_and_gives_the_padded_outputs(tmp_path, family, task):
    config = reviews.config(tmp_path, {"method": "dp-sgd", "train.pad": True}, family, task)
    trainer = Trainer(config, read_corpus(config))
    model, examples, lengths = trainer.model, trainer.splits["test"], []
    with torch.no_grad():
        batch = model.batch(examples)
        padded = model.classify(batch)[0] if task == "prompt" else model.losses(batch)[:, None]
    embeddings = model.module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert torch.allclose(trainer.trainable.outputs("test"), padded, atol=1e-4)
    assert max(lengths) == max(len(e.tokens) for e in examples) < model.processor.max_tokens
