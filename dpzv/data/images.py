"""A known image data set, cut into horizontal strips."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dpzv.data.catalogue import DATASETS
from dpzv.data.holding import Holding, Labels, Matrix, Preprocessing, Rows, make_keys
from dpzv.data.idx import default_root
from dpzv.data.projection import Projection, principal_axes
from dpzv.data.wavelets import wavelet_features

_CLASSES = tuple(str(digit) for digit in range(10))
# A row's own mean is nearly removed. It would swamp the clip norm, yet it tells a little.
_CENTRING = 0.8
_WHITENING = 0.7


def strip(side: int, index: int, clients: int) -> range:
    """A client's pixels: whole pixel rows while there are enough, else an even run of pixels."""
    unit = side if clients <= side else 1
    count = side * side // unit
    return range(unit * (count * index // clients), unit * (count * (index + 1) // clients))


def dataset_root(name: str, root: str | None) -> Path:
    if root is not None:
        return Path(root)
    shared = os.environ.get("DPZV_DATA")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpzv"
    return default_root(name, Path(shared) if shared else None, cache)


class ImageHolding(Holding):
    """One strip of every image. The server's has no pixels."""

    def __init__(
        self,
        party: str,
        pixels: NDArray[np.uint8],
        test_rows: int,
        wavelet_side: int | None = None,
        components: int | None = None,
    ) -> None:
        self.party = party
        self.keys = make_keys(map(str, range(len(pixels) - test_rows)), map(str, range(test_rows)))
        self._pixels = pixels
        self._wavelet_side = wavelet_side
        self._components = components
        self._wavelets: Matrix | None = None

    def fit(self, rows: Rows) -> Preprocessing:
        if self._components is None:
            return Preprocessing()
        mean, axes = principal_axes(self._features(rows), self._components, _WHITENING)
        return Preprocessing(projection=Projection(mean=mean.tolist(), axes=axes.tolist()))

    def encode(self, preprocessing: Preprocessing, rows: Rows) -> Matrix:
        features, self._wavelets = self._features(rows), None
        if preprocessing.projection is not None:
            return preprocessing.projection.apply(features)
        if features.shape[1] > 1:
            features -= _CENTRING * features.mean(1, keepdims=True)
        features *= 3
        return features

    def contents(self, preprocessing: Preprocessing, rows: Rows) -> Iterable[bytes]:
        return [self._pixels[rows].tobytes()]

    def raw_width(self, preprocessing: Preprocessing) -> int:
        return int(self._pixels.shape[1])

    def _features(self, rows: Rows) -> Matrix:
        if self._wavelet_side is None:
            features = np.divide(self._pixels[rows], 255, dtype=np.float32)
            return np.sqrt(features, out=features)
        if self._wavelets is None:
            strips = torch.from_numpy(self._pixels).view(len(self.keys), -1, self._wavelet_side)
            self._wavelets = wavelet_features(strips / 255).numpy()
        return self._wavelets[rows]


def read_strip(
    party: str, name: str, root: Path, pixels: range, wavelets: bool, components: int | None
) -> ImageHolding:
    dataset = DATASETS[name]
    values, test_rows = importlib.import_module(dataset.reader).read_pixels(name, root, pixels)
    return ImageHolding(party, values, test_rows, dataset.side if wavelets else None, components)


def read_image_labels(party: str, name: str, root: Path) -> tuple[ImageHolding, Labels]:
    values, test_rows = importlib.import_module(DATASETS[name].reader).read_labels(name, root)
    holding = ImageHolding(party, np.empty((len(values), 0), np.uint8), test_rows)
    return holding, Labels(values, np.ones(len(values), bool), _CLASSES, classes_stated=True)
