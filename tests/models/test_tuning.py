import pytest
import tiny
import torch

from dpzv.errors import InputError
from dpzv.models.fingerprint import Fingerprint
from dpzv.models.prefix import SplitTransformer, cached
from dpzv.models.pretrained import load_model, load_tokenizer
from dpzv.models.tuning import find_blocks, merge_lora, tune
from dpzv.zeroth.estimators import trainable

FAMILIES = ["roberta", "bert", "distilbert", "gpt2", "llama"]
TOKENS = torch.tensor([[0, 7, 7, 12, 2], [0, 9, 2, 1, 1]])


def logits(model):
    return model(TOKENS, attention_mask=TOKENS != 1).logits


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_the_rest_of_a_cut_model_gives_its_output_without_the_lower_blocks(family, top_k):
    model = tiny.model(family)
    whole, cut = logits(model), SplitTransformer(model, top_k)
    states = cut.prefix(lambda: logits(model))
    with torch.no_grad():
        for weight in find_blocks(model)[:-top_k].parameters():
            weight.fill_(torch.nan)
    assert torch.equal(cut.rest(states, lambda: logits(model)), whole)
    assert logits(model).isnan().all() == (top_k < 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_merged_lora_is_a_plain_model_with_the_same_output(family):
    model = tiny.model(family)
    names = set(model.state_dict())
    tune(model.base_model, "lora", lora_rank=2)
    with torch.no_grad():
        for name, weight in trainable(model.base_model).items():
            assert "lora_" in name
            weight.normal_(std=0.1)
    tuned = logits(model)
    merge_lora(model.base_model)
    assert set(model.state_dict()) == names
    assert torch.allclose(logits(model), tuned, atol=1e-4)
    assert not torch.allclose(logits(tiny.model(family)), tuned, atol=1e-2)


def test_too_many_blocks_are_refused():
    with pytest.raises(InputError, match="top_k is 4, but the model has only 3 blocks"):
        tune(tiny.model(), "top-k", 4)


def test_a_remembered_output_is_computed_once_for_each_key(tmp_path):
    calls = []

    def compute():
        calls.append(1)
        return torch.full((2,), float(len(calls)))

    keys = ["a", "b"], ["a", "b"], ["ab"], [Fingerprint.of(tiny.model()).value]
    assert [cached(tmp_path, key, compute)[0] for key in keys] == [1, 1, 2, 3]
    for path in tmp_path.glob("*.safetensors"):
        path.write_bytes(b"torn")
    assert cached(tmp_path, ["ab"], compute)[0] == 4


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    model = tiny.model()
    model.config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(InputError, match=r"the encoder: cannot load .* safetensors"):
        load_model("AutoModel", str(tmp_path), "the encoder")
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(str(tmp_path), "the encoder")
    with pytest.raises(InputError, match="does not exist"):
        load_model("AutoModel", str(tmp_path / "absent"), "the encoder")
