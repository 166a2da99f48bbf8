import gzip
import struct
import subprocess

import numpy as np
import pytest
from federations import require_data
from sklearn.datasets import load_digits

from dpzv.data.images import dataset as images
from dpzv.data.images import grey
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


def test_a_client_holds_its_own_strip_and_needs_no_label_file(tmp_path):
    pixels = write_idx(tmp_path, labels=False)
    found, test_rows = grey.read_pixels("mnist", tmp_path, range(196, 392))
    assert test_rows == 5
    assert found.base is None
    assert np.array_equal(found[:5], pixels[:, 196:392])
    with pytest.raises(InputError, match="no train-labels"):
        grey.read_labels("mnist", tmp_path)


def test_a_cut_file_is_named(tmp_path):
    write_idx(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        grey.read_pixels("mnist", tmp_path, range(10))


def test_a_missing_data_set_is_downloaded_once_or_the_remedy_is_given(tmp_path, monkeypatch):
    def offline(command, **_):
        raise subprocess.CalledProcessError(1, command, stderr=b"Traceback\nno route")

    monkeypatch.setattr(subprocess, "run", offline)
    with pytest.raises(InputError, match=r"no route.*DPZV_DATA"):
        grey.read_labels("fashion-mnist", tmp_path)
    calls, raw = [], tmp_path / "FashionMNIST" / "raw"
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: (calls.append(command), write_idx(raw))
    )
    assert len(grey.read_labels("fashion-mnist", tmp_path)[0]) == 10
    assert ["datasets.FashionMNIST(" in command[2] for command in calls] == [True]


def test_real_mnist_has_its_published_labels():
    dataset, labels = images.read_image_labels("server", "mnist", require_data("mnist"))
    assert (len(dataset.keys), labels.values[:5].tolist()) == (70_000, [5, 0, 4, 1, 9])


def test_digits_are_scikit_learns(tmp_path):
    strip = images.read_strip("client1", "digits", tmp_path, range(16), False, None)
    assert np.array_equal(strip._pixels, load_digits().data[:, :16] * 255 // 16)
    labels = images.read_image_labels("server", "digits", tmp_path)[1]
    assert np.array_equal(labels.values, load_digits().target)
