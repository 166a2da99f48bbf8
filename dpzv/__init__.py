"""Private vertical federated learning with forward passes only.

The names here are the whole Python API (docs/python.md). Submodules are internal.
"""

from dpzv.api import check, predict, simulate, train
from dpzv.api.experiments import audit, finetune, sweep, sweep_frame
from dpzv.errors import DpzvError, InputError, RunError

__all__ = [
    "DpzvError",
    "InputError",
    "RunError",
    "audit",
    "check",
    "finetune",
    "predict",
    "simulate",
    "sweep",
    "sweep_frame",
    "train",
]
