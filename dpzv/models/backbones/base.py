"""What every backbone does: raw samples in, one pooled vector a row out.

Those for images share one transform of their pixels.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpzv.errors import InputError
from dpzv.models.fingerprint import Fingerprint
from dpzv.models.pretrained import Precision, autocast, set_precision
from dpzv.models.tuning import Mode, tune

log = logging.getLogger("dpzv.backbone")

PRETRAINED_SIZE = 224
_PIXELS_A_PASS = 2**18
_GPU_ROWS = 8  # times the rows of a pass on a CPU
_PROGRESS_SECONDS = 30.0


@dataclass(frozen=True)
class Settings:
    """The config's keys of the same names."""

    encoder: str
    pretrained: str | None = None
    blocks: int | None = None
    tune: Mode = "head"
    top_k: int = 1
    lora_rank: int = 8
    precision: Precision = "fp32"
    image_size: int | None = None
    micro_batch: int | None = None
    backpropagated: bool = False  # then tuned weights stay float32, as an optimiser needs
    random_start: bool = False  # of "cnn", as in the runs of version 0.1.0

    @property
    def weight_precision(self) -> Precision:
        """The precision in which the matrices are loaded."""
        return "fp32" if self.backpropagated and self.tune == "full" else self.precision


class Backbone(nn.Module, ABC):
    """Samples are [rows, inputs]: a row's pixels or tokens, flat. It is never in training mode."""

    network: nn.Module
    default_micro_batch: int  # rows that keep a CPU busy in little memory

    def __init__(self, settings: Settings, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.settings, self.shape, self.inputs = settings, shape, math.prod(shape)
        self.width = self.micro_batch = 0
        self.device = torch.device("cpu")
        self.fingerprint = Fingerprint("", "")

    @abstractmethod
    def encode(self, samples: Tensor) -> Tensor:
        """[rows, width]."""

    @abstractmethod
    def encode_lower(self, samples: Tensor) -> Tensor:
        """What enters the last `top_k` blocks, rows first."""

    @abstractmethod
    def encode_upper(self, samples: Tensor, states: Tensor) -> Tensor:
        """The rest of `encode`."""

    @abstractmethod
    def examples(self) -> Tensor:
        """Three unlike samples, from torch's generator."""

    @abstractmethod
    def truncate(self, blocks: int) -> int:
        """Drop all but the first `blocks`, and return how many there were."""

    def blocks(self) -> Sequence[nn.Module] | None:
        """None leaves it to `find_blocks`."""
        return None

    def describe(self) -> str:
        """All but the weights that the output depends on. Stored fingerprints hash this text."""
        return f"{self.shape} {self.settings.precision}"

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off and batch statistics frozen, so passes differ by the weights alone."""
        return super().train(False)

    def forward(self, samples: Tensor, states: Tensor | None = None) -> Tensor:
        """[rows, width] in float32, each row standardised on its own. `states` are `prefix`'s."""
        with autocast(self.device, self.settings.precision):
            pooled = self.encode(samples) if states is None else self.encode_upper(samples, states)
        return functional.layer_norm(pooled.float(), pooled.shape[1:])

    @torch.no_grad()
    def prefix(self, samples: Tensor) -> Tensor | None:
        """The frozen blocks' output, if there are such blocks below tuned ones."""
        if self.settings.tune != "top-k":
            return None
        with autocast(self.device, self.settings.precision):
            return self.encode_lower(samples)

    def micro_batches(self, rows: int) -> Iterator[slice]:
        """Micro-batches. Their sizes depend on the count of rows alone."""
        due = time.monotonic() + _PROGRESS_SECONDS
        for first in range(0, rows, self.micro_batch):
            yield slice(first, first + self.micro_batch)
            if time.monotonic() > due:
                log.info("%s is at row %s of %s", self.settings.encoder, f"{first:,}", f"{rows:,}")
                due = time.monotonic() + _PROGRESS_SECONDS

    def prepare(self, device: torch.device) -> None:
        settings = self.settings
        if settings.blocks and (had := self.truncate(settings.blocks)) < settings.blocks:
            raise InputError(f"blocks is {settings.blocks}, but the model has only {had}")
        set_precision(self.network, settings.weight_precision)
        self.fingerprint = Fingerprint.of(self.network).extended(self.describe()).hashed()
        tune(self.network, settings.tune, settings.top_k, settings.lora_rank, self.blocks())
        for weight in self.parameters():
            if weight.requires_grad and settings.backpropagated:
                weight.data = weight.data.float()
        self.device = device
        self.to(device).eval()
        usual = max(self.default_micro_batch, 1) * (1 if device.type == "cpu" else _GPU_ROWS)
        self.micro_batch = settings.micro_batch or usual
        self.width = self._check(self.examples().to(device))

    @torch.no_grad()
    def _check(self, examples: Tensor) -> int:
        """Change one row of two, and see whether the other's output moves. Returns the width."""
        try:
            both, first, second = (self(examples[rows]) for rows in ([0, 1], [0, 2], [2, 1]))
        except Exception as error:
            raise InputError(
                f"the model failed on samples of shape {list(self.shape)}: {error!r:.300}. Check "
                "that it suits this `encoder`, and check `max_tokens` or `image_size`."
            ) from error
        if not (_same(both[0], first[0]) and _same(both[1], second[1])):
            raise InputError(
                "the model mixes rows, or is random: one row's output changed when another row "
                "did, which would void the privacy guarantee. Choose another model."
            )
        if self.settings.tune == "top-k":
            self._check_split(examples[:2], both)
        return int(both.shape[1])

    def _check_split(self, samples: Tensor, expected: Tensor) -> None:
        refusal = InputError('this model cannot be cut into blocks. Set tune to "lora" or "full".')
        try:
            found = self(samples, self.prefix(samples))
        except Exception as error:
            raise refusal from error
        if not _same(found, expected):
            raise refusal


def _same(left: Tensor, right: Tensor) -> bool:
    return torch.allclose(left, right, rtol=1e-6, atol=1e-6)


@dataclass(frozen=True)
class ImageTransform:
    shape: tuple[int, ...]  # channels, height and width, as held
    size: tuple[int, ...]  # height and width, as the model gets them
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __call__(self, samples: Tensor) -> Tensor:
        """[rows, inputs] from 0 to 255, to [rows, 3, height, width]. Grey fills all channels."""
        images = samples.reshape(-1, *self.shape) / 255
        mean, std = (images.new_tensor(part).view(-1, 1, 1) for part in (self.mean, self.std))
        images = (images - mean) / std
        if self.size != self.shape[1:]:
            shrinks = self.size[1] < self.shape[2]
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=shrinks)
        return images

    @property
    def default_micro_batch(self) -> int:
        return min(_PIXELS_A_PASS // (self.size[0] * self.size[1]), 256)

    def describe(self) -> str:
        """Stored fingerprints hash this text, so it stays whatever the class is called."""
        scaling = f"mean={self.mean}, spread={self.std}"
        return f"Pixels(shape={self.shape}, size={self.size}, {scaling})"

    def examples(self) -> Tensor:
        noise = torch.randint(256, (3, *self.shape), dtype=torch.uint8).flatten(1)
        return noise // torch.tensor([[1], [2], [8]], dtype=torch.uint8)


def resized(shape: tuple[int, ...], longer: int | None, multiple: int = 1) -> tuple[int, ...]:
    """The height and width with the longer of them at `longer`, in whole patches."""
    factor = (longer or max(shape[1:])) / max(shape[1:])
    return tuple(max(round(side * factor / multiple), 1) * multiple for side in shape[1:])
