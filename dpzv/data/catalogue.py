"""The known data sets, and the two kinds that users bring."""

from typing import NamedTuple


class Images(NamedTuple):
    side: int  # pixels
    grey: bool = False
    clients: int = 4


class Texts(NamedTuple):
    columns: tuple[str, ...] = ()  # none: every column of text
    label: str = "label"
    hub: str | None = None  # its name for `datasets`
    clients: int = 2


DATASETS: dict[str, Images | Texts] = {
    "digits": Images(8, grey=True),
    "mnist": Images(28, grey=True),
    "fashion-mnist": Images(28, grey=True),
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
