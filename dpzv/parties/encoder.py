"""A client's encoder at its start."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from dpzv.data.holding import Matrix
from dpzv.data.projection import principal_axes
from dpzv.errors import InputError
from dpzv.models.backbones import Backbone
from dpzv.models.custom import ModuleSource, build, seeded, weight_scale
from dpzv.models.deep import DeepEncoder, Effort
from dpzv.models.encoders import ENCODERS, LinearEncoder

_DEFAULT_WIDTH = 32
# Half-whitening lifts rare categories and bins, which a noisy head would otherwise never learn.
_WHITENING = 0.5


def starting(seed: int, name: str) -> AbstractContextManager[None]:
    """Inside it, new weights depend on the seed and the name alone."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return seeded(int.from_bytes(digest[:7], "little"))


@dataclass(frozen=True)
class EncoderSpec:
    client: str
    source: ModuleSource
    width: int | None
    seed: int
    tuned: tuple[Backbone, Effort] | None = None  # then it takes the place of `source`

    def build(self, features: int) -> tuple[nn.Module, int]:
        """The module at its random start, and its width."""
        width = self.width or min(features, _DEFAULT_WIDTH)
        role = f"the encoder of client {self.client!r}"
        with starting(self.seed, self.client):
            if self.tuned is not None:
                width = self.width or _DEFAULT_WIDTH
                return DeepEncoder(self.tuned[0], features, width, self.tuned[1]), width
            if isinstance(self.source, str) and self.source in ENCODERS:
                return ENCODERS[self.source](features, width), width
            module, outputs = build(self.source, features, width, role)
        if self.width not in (None, outputs):
            raise InputError(f"{role} has {outputs} outputs, but embedding_dim is {self.width}")
        return module, outputs


def initialise(encoder: nn.Module, training_rows: Matrix, pca: bool, gain: float) -> float:
    """Set the start, and return the size of weight by which updates are scaled."""
    if isinstance(encoder, DeepEncoder):
        if pca:
            with torch.no_grad():
                rows = torch.from_numpy(training_rows).to(encoder.backbone.device)
                training_rows = encoder.features(rows).cpu().numpy()
        encoder = encoder.top
    if not isinstance(encoder, LinearEncoder):
        return 2 * weight_scale(encoder)
    if pca:
        encoder.start_from(*principal_axes(training_rows, encoder.linear.out_features, _WHITENING))
    scale = float(encoder.linear.weight.detach().square().mean().sqrt())
    if not pca:
        with torch.no_grad():
            encoder.linear.weight *= gain
    return scale
