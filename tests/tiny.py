"""Tiny language models and a word-level tokenizer, built from a config."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

GOOD = ["fine", "lovely", "superb", "warm", "clever"]
BAD = ["dull", "awful", "flat", "cold", "silly"]
PLAIN = ["the", "film", "plot", "cast", "is", "and", "a", "It", "was", "very", "not", ".", "?", ","]
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "great", "terrible", *GOOD, *BAD, *PLAIN]
POSITIONS = 24


def tokenizer(masked=True):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "eos_token": "</s>", "bos_token": "<s>"}
    if masked:
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
        special |= {"mask_token": "<mask>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=POSITIONS, **special
    )


def model(family="roberta", width=16, layers=3):
    """A masked model for the BERT-like families, and a causal one for the others."""
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": POSITIONS + 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.2}
    if family == "distilbert":
        sizes |= {"hidden_dim": 2 * width, "pad_token_id": 1}
    elif family != "gpt2":
        sizes |= {"intermediate_size": 2 * width, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **sizes)
    masked = "bert" in family
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind.from_config(config).eval()


def save(folder, family="roberta", **sizes):
    model(family, **sizes).save_pretrained(folder)
    tokenizer("bert" in family).save_pretrained(folder)
    return folder
