"""Private vertical federated learning with forward passes only.

The names here are the whole Python API (docs/python.md). Submodules are internal.
"""

from typing import TYPE_CHECKING

from dpzv.api import check, predict, simulate, train
from dpzv.api.experiments import audit, finetune, sweep, sweep_frame
from dpzv.errors import DpzvError, InputError, RunError

if TYPE_CHECKING:
    from dpzv.api.estimators import VerticalClassifier, VerticalRegressor
    from dpzv.vertical.open.methods.external import Method

__all__ = [
    "DpzvError",
    "InputError",
    "Method",
    "RunError",
    "VerticalClassifier",
    "VerticalRegressor",
    "audit",
    "check",
    "finetune",
    "predict",
    "simulate",
    "sweep",
    "sweep_frame",
    "train",
]


def __getattr__(name: str) -> object:
    """These import torch or scikit-learn, so they load when they are first asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'dpzv' has no attribute {name!r}")
    if name == "Method":
        from dpzv.vertical.open.methods.external import Method

        return Method
    from dpzv.api import estimators

    return getattr(estimators, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
