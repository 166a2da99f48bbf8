"""Keeping rounding out of a two-point difference, which divides it by 2λ."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# bfloat16 has 8 bits, so rounding moves a model's output by about 1% of its size. At these λ a
# direction moves it by 2% to 10%: well above that, and still nearly linearly. The fewer weights
# a mode tunes, the further each must shift.
_BFLOAT16_SMOOTHING = {"full": 1e-3, "head": 1e-3, "top-k": 4e-3, "lora": 16e-3}

_lock = threading.Lock()
_holders = 0
_switched: list[Any] = []


def smoothing_for(stated: float, precision: str, tune: str) -> float:
    """λ for a large model: `stated`, or in bf16 the least that rounding does not drown."""
    return max(stated, _BFLOAT16_SMOOTHING[tune]) if precision == "bf16" else stated


@contextmanager
def without_tf32() -> Iterator[None]:
    """Inside it, a GPU's float32 products use all 24 bits. cuDNN's default, TF32, uses 11.

    The switches belong to the process, so the last thread to leave puts them back.
    """
    global _holders
    with _lock:
        if not _holders:
            # Each by its own name: in torch 2.11, the switch for all does not reach cuDNN's two.
            cudnn: Any = torch.backends.cudnn
            switches = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
            _switched[:] = [switch for switch in switches if switch.fp32_precision == "tf32"]
            for switch in _switched:
                switch.fp32_precision = "ieee"
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                for switch in _switched:
                    switch.fp32_precision = "tf32"
