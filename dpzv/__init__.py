"""Private vertical federated learning with forward passes only.

The names here are the whole Python API (docs/python.md). Submodules are internal.
"""

from dpzv.api import check, predict, simulate, train
from dpzv.errors import DpzvError, InputError, RunError

__all__ = ["DpzvError", "InputError", "RunError", "check", "predict", "simulate", "train"]
