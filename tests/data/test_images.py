import gzip
import struct
import subprocess

import numpy as np
import pytest
import torch
from federations import require_data
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from dpzv.data import idx, images
from dpzv.data.dataset import Preprocessing, make_keys
from dpzv.data.projection import principal_axes
from dpzv.data.split import split
from dpzv.data.wavelets import wavelet_features
from dpzv.errors import InputError


def write_idx(folder, labels=True):
    """Five training and five test images, as torchvision lays them out after a download."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(256, size=(5, 784), dtype=np.uint8)
    for part in "train", "t10k":
        content = struct.pack(">4I", 0x803, 5, 28, 28) + pixels.tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        if labels:
            (folder / f"{part}-labels-idx1-ubyte").write_bytes(
                struct.pack(">2I", 0x801, 5) + bytes(5)
            )
    return pixels


@pytest.mark.parametrize("clients", [1, 3, 4, 28, 29, 784])
def test_strips_cover_every_pixel_once(clients):
    strips = [images.strip(28, index, clients) for index in range(clients)]
    assert all(strips)
    assert [pixel for strip in strips for pixel in strip] == list(range(784))


def test_a_client_holds_its_own_strip_and_needs_no_label_file(tmp_path):
    pixels = write_idx(tmp_path, labels=False)
    found, test_rows = idx.read_pixels("mnist", tmp_path, range(196, 392))
    assert test_rows == 5
    assert found.base is None
    assert np.array_equal(found[:5], pixels[:, 196:392])
    with pytest.raises(InputError, match="no train-labels"):
        idx.read_labels("mnist", tmp_path)


def test_a_cut_file_is_named(tmp_path):
    write_idx(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        idx.read_pixels("mnist", tmp_path, range(10))


def test_a_missing_data_set_is_downloaded_once_or_the_remedy_is_given(tmp_path, monkeypatch):
    def offline(command, **_):
        raise subprocess.CalledProcessError(1, command, stderr=b"Traceback\nno route")

    monkeypatch.setattr(subprocess, "run", offline)
    with pytest.raises(InputError, match=r"no route.*DPZV_DATA"):
        idx.read_labels("fashion-mnist", tmp_path)
    calls, raw = [], tmp_path / "FashionMNIST" / "raw"
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: (calls.append(command), write_idx(raw))
    )
    assert len(idx.read_labels("fashion-mnist", tmp_path)[0]) == 10
    assert ["datasets.FashionMNIST(" in command[2] for command in calls] == [True]


def test_real_mnist_has_its_published_labels():
    dataset, labels = images.read_image_labels("server", "mnist", require_data("mnist"))
    assert (len(dataset.keys), labels.values[:5].tolist()) == (70_000, [5, 0, 4, 1, 9])


def test_digits_are_scikit_learns(tmp_path):
    strip = images.read_strip("client1", "digits", tmp_path, range(16), False, None)
    assert np.array_equal(strip._pixels, load_digits().data[:, :16] * 255 // 16)
    labels = images.read_image_labels("server", "digits", tmp_path)[1]
    assert np.array_equal(labels.values, load_digits().target)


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


def test_principal_axes_are_scikit_learns_scaled_to_mean_variance_one():
    matrix = load_digits().data.astype(np.float32)
    mean, axes = principal_axes(matrix, 5)
    cosines = PCA(5).fit(matrix).components_ @ (axes / np.linalg.norm(axes, axis=0))
    assert np.allclose(np.abs(cosines), np.eye(5), atol=1e-3)
    assert ((matrix - mean) @ axes).var(0).mean() == pytest.approx(1)


def test_the_split_depends_on_the_seed_and_the_ids_alone():
    keys = make_keys(map(str, range(100)))
    ordered, counts = split(keys, 0, 0.1, 0.2)
    assert (counts.train, counts.validation, counts.test) == (70, 10, 20)
    assert ordered == split(keys[::-1], 0, 0.1, 0.2)[0] != split(keys, 1, 0.1, 0.2)[0]
    assert sorted(ordered) == sorted(keys)
    given = make_keys([], ["1", "2"])
    assert split(given + keys, 0, 0.1, 0.2)[0][-2:] == given
