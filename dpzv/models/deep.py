"""An encoder whose backbone is tuned: the backbone, then one linear layer."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from dpzv.models.backbones import Backbone
from dpzv.models.encoders import LinearEncoder
from dpzv.models.prefix import cached

# How far pure noise may move a backbone's tuned weights in a run, relative to their size.
# At these, it moves a pretrained model's output by about a tenth of its spread between rows.
_PRETRAINED_RATES = {"full": 0.03, "top-k": 0.1, "lora": 1.0}
_UNTRAINED_RATE = 0.5
_EDGES_RATE = 0.02  # the start of "cnn" is worth keeping, as pretrained weights are


@dataclass(frozen=True)
class BackboneOptions:
    """How a client spends its time and memory on a backbone. The server need not know."""

    directions: int = 1  # of a step's K, those that perturb the backbone too
    rate: float | None = None
    recompute: bool = False  # first order: a second pass in micro-batches, and no kept graph
    cache: bool = False
    cache_dir: Path | None = None


class DeepEncoder(nn.Module):
    """[rows, inputs] to [rows, width]. A row is the backbone's sample, then any other features.

    After `with_prefixes`, a row is the bytes of those, then the bytes of its frozen prefix.
    """

    def __init__(
        self, backbone: Backbone, inputs: int, width: int, options: BackboneOptions
    ) -> None:
        super().__init__()
        self.backbone, self.options = backbone, options
        self.top = LinearEncoder(backbone.width + inputs - backbone.inputs, width)
        self.top.to(backbone.device)
        relative = options.rate or _default_learning_rate(backbone)
        self.learning_rate = relative * _weight_rms(backbone)
        self.gain = 1.0  # of the backbone's two-point differences, beside those of `top`
        self._packed: tuple[Tensor, Tensor] | None = None  # like a row, and like its prefix

    def forward(self, rows: Tensor) -> Tensor:
        outputs: Tensor = self.top(self.features(rows))
        return outputs

    def features(self, rows: Tensor) -> Tensor:
        """What enters `top`. Unless a graph is being kept, rows pass in micro-batches."""
        if torch.is_grad_enabled():
            return self._features(rows)
        features = rows.new_empty((len(rows), self.top.linear.in_features), dtype=torch.float32)
        for part in self.backbone.micro_batches(len(rows)):
            features[part] = self._features(rows[part])
        return features

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The samples, their cached prefixes if there are any, and the other features."""
        states = None
        if self._packed is not None:
            row, prefix = self._packed
            states = _from_bytes(rows[:, row.nbytes :], prefix)
            rows = _from_bytes(rows[:, : row.nbytes], row)
        return rows[:, : self.backbone.inputs], states, rows[:, self.backbone.inputs :].float()

    def with_prefixes(self, rows: Tensor) -> Tensor:
        """The rows with the output of the frozen blocks, if that is to be cached."""
        backbone = self.backbone
        if not self.options.cache or backbone.settings.tune != "top-k":
            return rows

        def prefixes(part: slice) -> Tensor:
            states = backbone.prefix(rows[part, : backbone.inputs].to(backbone.device))
            assert states is not None
            return states

        def compute() -> Tensor:
            packed = torch.empty((len(rows), row.nbytes + prefix.nbytes), dtype=torch.uint8)
            for part in backbone.micro_batches(len(rows)):
                packed[part, : row.nbytes] = _as_bytes(rows[part])
                packed[part, row.nbytes :] = _as_bytes(prefixes(part))
            return packed

        self._packed = row, prefix = rows[0].clone(), prefixes(slice(1))[0]
        start = backbone.fingerprint.value
        key = "prefixes", start, str(backbone.settings.top_k), rows.numpy().tobytes()
        # The cache holds bytes, and under autocast a CPU and a GPU give states of different types.
        dtype = [str(prefix.dtype)] if backbone.settings.precision == "bf16" else []
        return cached(self.options.cache_dir, [*key, *dtype], compute)

    def _features(self, rows: Tensor) -> Tensor:
        samples, states, others = self.split(rows)
        return torch.cat([self.backbone(samples, states), others], dim=1)


def tuned_state(encoder: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds. A backbone's frozen weights are loaded from their own files."""
    if not isinstance(encoder, DeepEncoder):
        return encoder.state_dict()
    return {name: w.detach() for name, w in encoder.named_parameters() if w.requires_grad}


def _default_learning_rate(backbone: Backbone) -> float:
    settings = backbone.settings
    if settings.encoder == "cnn" and not settings.random_start:
        return _EDGES_RATE
    if not settings.pretrained:
        return _UNTRAINED_RATE
    rate = _PRETRAINED_RATES[settings.tune]
    # Frozen statistics do not follow the weights below them, so a shift grows layer by layer.
    if settings.tune == "full" and any(isinstance(m, nn.BatchNorm2d) for m in backbone.modules()):
        rate /= 10
    # A true gradient's steps add up, where those along random directions mostly cancel.
    return rate / 10 if settings.backpropagated else rate


def _weight_rms(backbone: Backbone) -> float:
    """The root mean square of the tuned matrices."""
    matrices = [w.detach() for w in backbone.parameters() if w.requires_grad and w.ndim > 1]
    parts = (part for matrix in matrices for part in matrix.view(-1).split(2**18))
    squares = sum(float(part.float().square().sum()) for part in parts)
    return math.sqrt(squares / sum(matrix.numel() for matrix in matrices))


def _as_bytes(values: Tensor) -> Tensor:
    return values.flatten(1).contiguous().view(torch.uint8)


def _from_bytes(octets: Tensor, like: Tensor) -> Tensor:
    return octets.flatten().clone().view(like.dtype).view(-1, *like.shape)
