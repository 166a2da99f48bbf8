"""Tiny float64 models, batches for them, and per-row gradients from plain autograd."""

from functools import cache

import torch
import transformers
from torch.nn import functional

from dpzv.finetuning.gradients import PrivateGradient
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom

VOCABULARY, PAD, WIDTH = 41, 1, 32
_BERT = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 40,
}
CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
FAMILIES = {
    "gpt2": (CAUSAL, {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 40}),
    "roberta": (MASKED, _BERT),
    "bert": (MASKED, _BERT),
    "distilbert": (MASKED, {"dim": WIDTH, "n_layers": 1, "n_heads": 2, "hidden_dim": 48}),
    "albert": (MASKED, _BERT | {"embedding_size": 24}),  # every block shares its weights
    "llama": (CAUSAL, _BERT),
    "gemma": (CAUSAL, _BERT | {"num_key_value_heads": 1, "head_dim": 16}),
    "opt": (CAUSAL, _BERT | {"ffn_dim": 48, "word_embed_proj_dim": 24}),
    "gpt_neo": (
        CAUSAL,
        {"hidden_size": WIDTH, "num_layers": 2, "num_heads": 2, "max_position_embeddings": 40}
        | {"attention_types": [[["global", "local"], 1]]},
    ),
    "gpt_neox": (CAUSAL, _BERT),
}


def build(family, tied=True, head=None):
    usual_head, sizes = FAMILIES[family]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **tokens, **sizes)
    return randomised(getattr(transformers, head or usual_head).from_config(config))


unchanged = cache(build)  # for tests that only read the model


def randomised(model):
    """Biases and LoRA's B start at zero, which would hide terms."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.double().parameters():
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def batch(lengths, seed=0, distinct=VOCABULARY):
    """(tokens, mask, targets), right-padded. About half of a row's positions carry a loss."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor(lengths)
    shape = len(lengths), int(lengths.max())
    mask = torch.arange(shape[1]) < lengths[:, None]
    tokens, targets = torch.randint(distinct, (2, *shape), generator=generator)
    scored = mask & (torch.rand(shape, generator=generator) < 0.5)
    scored[torch.arange(len(lengths)), lengths - 1] = True
    return tokens.masked_fill(~mask, PAD), mask.long(), targets.masked_fill(~scored, -100)


def take(rows, part):
    """Some of a batch's rows, without the padding that only others needed."""
    longest = int(rows[1][part].sum(dim=1).max())
    return tuple(tensor[part, :longest] for tensor in rows)


def losses(model, rows):
    tokens, mask, targets = rows
    logits = model(input_ids=tokens, attention_mask=mask).logits
    if logits.dim() == 2:
        return functional.cross_entropy(logits, tokens[:, 0] % 2, reduction="none")
    each = functional.cross_entropy(logits.mT, targets, reduction="none")
    return each.sum(dim=1) / (targets >= 0).sum(dim=1)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def gradient(model, loss):
    weights = list(trainable(model).values())
    parts = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def autograd_rows(model, rows):
    """[rows, parameters], with each row run alone and unpadded."""
    alone = (take(rows, [row]) for row in range(len(rows[0])))
    return torch.stack([gradient(model, losses(model, row)) for row in alone])


def clipped_sum(gradients, clip):
    return (gradients * (clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).sum(dim=0)


def release(model, micro_batches, clip, clipping="ghost", multiplier=0.0, divisor=1.0):
    mechanism = GaussianMechanism(Noise(clip=clip, multiplier=multiplier), SecretRandom(0))
    PrivateGradient(model, clipping, mechanism).release(micro_batches, divisor)
    return torch.cat([weight.grad.flatten() for weight in trainable(model).values()])


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())
