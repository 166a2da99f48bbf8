"""Models with random weights, and rows of made-up words: a benchmark that downloads nothing."""

import random
from dataclasses import dataclass
from pathlib import Path

from dpzv.data.tables import write_csv
from dpzv.models.custom import seeded
from dpzv.models.pretrained import import_extra

_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}


@dataclass(frozen=True)
class Sizes:
    """The defaults are DistilBERT's, and but for the vocabulary DistilGPT2's."""

    width: int = 768
    layers: int = 6
    heads: int = 12
    vocabulary: int = 30_522
    tokens: int = 128
    rows: int = 64  # of a zeroth-order step
    clipped_rows: int = 24  # of a step of DP-SGD
    image_encoder: str = "resnet18"
    image_side: int = 224
    epochs: int = 10  # of the five-process run


def write_model(folder: Path, family: str, sizes: Sizes) -> Path:
    """`family` is "distilbert" or "gpt2". The folder gets a tokenizer of whole words too."""
    transformers, tokenizers = import_extra("transformers"), import_extra("tokenizers")
    words = [*_SPECIAL.values(), *_words(sizes)]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=sizes.tokens, **_SPECIAL
    ).save_pretrained(folder)
    causal = family == "gpt2"
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        vocab_size=sizes.vocabulary,
        **({"bos_token_id": 2, "eos_token_id": 2} if causal else {"hidden_dim": 4 * sizes.width}),
    )
    with seeded(0):
        kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        kind.from_config(config).save_pretrained(folder)
    return folder


def write_texts(path: Path, count: int, sizes: Sizes) -> Path:
    """A table with the columns `text` and `label`. Every text nearly fills `sizes.tokens`."""
    draw, words = random.Random(0), _words(sizes)
    texts = (" ".join(draw.choices(words, k=sizes.tokens - 2)) for _ in range(count))
    write_csv(path, ["text", "label"], ((text, draw.choice("ab")) for text in texts))
    return path


def _words(sizes: Sizes) -> list[str]:
    return [f"w{index}" for index in range(sizes.vocabulary - len(_SPECIAL))]
