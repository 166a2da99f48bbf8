"""The known data sets. Each is square grey images with ten classes."""

from typing import NamedTuple


class Dataset(NamedTuple):
    side: int  # pixels
    reader: str  # the module with `read_pixels` and `read_labels`


DATASETS = {
    "digits": Dataset(8, "dpzv.data.digits"),
    "mnist": Dataset(28, "dpzv.data.idx"),
    "fashion-mnist": Dataset(28, "dpzv.data.idx"),
}
