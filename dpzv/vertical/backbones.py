"""A client's images or text, with the backbone that reads them."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.config import Config
from dpzv.config.backbones import BACKBONES, RESNETS
from dpzv.config.methods import OPEN_METHODS, is_external
from dpzv.data.dataset import Matrix, PartyDataset, Preprocessing, Rows, numbered_keys
from dpzv.data.projection import fit_projection
from dpzv.errors import InputError
from dpzv.models.backbones import Backbone, Settings, load_backbone
from dpzv.models.custom import seeded
from dpzv.models.deep import BackboneOptions
from dpzv.models.fingerprint import mismatch_hint
from dpzv.models.prefix import cached
from dpzv.models.pretrained import import_extra
from dpzv.runs.process import return_free_memory
from dpzv.runs.usage import party_device
from dpzv.vertical import datasets
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.vafl import FirstOrder

if TYPE_CHECKING:
    from dpzv.data.tabular import TableDataset

_SETTINGS = {field.name for field in fields(Settings)}


@dataclass(frozen=True)
class Samples:
    party: str
    keys: list[str]
    values: NDArray[Any]  # [rows, ...]: pixels as bytes, or tokens
    columns: PartyDataset | None = None  # the rest of a table that has text
    text_names: Sequence[str] = ()


class BackboneDataset(PartyDataset):
    """A frozen backbone is preprocessing, and a row's features are its output.

    Under a tuned one they are the sample itself. A table's other columns follow in both cases.
    `dry` gives every row the first one's output, which is enough to make a plan. `former` builds
    the backbone as an earlier release did, for a stored run that began with that one.
    """

    def __init__(
        self,
        samples: Samples,
        backbone: Backbone,
        components: int | None = None,
        cache_dir: Path | None = None,
        dry: bool = False,
        former: Callable[[], Backbone] | None = None,
    ) -> None:
        self.party, self.keys, self.text_names = samples.party, samples.keys, samples.text_names
        self.backbone = backbone
        self.tuned = backbone.settings.tune != "head"
        self._values = samples.values.reshape(len(samples.keys), -1)
        self._columns = samples.columns
        self._components = None if self.tuned else components
        self._cache_dir = cache_dir
        self._dry, self._former = dry, former
        self._expected: Rows = np.empty(0, np.int64)
        self._pooled: Matrix | None = None  # of the expected rows

    @property
    def notices(self) -> list[str]:
        return self._columns.notices if self._columns else []

    def expect(self, rows: Rows) -> None:
        # In the file's order, so that a cached result serves every seed's split.
        self._expected, self._pooled = np.unique(rows), None

    def release(self) -> None:
        self._values = self._values[:0].copy()

    def fit(self, rows: Rows) -> Preprocessing:
        return Preprocessing(
            columns=self._columns.fit(rows).columns if self._columns else (),
            projection=fit_projection(self._output(rows), self._components)
            if self._components
            else None,
            backbone=self.backbone.fingerprint.value,
        )

    def encode(self, preprocessing: Preprocessing, rows: Rows) -> Matrix:
        """Pixels that a tuned backbone is to read stay bytes."""
        if self._former and not self.backbone.fingerprint.matches(preprocessing.backbone):
            self.backbone, self._former, self._pooled = self._former(), None, None
        if not self.backbone.fingerprint.matches(preprocessing.backbone):
            raise InputError(
                f"the backbone of client {self.party!r} is not the one that this run began with. "
                "Set `pretrained` to the same weights, at the same precision and size."
                + mismatch_hint(preprocessing.backbone)
            )
        matrix = self._values[rows] if self.tuned else self._output(rows)
        self.expect(rows[:0])
        if preprocessing.projection is not None:
            matrix = preprocessing.projection.apply(matrix)
        if self._columns is None or not preprocessing.columns:
            return matrix
        return np.hstack([matrix, self._columns.encode(preprocessing, rows)], dtype=np.float32)

    def contents(self, preprocessing: Preprocessing, rows: Rows) -> Iterator[bytes]:
        for first in range(0, len(rows), 1024):
            yield self._values[rows[first : first + 1024]].tobytes()
        yield from self._columns.contents(preprocessing, rows) if self._columns else ()

    def raw_width(self, preprocessing: Preprocessing) -> int:
        return self.backbone.inputs + (
            self._columns.raw_width(preprocessing) if self._columns else 0
        )

    def _output(self, rows: Rows) -> Matrix:
        if self._dry:
            return self._run(rows[:1]).numpy().repeat(len(rows), axis=0)
        if not np.isin(rows, self._expected).all():
            self.expect(rows)
        if self._pooled is None:
            pooled = cached(self._cache_dir, self._key(), lambda: self._run(self._expected))
            self._pooled = pooled.numpy()
        return self._pooled[np.searchsorted(self._expected, rows)]

    def _key(self) -> Iterator[str | bytes]:
        yield from ("pooled", self.backbone.fingerprint.value)
        yield self._values[self._expected].tobytes()

    @torch.no_grad()
    def _run(self, rows: Rows) -> Tensor:
        backbone = self.backbone
        pooled = torch.empty(len(rows), backbone.width)
        for piece in backbone.micro_batches(len(rows)):
            pooled[piece] = backbone(
                torch.from_numpy(self._values[rows[piece]]).to(backbone.device)
            )
        return pooled


def starting(seed: int, name: str) -> AbstractContextManager[None]:
    """Inside it, new weights depend on the seed and the name alone."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return seeded(int.from_bytes(digest[:7], "little"))


def import_libraries(config: Config, client: str) -> None:
    """Import a backbone's library, without the optional packages that it would load unasked.

    The library then takes those for absent, so this is for a client that has its own process.
    """
    encoder = config.client(client).encoder
    if encoder not in BACKBONES or encoder == "cnn":
        return
    unused = ["triton"] * (party_device(config, client).type == "cpu")  # compiles for GPUs
    unused += ["PIL", "scipy", "torchvision"] * (encoder == "text")  # for images and their losses
    unused += ["accelerate"] * (config.client(client).tune != "lora")  # which peft needs
    with _hidden(unused):
        if encoder in RESNETS:
            importlib.import_module("torchvision.models")
        else:
            import_extra("transformers")
            importlib.import_module("transformers.modeling_utils")


@contextmanager
def _hidden(packages: Sequence[str]) -> Iterator[None]:
    absent: dict[str, Any] = {name: None for name in packages if name not in sys.modules}
    sys.modules.update(absent)
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def dataset_samples(config: Config, client: str) -> Samples:
    if config.holds(client) == "images":
        pixels, test_rows = datasets.read_pixels(config, client)
        return Samples(client, numbered_keys(len(pixels), test_rows), pixels)
    keys, columns = datasets.read_passages(config, client)
    return Samples(client, keys, _tokens(config, client, columns))


def table_samples(config: Config, table: "TableDataset") -> Samples:
    names = config.client(table.party).text or []
    tokens = _tokens(config, table.party, [table.texts(name) for name in names])
    return Samples(table.party, table.keys, tokens, table, names)


def with_backbone(config: Config, samples: Samples, dry: bool = False) -> BackboneDataset:
    """The tokenizer and the files' text are gone by now, so they and the weights never add up."""
    client, section = samples.party, vars(config.client(samples.party))
    method = config.method or ""
    settings = Settings(
        **{key: value for key, value in section.items() if key in _SETTINGS and value is not None},
        micro_batch=config.train.micro_batch,
        backpropagated=is_external(method)
        or (method in OPEN_METHODS and issubclass(method_class(method), FirstOrder)),
    )
    shape, device = samples.values.shape[1:], party_device(config, client)

    def load(chosen: Settings) -> Backbone:
        with starting(config.seed, f"{client} backbone"):
            return load_backbone(chosen, shape, device, _role(client))

    return_free_memory()
    backbone = load(settings)
    return_free_memory()
    former = partial(load, replace(settings, random_start=True))
    options = config.model.components, _cache_dir(config), dry
    return BackboneDataset(
        samples, backbone, *options, former if settings.encoder == "cnn" else None
    )


def backbone_options(config: Config, client: str) -> BackboneOptions:
    train = config.train
    return BackboneOptions(
        directions=train.backbone_directions or train.directions or 1,
        rate=train.backbone_rate,
        recompute=bool(train.recompute),
        cache=bool(config.client(client).cache),
        cache_dir=_cache_dir(config),
    )


def _tokens(config: Config, client: str, columns: Sequence[Sequence[str]]) -> NDArray[Any]:
    from dpzv.models.backbones.transformers import tokenise

    section = config.client(client)
    return tokenise(str(section.pretrained), columns, section.max_tokens, _role(client))


def _cache_dir(config: Config) -> Path | None:
    return Path(config.model.cache_dir) if config.model.cache_dir else None


def _role(client: str) -> str:
    return f"the encoder of client {client!r}"
