"""Hugging Face models of text and of images."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.errors import InputError
from dpzv.models.backbones.base import PRETRAINED_SIZE, Backbone, ImageTransform, Settings, resized
from dpzv.models.prefix import SplitTransformer
from dpzv.models.pretrained import import_extra, load_model, load_tokenizer
from dpzv.models.tuning import find_blocks

PADDING = -1
_DEFAULT_TOKENS = 128
_TOKENS_A_PASS = 1024
_TEXTS_A_CALL = 128
_CHARACTERS_A_TOKEN = 32  # far more than any token has, so that the rest need not be read


def tokenise(
    name: str, columns: Sequence[Sequence[str]], max_tokens: int | None, role: str
) -> NDArray[np.int32]:
    """[rows, max_tokens]. Every row has that length and some padding, whatever the others hold.

    A model takes another path through a batch without padding, and one row could so move the
    last digits of the rest.
    """
    tokenizer = load_tokenizer(name, role)
    length = max_tokens or min(_DEFAULT_TOKENS, tokenizer.model_max_length)
    if length > tokenizer.model_max_length:
        raise InputError(
            f"{role}: max_tokens is {length}, but {name!r} takes {tokenizer.model_max_length}"
        )
    first, *rest = columns
    sides = [first, *([[" ".join(cells) for cells in zip(*rest, strict=True)]] if rest else [])]
    tokens = np.full((len(first), length), PADDING, np.int32)
    for start in range(0, len(first), _TEXTS_A_CALL):
        texts = (side[start : start + _TEXTS_A_CALL] for side in sides)
        short = ([text[: _CHARACTERS_A_TOKEN * length] for text in side] for side in texts)
        found = tokenizer(*short, truncation=True, max_length=length - 1)["input_ids"]
        for row, ids in enumerate(found, start):
            tokens[row, : len(ids) or 1] = ids or [tokenizer.eos_token_id or 0]
    return tokens


class _Transformer(Backbone):
    def __init__(self, settings: Settings, shape: tuple[int, ...], role: str, tower: str) -> None:
        super().__init__(settings, shape)
        model, missing = load_model(
            "AutoModel", str(settings.pretrained), role, settings.weight_precision
        )
        every = dict(model.named_parameters())
        model = getattr(model, tower, model)  # one half of a model such as CLIP
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        pooler = getattr(model, "pooler", None)
        if pooler is not None and list(pooler.parameters()):
            model.pooler = None
        used = {id(weight) for weight in model.parameters()}
        for key in sorted(key for key in missing if id(every.get(key)) in used):
            raise InputError(f"{role}: the files of {settings.pretrained!r} lack {key!r}")
        self.network = model
        self._accepted = inspect.signature(model.forward).parameters.keys()

    def encode_lower(self, samples: Tensor) -> Tensor:
        return self._split.prefix(lambda: self.encode(samples))

    def encode_upper(self, samples: Tensor, states: Tensor) -> Tensor:
        return self._split.rest(states, lambda: self.encode(samples))

    def truncate(self, blocks: int) -> int:
        stack = find_blocks(self.network)
        had = len(stack)
        del stack[blocks:]
        return had

    @cached_property
    def _split(self) -> SplitTransformer:
        return SplitTransformer(self.network, self.settings.top_k)

    def _states(self, options: dict[str, Any], **inputs: Tensor) -> Tensor:
        accepted = {key: value for key, value in options.items() if key in self._accepted}
        states: Tensor = self.network(**inputs, **accepted).last_hidden_state
        return states.float()


class Text(_Transformer):
    """The mean of the last states of a row's own tokens."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], role: str) -> None:
        super().__init__(settings, shape, role, "text_model")
        self.default_micro_batch = _TOKENS_A_PASS // self.inputs
        self._padding = getattr(self.network.config, "pad_token_id", None) or 0

    def encode(self, samples: Tensor) -> Tensor:
        mask = samples != PADDING
        ids = torch.where(mask, samples.long(), self._padding)
        states = self._states({"use_cache": False}, input_ids=ids, attention_mask=mask.long())
        return torch.where(mask[..., None], states, 0.0).sum(1) / mask.sum(1, keepdim=True)

    def examples(self) -> Tensor:
        tokens = torch.randint(5, 16, (3, self.inputs), dtype=torch.int32)
        lengths = torch.tensor([[self.inputs // 2], [self.inputs - 1], [3]])
        return torch.where(torch.arange(self.inputs) < lengths, tokens, PADDING)


class Vision(_Transformer):
    """The mean of the last states over the image."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], role: str) -> None:
        super().__init__(settings, shape, role, "vision_model")
        patch = getattr(self.network.config, "patch_size", 1)
        longer = settings.image_size or PRETRAINED_SIZE
        size = resized(shape, longer, patch if isinstance(patch, int) else 1)
        self._transform = ImageTransform(shape, size, **_normalisation(str(settings.pretrained)))
        self.default_micro_batch = self._transform.default_micro_batch

    def encode(self, samples: Tensor) -> Tensor:
        options = {"interpolate_pos_encoding": True}
        states = self._states(options, pixel_values=self._transform(samples))
        return states.mean((2, 3)) if states.ndim == 4 else states.mean(1)

    def examples(self) -> Tensor:
        return self._transform.examples()

    def describe(self) -> str:
        return f"{super().describe()} {self._transform.describe()}"


def _normalisation(name: str) -> dict[str, tuple[float, ...]]:
    """What the model's image processor states, if it has one."""
    try:
        processor = import_extra("transformers").ImageProcessingMixin
        stated = processor.get_image_processor_dict(name)[0]
    except OSError:
        return {}
    keys = {"mean": "image_mean", "std": "image_std"}
    return {
        ours: tuple(np.broadcast_to(stated[theirs], 3).tolist())
        for ours, theirs in keys.items()
        if stated.get(theirs) is not None
    }
