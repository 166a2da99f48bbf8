"""The known data sets, and the two kinds that users bring."""

from typing import NamedTuple


class Images(NamedTuple):
    side: int  # pixels
    reader: str | None = None  # for grey ones, the module with `read_pixels` and `read_labels`
    clients: int = 4


class Texts(NamedTuple):
    columns: tuple[str, ...] = ()  # none: every column of text
    label: str = "label"
    hub: str | None = None  # its name for `datasets`
    clients: int = 2


DATASETS: dict[str, Images | Texts] = {
    "digits": Images(8, "dpzv.data.digits"),
    "mnist": Images(28, "dpzv.data.idx"),
    "fashion-mnist": Images(28, "dpzv.data.idx"),
    "cifar10": Images(32),
    "images": Images(64),
    "amazon": Texts(("sentence",)),
    "sst2": Texts(("sentence",), hub="nyu-mll/glue:sst2"),
    "qnli": Texts(("question", "sentence"), hub="nyu-mll/glue:qnli"),
    "qqp": Texts(("question1", "question2"), "is_duplicate", "nyu-mll/glue:qqp"),
    "texts": Texts(),
}
# These have no files of their own, so the config must say where they are.
OWN = ("images", "texts")
