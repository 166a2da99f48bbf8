"""Large encoders. Each family is one module here, and one line in `load_backbone`."""

import torch

from dpzv.errors import InputError
from dpzv.models.backbones.base import Backbone, Settings

__all__ = ["Backbone", "Settings", "load_backbone"]


def load_backbone(
    settings: Settings, shape: tuple[int, ...], device: torch.device, role: str
) -> Backbone:
    """A checked backbone for samples of this shape. New weights come from torch's generator.

    `role` names it in errors, as in "the encoder of client 'bank'".
    """
    backbone: Backbone
    if settings.encoder in ("text", "vision"):
        from dpzv.models.backbones.transformers import Text, Vision

        backbone = (Text if settings.encoder == "text" else Vision)(settings, shape, role)
    else:
        from dpzv.models.backbones.convolutional import Convolutional

        backbone = Convolutional(settings, shape, role)
    try:
        backbone.prepare(device)
    except InputError as error:
        raise InputError(f"{role}: {error}") from error
    return backbone
