"""The training methods. Each is one module here, and one line below."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpzv.methods.base import Method

# Names only, so that reading a config does not import torch.
METHODS = {
    "dpzv": "dpzv:Dpzv",
    "frozen": "frozen:Frozen",
    "split": "split:Split",
    "vafl": "vafl:Vafl",
    "zoo-vfl": "zoo_vfl:ZooVfl",
    "czofo": "czofo:Czofo",
    "label-rr": "label_rr:LabelRr",
}


def method_class(name: str) -> "type[Method]":
    module, _, attribute = METHODS[name].partition(":")
    found: type[Method] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found
