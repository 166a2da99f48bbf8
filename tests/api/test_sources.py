"""Arrays, tensors and data sets give what the same rows in DataFrames do."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dpzv
from dpzv.api import sources

QUICK = {"head.steps": 5, "privacy.epsilon": np.inf, "privacy.insecure_noise_seed": 0}
X = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
Y = (X[:, 0] > X[:, 2]).astype(int)
A, B = X[:, :2], X[:, 2:]
PIXELS = np.random.default_rng(0).integers(100, size=(120, 3, 8, 6), dtype=np.uint8)
PIXELS[Y == 1, 0, :4] += 150


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def frame(values, **more):
    return pd.DataFrame(values).assign(**more)


def dataset(**columns):
    return datasets.Dataset.from_dict(columns)


@pytest.mark.slow
def test_arrays_train_and_predict_as_frames_with_ids_do(tmp_path):
    ids = np.arange(120)
    keyed = {"a": frame(A, id=ids)[::-1], "b": frame(B, id=ids)}
    dpzv.train(frame({"y": Y}, id=ids), keyed, label="y", out=tmp_path / "ids", settings=QUICK)
    expected = dpzv.predict(tmp_path / "ids", keyed, keep_types=True).sort_values("id")
    plain, run = {"a": A, "b": torch.tensor(B, requires_grad=True)}, tmp_path / "plain"
    dpzv.train(Y.tolist(), plain, label="y", out=run, settings=QUICK)
    for new in plain, {"a": frame(A), "b": frame(B)}:
        scores = dpzv.predict(run, new, keep_types=True)
        assert scores["row_position"].tolist() == ids.tolist()
        assert scores["probability_1"].tolist() == pytest.approx(expected["probability_1"].tolist())
    assert (scores["prediction"] == Y).mean() > 0.9
    assert dpzv.predict(tmp_path / "ids", plain)["id"].tolist() == ids.tolist()
    with pytest.raises(dpzv.InputError, match="'a' has more columns than in training"):
        dpzv.predict(run, plain | {"a": X})
    with pytest.raises(dpzv.InputError, match="'a' has 5, 'b' has 120"):
        dpzv.predict(run, plain | {"a": A[:5]})


def columns(server, client, **options):
    found = dpzv.check(server, {"a": client}, **{"label": "y", "settings": QUICK} | options)
    parties = found["parties"].values()
    return sum(found["rows"].values()), *([c["name"] for c in p["columns"]] for p in parties)


def test_the_servers_array_may_hold_features_beside_its_labels():
    assert columns(np.column_stack([B, Y]), A[:, 0], label=-1) == (120, ["0", "1"], ["0"])


def test_frames_are_aligned_by_position_on_request():
    assert columns(frame({"y": Y}), frame(A, id=B[:, 0]), id=None) == (120, [], ["0", "1", "id"])


def test_a_data_set_keeps_its_selection_and_ids_and_spreads_its_vectors():
    server = dataset(id=range(120), y=[-1] * 10 + Y[10:].tolist())
    server = server.cast_column("y", datasets.ClassLabel(names=["no", "yes"]))
    client = dataset(id=range(120), v=A).select(range(99, -1, -1)).with_format("torch")
    assert columns(server, client) == (90, [], ["v 0", "v 1"])


@pytest.mark.parametrize(
    ("server", "client", "options", "shown"),
    [
        (Y[:9], A[:9], {}, "at least 30 rows, and has 9"),
        (Y, A[:-1], {}, "'server' has 120, 'a' has 119"),
        (frame({"y": Y}, id=range(120)), A, {}, "'server' has the ID column 'id', and party 'a'"),
        (Y, "a.csv", {"id": None}, "files are aligned by ID alone"),
        (Y, A, {"id": "customer"}, "no ID column 'customer'"),
        (frame({"y": Y}), frame(A), {}, "'id'"),
        (frame({"y": Y}, key=1), dataset(key=range(120)), {}, "pass id='key'"),
        (pd.Series(Y), frame(A)[::-1], {}, "same index in different orders"),
        (X, A, {}, "label=-1"),
        (PIXELS, A, {}, "server cannot hold images"),
        (Y, PIXELS - 0.5, {}, "from -0.5 to 248.5. Pixels are"),
        (Y, np.full((120, 2, 2), np.nan), {}, "Pixels are"),
        (Y, np.zeros((120, 2, 5, 5)), {}, "1 or 3 channels"),
        (Y, dataset(v=[[1], [1, 2]]), {}, "vectors of one length"),
        (Y, dataset(v=np.zeros((120, 2, 2)), y=Y), {}, "cannot use its column 'y'"),
        (Y, datasets.DatasetDict(train=dataset(x=[1])), {}, "has the splits train"),
    ],
)
def test_what_cannot_be_aligned_or_read_is_explained(server, client, options, shown):
    with pytest.raises(dpzv.InputError, match=shown):
        columns(server, client, **options)


def test_every_usual_form_of_images_gives_the_same_pixels():
    last = PIXELS[:4].transpose(0, 2, 3, 1)
    pictures = dataset(image=[Image.fromarray(each) for each in last])
    for form in PIXELS[:4].astype(int), last, torch.tensor(PIXELS[:4]) / 255, pictures:
        np.testing.assert_array_equal(sources.read(form, "a").images, PIXELS[:4])
    np.testing.assert_array_equal(sources.read(PIXELS[:, 0], "a").images, PIXELS[:, :1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"method": "sealed", "sealed.labels": "randomised", "model.features": "wavelets"},
        {"method": "split", "model.encoder": "cnn", "train.steps": 2},
    ],
)
def test_images_train_and_predict(model, tmp_path):
    dpzv.train(Y, {"a": PIXELS}, label="y", out=tmp_path, settings=QUICK | model)
    scores = dpzv.predict(tmp_path, {"a": torch.tensor(PIXELS[:40]) / 255}, keep_types=True)
    assert (scores["prediction"] == Y[:40]).mean() > 0.9
    with pytest.raises(dpzv.InputError, match=r"shape \[3, 8, 6\], but .* \[3, 6, 8\]"):
        dpzv.predict(tmp_path, {"a": PIXELS.transpose(0, 1, 3, 2)})
