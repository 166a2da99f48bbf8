"""One client's part of every image, and its features."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dpzv.data.catalogue import DATASETS, Images
from dpzv.data.dataset import Labels, Matrix, PartyDataset, Preprocessing, Rows, numbered_keys
from dpzv.data.images import grey
from dpzv.data.images.wavelets import wavelet_features
from dpzv.data.partition import Box
from dpzv.data.projection import fit_projection

_CLASSES = tuple(str(digit) for digit in range(10))
# A row's own mean is nearly removed. It would swamp the clip norm, yet it tells a little.
_CENTRING = 0.8


class ImageDataset(PartyDataset):
    """`pixels` is [rows, channels × height × width]. The server's has none."""

    def __init__(
        self,
        party: str,
        pixels: NDArray[np.uint8],
        test_rows: int,
        wavelet_side: int | None = None,
        components: int | None = None,
        channels: int = 1,
    ) -> None:
        self.party = party
        self.keys = numbered_keys(len(pixels), test_rows)
        self._channels = channels
        self._pixels = pixels
        self._wavelet_side = wavelet_side
        self._components = components
        self._wavelets: Matrix | None = None

    def fit(self, rows: Rows) -> Preprocessing:
        if self._components is None:
            return Preprocessing()
        return Preprocessing(projection=fit_projection(self._features(rows), self._components))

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
            shape = len(self.keys) * self._channels, -1, self._wavelet_side
            strips = torch.from_numpy(self._pixels).view(shape)
            self._wavelets = wavelet_features(strips / 255).view(len(self.keys), -1).numpy()
        return self._wavelets[rows]


def read_strip(
    party: str, name: str, root: Path, pixels: range, wavelets: bool, components: int | None
) -> ImageDataset:
    side = _side(name)
    values, test_rows = grey.read_pixels(name, root, pixels)
    return ImageDataset(party, values, test_rows, side if wavelets else None, components)


def read_grey(name: str, root: Path, box: Box) -> tuple[NDArray[np.uint8], int]:
    """[rows, 1, height, width], and how many of the last rows are test rows."""
    side = _side(name)
    values, test_rows = grey.read_pixels(name, root, range(box.top * side, box.bottom * side))
    crops = values.reshape(len(values), 1, -1, side)[..., box.left : box.right]
    return np.ascontiguousarray(crops), test_rows


def read_image_labels(party: str, name: str, root: Path) -> tuple[ImageDataset, Labels]:
    values, test_rows = grey.read_labels(name, root)
    labels = Labels(values, np.ones(len(values), bool), _CLASSES, classes_stated=True)
    return without_features(party, len(values), test_rows), labels


def without_features(party: str, rows: int, test_rows: int) -> ImageDataset:
    return ImageDataset(party, np.empty((rows, 0), np.uint8), test_rows)


def _side(name: str) -> int:
    dataset = DATASETS[name]
    assert isinstance(dataset, Images)
    return dataset.side
