"""Whole runs of `sgd` and `dp-sgd`, seen through the model that they save."""

import math

import pytest
import reviews
import torch
import transformers

from dpzv.finetuning.config import build_finetune
from dpzv.finetuning.plan import SinglePlan
from dpzv.finetuning.running import finetune
from dpzv.runs.process import Interrupted

KINDS = {"roberta": transformers.AutoModelForMaskedLM, "gpt2": transformers.AutoModelForCausalLM}
PLAIN = {"train.learning_rate": 0.01, "privacy.insecure_noise_seed": 0}
NOISELESS = PLAIN | {"method": "dp-sgd", "privacy.epsilon": math.inf, "privacy.clip": 0.1}


def tuned(folder, out, settings, family="gpt2", task="prompt", **options):
    result = finetune(reviews.config(folder, settings, family, task), out, **options)
    return KINDS[family].from_pretrained(out / result.model.folder), result


def assert_same_moves(folder, one, other):
    start = transformers.AutoModelForCausalLM.from_pretrained(folder / "gpt2")
    start, one, other = (
        torch.cat([weight.flatten() for weight in model.state_dict().values()])
        for model in (start, one, other)
    )
    # Adam magnifies the rounding in gradients that are really zero, such as a key's bias.
    assert torch.dist(one, other) < 0.02 * torch.dist(start, one)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_next_token_training_equals_a_plain_loop_over_examples(folder, tmp_path, tied):
    settings = NOISELESS | {"model.tie_embeddings": tied, "train.micro_batch": 5}
    settings |= {"data.train": str(tmp_path / "lines.txt"), "data.validation_fraction": 0.0}
    texts = [text for text, _ in reviews.rows(12)]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    tree = reviews.tree(folder, "gpt2", "next-token") | {"data": {}}
    result = finetune(build_finetune(tree, settings), tmp_path / "run")
    ours = KINDS["gpt2"].from_pretrained(tmp_path / "run" / result.model.folder)

    model = KINDS["gpt2"].from_pretrained(folder / "gpt2")
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "gpt2")
    weights = list(model.parameters())
    adam = torch.optim.Adam(weights, 0.01)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        for text in texts:
            ids = tokenizer(f"{text} </s>", return_tensors="pt").input_ids
            gradients = torch.autograd.grad(model(ids, labels=ids).loss, weights)
            scale = min(1, 0.1 / float(torch.nn.utils.get_total_norm(gradients)))
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad += scale * gradient / len(texts)
        adam.step()
    assert_same_moves(folder, ours, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"privacy.clipping": "per-sample"}, {"train.pad": True}, {"train.micro_batch": 1}],
    ids=["per-sample", "padded", "one row at a time"],
)
def test_how_the_work_is_done_does_not_change_the_model(folder, tmp_path, change):
    settings = NOISELESS | {"prompt.loss": "vocabulary"}
    usual, _ = tuned(folder, tmp_path / "usual", settings)
    assert_same_moves(folder, usual, tuned(folder, tmp_path / "other", settings | change)[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_saved_model_stays_tied_or_untied_through_a_second_run(folder, tmp_path, family, tied):
    first, _ = tuned(folder, tmp_path / "a", NOISELESS | {"model.tie_embeddings": tied}, family)
    again = {"method": "sgd", "model.name": str(tmp_path / "a" / "server" / "model")}
    again["model.last_layer"] = False
    second, result = tuned(folder, tmp_path / "b", again, family)
    for model in first, second:
        inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        assert (inputs is outputs) == torch.equal(inputs, outputs) == tied
    assert result.model.tuned_weights == sum(p.numel() for p in second.parameters())


@pytest.mark.slow
def test_a_noisy_run_goes_through_empty_batches_and_an_interruption(folder, tmp_path, monkeypatch):
    settings = {"method": "dp-sgd", "train.batch_size": 1, "train.steps": 12}
    settings |= {"privacy.epsilon": 0.1, "privacy.insecure_noise_seed": 0}
    sizes, batch = [], SinglePlan.batch

    def counted(*arguments):
        sizes.append(len(rows := batch(*arguments)))
        return rows

    monkeypatch.setattr(SinglePlan, "batch", counted)

    def interrupt(progress):
        if progress.done == 5:
            raise Interrupted("a test")

    with pytest.raises(Interrupted):
        tuned(folder, tmp_path, settings, report=interrupt)
    changed = settings | {"privacy.clipping": "per-sample"}
    model, result = tuned(folder, tmp_path, changed, resume=True)
    server, (event,) = result.parties["server"], result.privacy.events
    assert server.steps + server.steps_skipped == event.count == 12
    assert server.steps >= 5
    assert min(sizes) == 0 < max(sizes)
    assert all(weight.isfinite().all() for weight in model.parameters())
