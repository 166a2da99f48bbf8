"""The UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships."""

import importlib.util
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def read_pixels(name: str, root: Path, pixels: range) -> tuple[NDArray[np.uint8], int]:
    """[rows, pixels] from 0 to 255, and how many of the last rows are test rows."""
    return (_columns(pixels) * 255 // 16).astype(np.uint8), 0


def read_labels(name: str, root: Path) -> tuple[NDArray[np.int64], int]:
    return _columns(range(64, 65))[:, 0], 0


def _columns(columns: range) -> NDArray[np.int64]:
    # `load_digits` would put the labels, and all of scikit-learn, into every client.
    package = importlib.util.find_spec("sklearn")
    assert package is not None
    path = Path(str(package.origin)).parent / "datasets" / "data" / "digits.csv.gz"
    return np.loadtxt(path, np.int64, delimiter=",", usecols=columns, ndmin=2)
