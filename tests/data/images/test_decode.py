import shutil

import numpy as np
import pytest
from PIL import Image

from dpzv.config import build_config
from dpzv.errors import InputError
from dpzv.vertical import datasets

COLOURS = {"blue": (0, 0, 200), "red": (200, 0, 0)}


def write_folder(root, parts=("train", "test"), count=6):
    """Noise of 8 × 8 pixels, whose first pixel has its class's colour. Returns them by part."""
    random, written = np.random.default_rng(0), {part: [] for part in parts}
    for part in parts:
        for name, colour in COLOURS.items():
            (root / part / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
                pixels[0, 0] = colour
                Image.fromarray(pixels).save(root / part / name / f"{number}.png")
                written[part].append(pixels.transpose(2, 0, 1).tobytes())
    return written


def describe(**data):
    return build_config({"data": {"dataset": "images", "side": 8, "clients": 1} | data})


def read(**data):
    config = describe(**data)
    return *datasets.read_pixels(config, "client1"), datasets.open_labels(config)[1]


def test_every_image_keeps_its_class_and_part_and_the_order_hides_the_class(tmp_path):
    written = write_folder(tmp_path)
    pixels, test_rows, labels = read(root=tmp_path)
    assert sorted(map(bytes, pixels[-test_rows:])) == sorted(written["test"])
    assert sorted(map(bytes, pixels[:-test_rows])) == sorted(written["train"])
    assert [COLOURS[labels.classes[y]] for y in labels.values] == [
        tuple(row[:, 0, 0]) for row in pixels
    ]
    assert np.count_nonzero(np.diff(labels.values[:-test_rows])) > 2


@pytest.mark.parametrize("form", ["gztar", "zip", pytest.param("datasets", marks=pytest.mark.slow)])
def test_an_archive_or_datasets_gives_what_the_folder_gives(tmp_path, form, monkeypatch):
    folder = tmp_path / "photos"
    write_folder(folder)
    expected = read(root=folder)
    if form == "datasets":
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        found = read(hub=str(folder))
    else:
        (folder / "train" / "red" / "._0.png").write_bytes(b"a Mac's note")
        (folder / "train" / "Thumbs.db").write_bytes(b"")
        shutil.make_archive(tmp_path / "packed" / "photos", form, tmp_path, "photos")
        found = read(root=tmp_path / "packed")
    assert np.array_equal(found[0], expected[0])
    assert found[1] == expected[1] == 12
    assert np.array_equal(found[2].values, expected[2].values)


@pytest.mark.parametrize("dataset", ["images", "digits"])
def test_four_patches_make_up_the_image(tmp_path, dataset):
    write_folder(tmp_path, parts=("",))
    data = {"dataset": dataset, "root": tmp_path, "side": 8 if dataset == "images" else None}
    whole = datasets.read_pixels(describe(**data), "client1")[0]
    config = describe(**data, clients=4, cut="patches")
    a, b, c, d = (datasets.read_pixels(config, name)[0] for name in config.client_names)
    assert np.array_equal(np.block([[a, b], [c, d]]), whole)
    assert datasets.open_images(config, "client4").raw_width(None) == d[0].size


def test_images_of_any_mode_size_and_orientation_look_as_a_viewer_shows_them(tmp_path):
    shown = np.full((16, 16), 255, np.uint8)
    shown[:8] = 0
    turned = Image.Exif()
    turned[274] = 8  # "rotate a quarter to the left before showing"
    clear = np.stack([0 * shown, 255 - shown], axis=-1)
    for name in "a", "b":
        (tmp_path / name).mkdir()
    Image.fromarray(np.rot90(shown, -1)).save(tmp_path / "a" / "turned.JPG", exif=turned)
    Image.fromarray(np.pad(shown, ((0, 0), (8, 8)), "edge")).save(tmp_path / "a" / "wide.bmp")
    Image.fromarray(shown.astype(np.uint16) * 200 + 200).save(tmp_path / "b" / "deep.png")
    Image.fromarray(clear).save(tmp_path / "b" / "clear.png")
    pixels = read(root=tmp_path)[0]
    assert pixels.shape == (4, 3, 8, 8)
    assert pixels[:, :, :3].max() < 30
    assert pixels[:, :, 5:].min() > 180


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train/red/0.png", b"not an image", r"train/red/0\.png' cannot be read"),
        ("test/loose.png", None, r"test/loose\.png' is in no class's folder"),
        ("test/green/0.png", None, "class 'green', which the training images lack"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, file, content, message):
    write_folder(tmp_path, count=1)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(content or (tmp_path / "train/blue/0.png").read_bytes())
    with pytest.raises(InputError, match=message):
        read(root=tmp_path)


def test_a_missing_folder_and_a_cut_archive_are_named(tmp_path):
    with pytest.raises(InputError, match="nothing does not exist"):
        read(root=tmp_path / "nothing")
    write_folder(tmp_path / "photos")
    shutil.make_archive(tmp_path / "photos", "gztar", tmp_path / "photos")
    archive = tmp_path / "photos.tar.gz"
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"photos\.tar\.gz is damaged"):
        read(root=archive)
