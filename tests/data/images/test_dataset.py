import numpy as np
import pytest
import torch

from dpzv.data.dataset import Preprocessing
from dpzv.data.images import dataset as images
from dpzv.data.images.wavelets import wavelet_features


@pytest.mark.parametrize("wavelet_side", [None, 28])
def test_fixed_features_keep_rows_apart(wavelet_side):
    pixels = np.random.default_rng(0).integers(256, size=(6, 196), dtype=np.uint8)
    other = np.vstack([pixels[:5], np.zeros((1, 196), np.uint8)])
    left, right = (
        images.ImageDataset("c", p, 0, wavelet_side).encode(Preprocessing(), np.arange(6))
        for p in (pixels, other)
    )
    assert (left != right).any(1).tolist() == [False] * 5 + [True]
    assert not images.ImageDataset("c", pixels, 0, wavelet_side).fit(np.arange(6)).fitted


def test_wavelets_tell_stripes_apart_by_angle_and_not_by_phase():
    stripes = (torch.arange(28) % 3 == 0).float().expand(28, 28)
    features = wavelet_features(torch.stack([stripes, stripes.roll(1, 1), stripes.T]))
    finest = features.view(3, 17, 14)[:, 1:9].mean(2)
    assert finest.argmax(1).tolist() == [0, 0, 4]
    assert (features[0] - features[1]).norm() < 0.3 * (features[0] - features[2]).norm()
