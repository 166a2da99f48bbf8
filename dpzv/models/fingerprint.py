"""Telling whether a model is the one that a run began with."""

import hashlib
from typing import NamedTuple

import torch
from torch import nn

# What a Hugging Face config states that changes the output, and shows in no weight's shape.
_CONFIG_KEYS = (
    "model_type",
    "num_attention_heads",
    "activation",
    "activation_function",
    "hidden_act",
    "hidden_activation",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "rms_norm_eps",
)
_PREFIX = "v2:"


class Fingerprint(NamedTuple):
    """`value` is what is stored. It depends on no class's name, and on no library's printing.

    `printed` is version 1, which has no prefix and hashes the module's `repr`. It is only compared.
    """

    value: str
    printed: str

    @classmethod
    def of(cls, module: nn.Module) -> "Fingerprint":
        config = getattr(module, "config", None)
        stated = " ".join(str(getattr(config, key, None)) for key in _CONFIG_KEYS)
        value, printed = hashlib.sha256(stated.encode()), hashlib.sha256(repr(module).encode())
        tensors = {}
        for name, tensor in module.state_dict().items():
            octets = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
            tensors[name] = f"{list(tensor.shape)} {hashlib.sha256(octets).hexdigest()}"
            printed.update(f"{name} {tensor.dtype}".encode())
            printed.update(octets)
        for name in sorted(tensors):
            value.update(f"\n{name} {tensors[name]}".encode())
        return cls(_PREFIX + value.hexdigest(), printed.hexdigest())

    def extended(self, text: str) -> "Fingerprint":
        """With `text`, which states what else the output depends on."""
        return Fingerprint(f"{self.value} {text}", f"{self.printed} {text}")

    def hashed(self) -> "Fingerprint":
        value, printed = (hashlib.sha256(text.encode()).hexdigest() for text in self)
        return Fingerprint(_PREFIX + value, printed)

    def matches(self, stored: str | None) -> bool:
        return stored in self


def mismatch_hint(stored: str | None) -> str:
    """A sentence to end the error with, or none."""
    if stored is None or stored.startswith(_PREFIX):
        return ""
    return (
        " If the weights are the same, install the versions of torch, transformers and peft that "
        "the run began with: its fingerprint depends on them."
    )
