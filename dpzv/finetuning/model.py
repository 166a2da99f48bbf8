"""The Hugging Face model: loading it, and running it with logits only where a loss is taken."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.tokenisation import Batch, Example, TextProcessor
from dpzv.models.custom import seeded
from dpzv.models.fingerprint import Fingerprint
from dpzv.models.pretrained import autocast, import_extra, load_config, load_model, load_tokenizer
from dpzv.models.tuning import tune

_BAND_ENTRIES = 2**22


class LanguageModel:
    """A Hugging Face model with its text processor. Dropout is off throughout."""

    def __init__(
        self, config: FinetuneConfig, classes: tuple[str, ...], device: torch.device
    ) -> None:
        model, self.processor = load(config, classes)
        self.module, self.device = model.to(device), device
        self.output_layer = output_layer(model)
        self.task = config.chosen_task
        # The rows of the last layer that score the classes.
        self.label_rows = torch.tensor(
            self.processor.label_tokens or range(len(classes)), dtype=torch.long, device=device
        )
        self._precision = config.model.precision
        self._over_vocabulary = self.task == "prompt" and config.prompt.loss == "vocabulary"
        self._first_order = config.first_order
        # From the last layer's input to what is added to the classes' logits.
        self.offset: Callable[[Tensor], Tensor] | None = None
        self._options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
        # Of the untrained model, so that a cache or a resumed run can tell another one.
        self.fingerprint = Fingerprint.of(self.module).extended(str(self.processor.label_tokens))
        self.weight_count = sum(weight.numel() for weight in self.module.parameters())

    def batch(self, examples: Sequence[Example], tokens: int | None = None) -> Batch:
        return self.processor.collate(examples, self.device, tokens)

    def losses(self, batch: Batch) -> Tensor:
        """[rows]. Each is the mean over that row's own places, whatever the other rows hold."""
        targets = batch.targets
        if self._over_vocabulary:
            logits, targets = self.logits(batch), self.label_rows[targets]
        elif self.task == "next-token":
            logits = self.logits(batch)
        else:
            logits = self.classify(batch)[0][:, None]
        each = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (each.view_as(targets) * batch.weights).sum(1)

    def logits(self, batch: Batch) -> Tensor:
        """[rows, P, vocabulary or classes], in at least float32."""

        def keep_positions(module: Any, args: Any, output: Any) -> None:
            output["last_hidden_state"] = _at(output["last_hidden_state"], batch.positions)

        with ExitStack() as stack:
            stack.enter_context(autocast(self.device, self._precision))
            if self._precision == "bf16" and "forward" not in vars(self.output_layer):
                stack.enter_context(_replaced(self.output_layer, self._every_output))
            if self.task != "classifier":
                stack.enter_context(self.module.base_model.register_forward_hook(keep_positions))
            logits: Tensor = self.module(**batch.inputs, **self._options).logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits[:, None] if self.task == "classifier" else logits

    def classify(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The classes' logits [rows, classes], and the last layer's input [rows, width]."""
        seen = []

        def label_rows_only(states: Tensor) -> Tensor:
            seen.append(states.float())
            if self._first_order and torch.is_grad_enabled():
                outputs = self._label_outputs(seen[0])
            else:
                outputs = self._outputs(seen[0], self.label_rows)
            with autocast(self.device, "fp32"):
                return outputs if self.offset is None else outputs + self.offset(seen[0])

        with _replaced(self.output_layer, label_rows_only):
            logits = self.logits(batch)[:, 0]
        states = seen[0]
        if states.ndim == 3:
            states = (_at(states, batch.positions) if self.task == "classifier" else states)[:, 0]
        return logits, states

    @torch.no_grad()
    def require_separate_rows(self, examples: Sequence[Example]) -> None:
        """See on public rows that the model runs, and that a row ignores the rest of its batch."""
        short, *_, long = sorted(examples, key=lambda example: len(example.tokens))
        try:
            alone, beside = (self.losses(self.batch(rows))[0] for rows in ([short], [short, long]))
        except Exception as error:
            raise InputError(
                f"model.name: {type(self.module).__name__} cannot be fine-tuned for task "
                f'"{self.task}": its forward pass failed with {error!r}'
            ) from error
        slack = 0.2 if self._precision == "bf16" else 5e-3
        if not torch.allclose(alone, beside, rtol=slack, atol=slack):
            raise InputError(
                f"model.name: in {type(self.module).__name__} a row's loss depends on the other "
                "rows of its batch, or on their padding, which would void the privacy guarantee"
            )

    def _outputs(self, states: Tensor, units: Tensor) -> Tensor:
        """Some units of the last layer, in float32. bfloat16 would round a logit to about 0.1."""
        weight = functional.embedding(units, self.output_layer.weight).float()
        bias = None if self.output_layer.bias is None else self.output_layer.bias[units]
        with autocast(self.device, "fp32"):
            return functional.linear(states.float(), weight, bias)

    def _label_outputs(self, states: Tensor) -> Tensor:
        """The classes' units, by operations whose per-row gradients DP-SGD can take."""
        weight, bias = self.output_layer.weight, self.output_layer.bias
        if self.task == "classifier":
            return functional.linear(states, weight, bias)
        # Each row looks the words up itself, which spares it the product with the vocabulary.
        outputs = states @ functional.embedding(self.label_rows.expand(len(states), -1), weight).mT
        if bias is None:
            return outputs
        nothing = states.new_zeros(*states.shape[:2], 1), states.new_zeros(len(bias), 1)
        biases = functional.linear(*nothing, bias) if bias.requires_grad else bias
        return outputs + biases.index_select(-1, self.label_rows)

    def _every_output(self, states: Tensor) -> Tensor:
        """In bands, so that a vocabulary's matrix is never held in float32."""
        units = torch.arange(self.output_layer.out_features, device=self.device)
        bands = units.split(max(_BAND_ENTRIES // self.output_layer.in_features, 1))
        return torch.cat([self._outputs(states, band) for band in bands], dim=-1)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    """[rows, tokens, width] at [rows, P]."""
    return states.gather(1, positions[:, :, None].expand(-1, -1, states.shape[2]))


@contextmanager
def _replaced(module: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


_ROLE = "model.name"


def load(config: FinetuneConfig, classes: tuple[str, ...]) -> tuple[Any, TextProcessor]:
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
    processor = TextProcessor(
        config, tokenizer, masked, min(tokenizer.model_max_length, positions - offset)
    )
    with seeded(config.seed):
        if task == "classifier":
            loaded = _classifier(config, classes, tokenizer.pad_token_id)
        else:
            loaded = _language_model(
                config, "AutoModelForMaskedLM" if masked else "AutoModelForCausalLM"
            )
        _unfreeze(loaded, config)
    return loaded, processor


def output_layer(model: Any) -> nn.Linear:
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
    if tied and output_layer(model).weight is not model.get_input_embeddings().weight:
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
    last = output_layer(model).weight
    for name, weight in model.named_parameters():
        # A new hidden layer that may stay frozen should hide nothing from the last one.
        if name in missing and weight is not last and weight.ndim == 2:
            with torch.no_grad():
                nn.init.eye_(weight)
    return model


def _unfreeze(model: Any, config: FinetuneConfig) -> None:
    mode, outside = config.chosen_tune, config.chosen_task == "classifier"
    model.requires_grad_(mode == "full" or (outside and mode != "head"))
    tune(model.base_model, mode, config.model.top_k, config.model.lora_rank)
    if mode == "head" and not config.caches_states:
        output_layer(model).requires_grad_(True)
