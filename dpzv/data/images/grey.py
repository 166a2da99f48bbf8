"""The known grey data sets: MNIST and Fashion-MNIST as IDX files, and scikit-learn's digits."""

import gzip
import importlib.util
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpzv.data import limits
from dpzv.data.downloads import download
from dpzv.errors import InputError

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_CHUNK_ROWS = 4096


def read_pixels(name: str, root: Path, pixels: range) -> tuple[NDArray[np.uint8], int]:
    """[rows, pixels] from 0 to 255, and how many of the last rows are test rows."""
    if name == "digits":
        return (_digits(pixels) * 255 // 16).astype(np.uint8), 0
    return _both(name, root, "images-idx3-ubyte", (28, 28), pixels)


def read_labels(name: str, root: Path) -> tuple[NDArray[np.int64], int]:
    if name == "digits":
        return _digits(range(64, 65))[:, 0], 0
    labels, test_rows = _both(name, root, "labels-idx1-ubyte", (), range(1))
    if labels.max(initial=0) > 9:
        raise InputError(f"the {name} labels in {root} are not all from 0 to 9")
    return labels[:, 0].astype(np.int64), test_rows


def _both(
    name: str, root: Path, suffix: str, shape: tuple[int, ...], keep: range
) -> tuple[NDArray[np.uint8], int]:
    train, test = (
        _read(_find(name, root, f"{p}-{suffix}"), shape, keep) for p in ("train", "t10k")
    )
    return np.concatenate([train, test]), len(test)


def _find(name: str, root: Path, stem: str) -> Path:
    def present() -> Path | None:
        folders = root, root / "raw", root / _TORCHVISION[name] / "raw"
        paths = (folder / (stem + end) for folder in folders for end in (".gz", ""))
        return next((path for path in paths if path.is_file()), None)

    if (path := present()) is None:
        if any(root.glob("*-ubyte*")):
            raise InputError(f"data.root: {root} has some of {name}'s files, but no {stem}.gz")
        _download(name, root)
    elif path.parent.name == "raw" and (root / ".lock").exists():
        _download(name, root)  # another party may be halfway through it
    if (path := present()) is None:
        raise InputError(f"data.root: {root} has no {stem}.gz")
    return path


def _download(name: str, root: Path) -> None:
    download(name, _TORCHVISION[name], root, "its four IDX files")


def _read(path: Path, shape: tuple[int, ...], keep: range) -> NDArray[np.uint8]:
    """Stream the file, so that a client never holds more than a chunk of others' pixels."""
    size = math.prod(shape)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, rows, *found = struct.unpack(
                f">{len(shape) + 2}I", file.read(4 * len(shape) + 8)
            )
            if magic != 0x801 + len(shape) or tuple(found) != shape:
                raise ValueError("its header is not that of this data set's IDX file")
            if path.suffix == ".gz":
                about = path.stat().st_size, str(path), "If it is the data set, decompress it."
                limits.ROWS.check(rows, *about)
                limits.BYTES.check(rows * size, *about)
            chunks = []
            for start in range(0, rows, _CHUNK_ROWS):
                count = min(_CHUNK_ROWS, rows - start)
                chunk = np.frombuffer(file.read(count * size), np.uint8).reshape(count, size)
                chunks.append(chunk[:, keep.start : keep.stop].copy())
            return np.concatenate(chunks)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def _digits(columns: range) -> NDArray[np.int64]:
    """Of the UCI handwritten digits (Alpaydin and Kaynak): 64 pixels, then the label."""
    # `load_digits` would put the labels, and all of scikit-learn, into every client.
    package = importlib.util.find_spec("sklearn")
    assert package is not None
    path = Path(str(package.origin)).parent / "datasets" / "data" / "digits.csv.gz"
    return np.loadtxt(path, np.int64, delimiter=",", usecols=columns, ndmin=2)
