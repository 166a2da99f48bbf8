"""A client's encoder at its start."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from dpzv.config import Config
from dpzv.data.dataset import Matrix, PartyDataset
from dpzv.data.projection import axes_need, principal_axes
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.memory import require_memory
from dpzv.models.backbones import Backbone
from dpzv.models.custom import ModuleSource, build, weight_scale
from dpzv.models.deep import BackboneOptions, DeepEncoder, tuned_state
from dpzv.models.devices import streamed
from dpzv.models.encoders import ENCODERS, LinearEncoder
from dpzv.runs.directory import PartyFiles
from dpzv.vertical.backbones import BackboneDataset, backbone_options, starting
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.open.footprint import client_needs
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Link, Shape, batch_count
from dpzv.vertical.open.module_checks import try_encoder

_DEFAULT_WIDTH = 32
# Half-whitening lifts rare categories and bins, which a noisy head would otherwise never learn.
_WHITENING = 0.5


@dataclass(frozen=True)
class EncoderSpec:
    client: str
    source: ModuleSource
    width: int | None
    seed: int
    tuned: tuple[Backbone, BackboneOptions] | None = None  # then it takes the place of `source`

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

    def prepare(
        self, config: Config, counts: Counts, features: int, fitted: bool, device: torch.device
    ) -> tuple[nn.Module, int]:
        """`build` for a new run, which refuses what training could not do.

        It belongs before the offer, on which the server reserves its budget. `fitted` says
        whether the preprocessing was.
        """
        method = config.method or ("dpzv" if config.data.dataset else None)
        built_in = self.tuned is None and isinstance(self.source, str) and self.source in ENCODERS
        linear = built_in and self.source == "linear"
        if built_in:  # sizes first, since the weights themselves may not fit
            width = self.width or min(features, _DEFAULT_WIDTH)
            weights = (features + 1) * width if linear else features + width
        else:
            module, width = self.build(features)
            top = module.top if isinstance(module, DeepEncoder) else module
            weights = sum(weight.numel() for weight in top.parameters())
        train, steps = config.train, None
        # Left to choose, the server trains no encoder that is as wide as its input.
        kind = method_class(method or ("dpzv" if width < features else "frozen"))
        if kind.trains_encoders():
            directions = train.directions or kind.tuning.weak.directions
            usual: Shape = "shared" if kind.tuning.weak.shifts else "unit"
            shape = (train.direction_shape or usual) if linear else "dense"
            steps = kind(Link(self.client, width, directions, shape, self.seed))
        batch = math.ceil(counts.train / batch_count(counts.train, train.batch_size))
        needs = list(client_needs(config, steps, counts, batch, width, weights))
        if linear and (config.model.init == "pca" or (config.model.init is None and fitted)):
            keys = 'their number with `use` or `drop`, set model.init = "random"'
            needs.append(axes_need(features, keys))
        require_memory(f"client {self.client!r}", needs, device)
        if built_in:
            return self.build(features)
        if self.tuned is None:
            try_encoder(module, features, method, device, self.client)
        return module, width


def encoder_spec(config: Config, supplied: InMemoryInputs, dataset: PartyDataset) -> EncoderSpec:
    name, tuned = dataset.party, None
    if isinstance(dataset, BackboneDataset) and dataset.tuned:
        if name in supplied.modules:
            raise InputError(f'modules: client {name!r} takes a module only with tune = "head"')
        tuned = dataset.backbone, backbone_options(config, name)
    source, width = supplied.encoder(config, name), config.client(name).embedding_dim
    return EncoderSpec(name, source, width, config.seed, tuned)


def load_weights(module: nn.Module, files: PartyFiles, name: str) -> nn.Module:
    """A finished run's weights, into an encoder or a head at its start."""
    try:
        files.load_tensors_into(name, tuned_state(module))
    except InputError as error:
        raise InputError(
            f"the weights in {files.path} do not fit the module given for {files.party!r}. Give "
            f"the same module or factory as in training. ({error})"
        ) from error
    return module


def initialise(encoder: nn.Module, training_rows: Matrix, pca: bool, gain: float) -> float:
    """Set the start, and return the size of weight by which updates are scaled."""
    if isinstance(encoder, DeepEncoder):
        if pca:
            with torch.no_grad():
                parts = streamed(torch.from_numpy(training_rows), encoder.backbone.device)
                training_rows = torch.cat([encoder.features(part).cpu() for part in parts]).numpy()
        encoder = encoder.top
    if not isinstance(encoder, LinearEncoder):
        return 2 * weight_scale(encoder)
    if pca:
        mean, axes = principal_axes(training_rows, encoder.linear.out_features, _WHITENING)
        encoder.init_from_pca(mean, axes)
    scale = float(encoder.linear.weight.detach().square().mean().sqrt())
    if not pca:
        with torch.no_grad():
            encoder.linear.weight *= gain
    return scale
