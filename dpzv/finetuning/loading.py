"""The pretrained model at its start, with exactly the tensors that are to be tuned set free."""

from typing import Any

import torch
from torch import nn

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.examples import Encoder
from dpzv.models.custom import seeded
from dpzv.models.pretrained import import_extra, load_config, load_model, load_tokenizer
from dpzv.models.tuning import tune

_ROLE = "model.name"


def load(config: FinetuneConfig, classes: tuple[str, ...]) -> tuple[Any, Encoder]:
    """The Hugging Face model, on the CPU, and what turns rows into its inputs."""
    model, task = config.model, config.chosen_task
    described = load_config(model.name, _ROLE)
    masked = _is_masked(described, task, model.name)
    tokenizer = load_tokenizer(model.name, _ROLE)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    needed = {"prompt": "mask_token" if masked else None, "next-token": "eos_token"}.get(task)
    for token in "pad_token", needed:
        if token and getattr(tokenizer, token) is None:
            raise InputError(f"{_ROLE}: the tokenizer of {model.name!r} has no {token}")
    tokenizer.truncation_side = "right"
    # RoBERTa's positions start after its padding index.
    offset = 2 * (
        "roberta" in described.model_type or described.model_type in ("camembert", "mpnet")
    )
    positions = getattr(described, "max_position_embeddings", None) or 2**20
    encoder = Encoder(
        config, tokenizer, masked, min(tokenizer.model_max_length, positions - offset)
    )
    with seeded(config.seed):
        if task == "classifier":
            loaded = _classifier(config, classes, tokenizer.pad_token_id)
        else:
            loaded = _language_model(
                config, "AutoModelForMaskedLM" if masked else "AutoModelForCausalLM"
            )
        _set_free(loaded, config)
    return loaded, encoder


def last_layer(model: Any) -> nn.Linear:
    """The output projection, or a classifier's final layer."""
    inside = set(model.base_model.modules())
    layers = [
        part for part in model.modules() if isinstance(part, nn.Linear) and part not in inside
    ]
    found = model.get_output_embeddings() or (layers[-1] if layers else None)
    if not isinstance(found, nn.Linear):
        raise InputError(f"{_ROLE}: {type(model).__name__} does not end in a linear layer")
    return found


def untie(model: Any) -> None:
    """Give the output projection its own weights, in a way that saving and loading keep."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(id(weight))
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _is_masked(described: Any, task: str, name: str) -> bool:
    transformers = import_extra("transformers")
    masked = type(described) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    masked = masked and not getattr(described, "is_decoder", False)
    causal = type(described) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if described.is_encoder_decoder or not (masked or causal):
        raise InputError(
            f"{_ROLE}: {name!r} is a {described.model_type} model. Fine-tuning takes masked "
            "(BERT-style) and causal (GPT-style) language models."
        )
    if masked and task == "next-token":
        raise InputError(
            f"{_ROLE}: {name!r} is a masked model, and next-token training needs a causal one. "
            "To classify, set data.label."
        )
    return masked


def _language_model(config: FinetuneConfig, auto_class: str) -> Any:
    name, tied = config.model.name, config.model.tie_embeddings
    model, missing = load_model(auto_class, name, _ROLE, config.model.precision)
    if missing:
        raise InputError(
            f"{_ROLE}: {name!r} lacks weights of a language model, such as {min(missing)}. Choose "
            'another model, or task = "classifier".'
        )
    if tied and last_layer(model).weight is not model.get_input_embeddings().weight:
        raise InputError(
            f"model.tie_embeddings is true, but {name!r} has separate output weights, and tying "
            "would throw them away"
        )
    # A cached head unties at its end, so that no second copy is held while it trains.
    if tied is False or (config.chosen_tune == "head" and not config.caches_states):
        untie(model)
    return model


def _classifier(config: FinetuneConfig, classes: tuple[str, ...], pad_token: int) -> Any:
    model, missing = load_model(
        "AutoModelForSequenceClassification",
        config.model.name,
        _ROLE,
        config.model.precision,
        id2label=dict(enumerate(classes)),
        label2id={name: label for label, name in enumerate(classes)},
        pad_token_id=pad_token,
        ignore_mismatched_sizes=True,
    )
    last = last_layer(model).weight
    for name, weight in model.named_parameters():
        # A new hidden layer that may stay frozen should hide nothing from the last one.
        if name in missing and weight is not last and weight.ndim == 2:
            with torch.no_grad():
                nn.init.eye_(weight)
    return model


def _set_free(model: Any, config: FinetuneConfig) -> None:
    mode, outside = config.chosen_tune, config.chosen_task == "classifier"
    model.requires_grad_(mode == "full" or (outside and mode != "head"))
    tune(model.base_model, mode, config.model.top_k, config.model.lora_rank)
    if mode == "head" and not config.caches_states:
        last_layer(model).requires_grad_(True)
