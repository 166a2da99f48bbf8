"""Clients' pieces of a few images, put back together for the report."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from dpzv.config import Config
from dpzv.data import partition
from dpzv.data.catalogue import DATASETS, Images

_SHOWN = 10
_LARGEST_SIDE = 64
_UNSEEN = 128  # the grey of a piece whose client was not audited


def assemble(config: Config, roots: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """`roots` are, by client, the square roots of its pixels [rows, channels × pixels].

    Returns `shape` [images, side, side, channels], and `pixels`, its bytes in base64.
    """
    dataset = DATASETS.get(config.data.dataset or "")
    if not isinstance(dataset, Images) or config.has_backbone:
        return None
    side, names = config.data.side or dataset.side, config.client_names
    canvas = None
    for name, values in roots.items():
        places = _places(side, names.index(name), len(names), config.data.cut == "patches")
        pixels = (values[:_SHOWN].clamp(0, 1).square() * 255).round().numpy()
        pixels = pixels.reshape(len(pixels), -1, len(places))
        if canvas is None:
            canvas = np.full((len(pixels), side * side, pixels.shape[1]), _UNSEEN, np.uint8)
        canvas[:, places] = pixels.transpose(0, 2, 1)
    assert canvas is not None
    stride = -(-side // _LARGEST_SIDE)
    shown = canvas.reshape(len(canvas), side, side, -1)[:, ::stride, ::stride]
    return {"shape": list(shown.shape), "pixels": base64.b64encode(shown.tobytes()).decode()}


def _places(side: int, index: int, clients: int, patches: bool) -> list[int]:
    if not patches:
        return list(partition.strip(side, index, clients))
    box = partition.box(side, index, clients, patches)
    return [y * side + x for y in range(box.top, box.bottom) for x in range(box.left, box.right)]
