"""A client's backbone, as the config describes it, and the samples that it reads."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from dpzv.config import Config
from dpzv.data.holding import numbered_keys
from dpzv.methods import method_class
from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.deep import Effort
from dpzv.parties.encoder import starting
from dpzv.parties.samples import SampleHolding, Samples
from dpzv.runtime import datasets
from dpzv.runtime.allocator import return_free_memory
from dpzv.runtime.usage import party_device

if TYPE_CHECKING:
    from dpzv.data.tabular import TableHolding

_SETTINGS = {field.name for field in fields(Settings)}


def dataset_samples(config: Config, client: str) -> Samples:
    if config.holds(client) == "images":
        pixels, test_rows = datasets.read_pixels(config, client)
        return Samples(client, numbered_keys(len(pixels), test_rows), pixels)
    keys, columns = datasets.read_passages(config, client)
    return Samples(client, keys, _tokens(config, client, columns))


def table_samples(config: Config, table: "TableHolding") -> Samples:
    names = config.client(table.party).text or []
    tokens = _tokens(config, table.party, [table.texts(name) for name in names])
    return Samples(table.party, table.keys, tokens, table, names)


def with_backbone(config: Config, samples: Samples, dry: bool = False) -> SampleHolding:
    """The tokenizer and the files' text are gone by now, so they and the weights never add up."""
    client, section = samples.party, vars(config.client(samples.party))
    settings = Settings(
        **{key: value for key, value in section.items() if key in _SETTINGS and value is not None},
        micro_batch=config.train.micro_batch,
        backpropagated=config.method is not None and method_class(config.method).backpropagates,
    )
    shape, device = samples.values.shape[1:], party_device(config, client)
    return_free_memory()
    with starting(config.seed, f"{client} backbone"):
        backbone = load_backbone(settings, shape, device, _role(client))
    return_free_memory()
    return SampleHolding(samples, backbone, config.model.components, _cache_dir(config), dry)


def effort(config: Config, client: str) -> Effort:
    train = config.train
    return Effort(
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
