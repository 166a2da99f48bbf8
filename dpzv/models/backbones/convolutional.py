"""A small convolutional network, and torchvision's ResNets."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.models.backbones.base import PRETRAINED_SIZE, Backbone, ImageTransform, Settings, resized
from dpzv.text import cause

_WEIGHTS_FILE = "model.safetensors"
_CHANNELS = (3, 16, 32, 64)
_POOLED = (2, 4)
_ANGLES = 8
_RANDOM_SHARE = 0.3


class Convolutional(Backbone):
    """Pretrained batch statistics are frozen. Without any, group norm stands in."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], role: str) -> None:
        super().__init__(settings, shape)
        usual = PRETRAINED_SIZE if settings.pretrained else None
        self._transform = ImageTransform(shape, resized(shape, settings.image_size or usual))
        self.default_micro_batch = self._transform.default_micro_batch
        self._centred = settings.encoder == "cnn" and not settings.random_start
        if settings.encoder == "cnn":
            self.network = nn.Sequential(*map(_block, _CHANNELS, _CHANNELS[1:]))
            if not settings.random_start:
                _start_at_edges([part for part in self.modules() if isinstance(part, nn.Conv2d)])
            self._stem, self._blocks = [], list(self.network)
            # So few channels tell little without knowing roughly where.
            self._pooled = _POOLED
        else:
            self.network = _resnet(settings.encoder, settings.pretrained, role)
            layers = list(self.network.children())
            self._stem = layers[:4]
            self._blocks = [block for stage in layers[4:8] for block in stage.children()]
            self._pooled = 1, 1

    def encode(self, samples: Tensor) -> Tensor:
        return self._pool(_apply([*self._stem, *self._blocks], self._images(samples)))

    def encode_lower(self, samples: Tensor) -> Tensor:
        return _apply([*self._stem, *self._blocks[: -self.settings.top_k]], self._images(samples))

    def encode_upper(self, samples: Tensor, states: Tensor) -> Tensor:
        states = states.contiguous(memory_format=torch.channels_last)
        return self._pool(_apply(self._blocks[-self.settings.top_k :], states))

    def examples(self) -> Tensor:
        return self._transform.examples()

    def truncate(self, blocks: int) -> int:
        had, dropped = len(self._blocks), self._blocks[blocks:]
        for parent in list(self.network.modules()):
            for name, child in list(parent.named_children()):
                if child in dropped:
                    delattr(parent, name)
        del self._blocks[blocks:]
        return had

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def describe(self) -> str:
        return f"{super().describe()} {self._transform.describe()}"

    def _images(self, samples: Tensor) -> Tensor:
        return self._transform(samples).contiguous(memory_format=torch.channels_last)

    def _pool(self, maps: Tensor) -> Tensor:
        cells = nn.functional.adaptive_avg_pool2d(maps.float(), self._pooled)
        # A channel's mean is much the same in all images, and would use up the clip norm. But a
        # small map has little else.
        if self._centred and maps[0, 0].numel() >= math.prod(_POOLED):
            cells = cells - cells.mean((2, 3), keepdim=True)
        return cells.flatten(1)


def _apply(layers: Sequence[nn.Module], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride=1 if inputs == 3 else 2, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.GELU())


@torch.no_grad()
def _start_at_edges(layers: Sequence[nn.Conv2d]) -> None:
    """Sobel filters at eight angles, then blurs, each beside some of its random start.

    Private training moves so many weights little, so the start must be useful as it is.
    """
    first, *later = layers
    smooth, slope = torch.tensor([1.0, 2.0, 1.0]), torch.tensor([-1.0, 0.0, 1.0])
    across = torch.outer(smooth, slope)
    first.weight -= first.weight.mean((2, 3), keepdim=True)
    for unit in range(_ANGLES):
        angle = 2 * math.pi * unit / _ANGLES
        first.weight[unit] = (math.cos(angle) * across + math.sin(angle) * across.T) / 8
    for layer in later:
        units = torch.arange(layer.out_channels)
        layer.weight *= _RANDOM_SHARE
        layer.weight[units, units % layer.in_channels] += torch.outer(smooth, smooth) / 16
    for layer in layers:
        assert layer.bias is not None
        layer.bias.zero_()
        layer.padding_mode = "replicate"  # zeros would make the border an edge


def _resnet(name: str, pretrained: str | None, role: str) -> nn.Module:
    from safetensors import SafetensorError
    from safetensors.torch import load_file
    from torchvision.models import get_model

    network: nn.Module
    if pretrained is None:
        network = get_model(name, norm_layer=partial(nn.GroupNorm, 16))
        del network.fc
        return network
    with torch.device("meta"):  # so that the weights are in memory once
        network = get_model(name)
    del network.fc
    try:
        stored = load_file(_weights_file(pretrained, role))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{role}: cannot read the weights of {pretrained!r}: {error}") from error
    wanted = network.state_dict()
    for key, like in wanted.items():
        if key.endswith("num_batches_tracked"):
            stored[key] = torch.tensor(0)
        if key not in stored or stored[key].shape != like.shape:
            raise InputError(
                f"{role}: {pretrained!r} is not a {name} as torchvision and timm lay it out: it "
                f"has no {key} of shape {list(like.shape)}. A transformers model needs encoder = "
                '"vision".'
            )
    for key in (key for key in stored if key not in wanted and not key.startswith("fc.")):
        raise InputError(f"{role}: {pretrained!r} is larger than a {name}: it also has {key!r}")
    network.load_state_dict({k: stored[k].to(w.dtype) for k, w in wanted.items()}, assign=True)
    return network


def _weights_file(pretrained: str, role: str) -> Path:
    if os.path.isabs(pretrained) or os.path.exists(pretrained):
        path = Path(pretrained)
        return path / _WEIGHTS_FILE if path.is_dir() else path
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(pretrained, _WEIGHTS_FILE))
    except Exception as error:
        raise InputError(
            f"{role}: cannot load {pretrained!r}. It must be a Hugging Face model's name, or a "
            f"folder, with a {_WEIGHTS_FILE}. ({cause(error)})"
        ) from error
