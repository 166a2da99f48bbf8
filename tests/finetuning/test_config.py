"""Configs, good and bad."""

import tomllib

import pytest
import reviews
from federations import REPOSITORY

from dpzv.config.loading import flatten, is_finetune, load_config
from dpzv.errors import InputError
from dpzv.finetuning.config import load_finetune
from dpzv.finetuning.running import finetune


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt.label_words.good": "very fine"}, r"label_words.good: 'very fine' is 2 tokens"),
        ({"prompt.label_words.good": "zzz"}, "'zzz' is not in the model's vocabulary"),
        ({"prompt.label_words.good": "terrible"}, "also the word of class 'bad'"),
        ({"prompt.template": "{text} It was"}, r"must hold \{mask\} once"),
        ({"prompt.template": "{text {mask}"}, "prompt.template"),
        ({"prompt.template": "{txet} {mask}"}, "no column 'txet'. Did you mean 'text'"),
        ({"prompt.template": "{label} {mask}"}, "cannot also be read as text"),
        ({"model.max_tokens": 5}, "leaves the text none"),
        ({"model.max_tokens": 500}, "from 4 to 24"),
        ({"data.shots": 500}, "class 'bad' has only"),
        ({"data.test": "absent.csv"}, "data.test: .* does not exist"),
        ({"task": "next-token"}, "needs a causal one"),
        ({"model.name": "./absent"}, "does not exist"),
        ({"model.tie_embeddings": True}, "tie_embeddings cannot be true"),
        ({"method": "dp-sgd", "model.precision": "bf16"}, "round away in bf16"),
        ({"train.lr": 3}, "Did you mean 'train.learning_rate'"),
        ({"prompt.label_words": {"0": "flat", "1": "fine"}}, "^file .* not one of the classes"),
    ],
)
def test_bad_input_is_refused_by_name_before_anything_is_spent(folder, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        finetune(reviews.config(folder, change), tmp_path)
    assert not list(tmp_path.rglob("ledger*"))


def test_a_config_for_another_command_is_named_as_such():
    with pytest.raises(InputError, match="is for `dpzv finetune`"):
        load_config(REPOSITORY / "configs" / "sst2-dpzero.toml")
    with pytest.raises(InputError, match="is for `dpzv simulate`"):
        load_finetune(REPOSITORY / "configs" / "mnist.toml")


def test_the_shipped_configs_load_and_the_manual_has_every_key():
    paths = (REPOSITORY / "configs").glob("*.toml")
    ours = [path for path in paths if is_finetune(tomllib.loads(path.read_text()))]
    loaded = {path.name: load_finetune(path) for path in ours}
    assert {"sst2-dpzero.toml", "sst2-dp-sgd.toml"} <= loaded.keys()
    manual = (REPOSITORY / "docs" / "finetuning.md").read_text()
    keys = flatten(loaded["sst2-dpzero.toml"].model_dump(exclude={"prompt": {"label_words"}}))
    assert [key for key in keys if f"`{key}`" not in manual] == []
