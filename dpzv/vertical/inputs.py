"""Opening one party's own data, and no other's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dpzv.config import SERVER, Config
from dpzv.config.backbones import BACKBONES
from dpzv.config.schema import Threshold
from dpzv.data import encoding
from dpzv.data.dataset import Labels, PartyDataset
from dpzv.data.images.dataset import ImageDataset
from dpzv.errors import InputError
from dpzv.models.custom import ModuleSource
from dpzv.models.task import Task
from dpzv.text import quote
from dpzv.vertical import backbones, datasets

if TYPE_CHECKING:
    from dpzv.data.tables import Table
    from dpzv.data.tabular import TableDataset

_HEAVIEST = 1e30  # so that sums and products of weights stay finite
_AS_IN_PYTHON = {"0": "false", "1": "true", "false": "0", "true": "1"}  # where True == 1


@dataclass(frozen=True)
class InMemoryInputs:
    """What a Python caller gives in place of files and factories, by party."""

    tables: Mapping[str, Any] = field(default_factory=dict)
    modules: Mapping[str, ModuleSource] = field(default_factory=dict)
    # [rows, channels, height, width], in the order of the party's table, which has their IDs
    images: Mapping[str, NDArray[np.uint8]] = field(default_factory=dict)
    observer: Callable[[Mapping[str, Any]], None] | None = None  # of the server's metrics

    def encoder(self, config: Config, client: str) -> ModuleSource:
        """What follows a backbone, if the config names one."""
        named = config.client(client).encoder or config.model.encoder
        return self.modules.get(client, "linear" if named in BACKBONES else named)

    def head(self, config: Config) -> ModuleSource | None:
        return self.modules.get(SERVER, config.model.head)


def open_client(
    config: Config, name: str, supplied: InMemoryInputs, dry: bool = False
) -> PartyDataset:
    """`dry` spares a backbone the pass over all rows, where only their shape matters."""
    if config.data.dataset is None:
        return with_samples(config, _open_table(config, name, supplied, label=None), supplied, dry)
    if config.client(name).encoder in BACKBONES:
        return backbones.with_backbone(config, backbones.dataset_samples(config, name), dry)
    return datasets.open_images(config, name)


def with_samples(
    config: Config, table: "TableDataset", supplied: InMemoryInputs, dry: bool = False
) -> PartyDataset:
    """A client's table, or its images, with the backbone that reads any text or images."""
    if config.holds(table.party) == "images" or table.party in supplied.images:
        return _with_images(config, table, supplied.images.get(table.party), dry)
    if config.client(table.party).encoder not in BACKBONES:
        return table
    if config.holds(table.party) != "text":
        section = config.section_name(table.party)
        raise InputError(f"{section} has a backbone, but no text. Set {section}.text.")
    return backbones.with_backbone(config, backbones.table_samples(config, table), dry)


def _with_images(
    config: Config, table: "TableDataset", pixels: NDArray[np.uint8] | None, dry: bool
) -> PartyDataset:
    name, section, model = table.party, config.client(table.party), config.model
    if pixels is None or list(pixels.shape[1:]) != section.image_shape:
        needed, given = (
            f"images of the shape {list(shape)}" if shape else "a table"
            for shape in (section.image_shape, None if pixels is None else pixels.shape[1:])
        )
        hint = " Images are given in Python, as an array." * (pixels is None)
        raise InputError(f"client {name!r} needs {needed}, but was given {given}.{hint}")
    if len(pixels) != len(table.keys):
        raise InputError(f"client {name!r} has {len(pixels):,} images and {len(table.keys):,} IDs")
    if section.encoder in BACKBONES:
        return backbones.with_backbone(config, backbones.Samples(name, table.keys, pixels), dry)
    rows, channels, _, width = pixels.shape
    side = width if model.features == "wavelets" else None
    dataset = ImageDataset(name, pixels.reshape(rows, -1), 0, side, model.components, channels)
    dataset.keys = table.keys
    return dataset


def open_server(config: Config, supplied: InMemoryInputs) -> tuple[PartyDataset, Labels, Task]:
    dataset, server = config.data.dataset, config.server
    bounds = (server.label_range[0], server.label_range[1]) if server.label_range else None
    holding: PartyDataset
    if dataset is not None:
        holding, labels = datasets.open_labels(config)
    elif server.label is None:
        raise InputError("server.label is not set. Name the column that is to be predicted.")
    else:
        holding = table = _open_table(config, SERVER, supplied, server.label)
        labels = table.labels(server.label, server.classes, bounds)
        if server.weight:
            labels = replace(labels, weights=_row_weights(table, server.weight, labels))
        if server.split_by:
            labels = _with_times(table, server.split_by, labels)
    weights = _class_weights(server.class_weights, labels.classes) if server.class_weights else None
    task = Task(classes=labels.classes, label_range=bounds, class_weights=weights)
    require_two_classes(server.threshold, task)
    return holding, labels, task


def require_two_classes(rule: Threshold | None, task: Task) -> None:
    if rule is not None and task.outputs != 2:
        has = f"{len(task.classes)} classes" if task.classes else "a regression's values"
        raise InputError(f"server.threshold is for a label of two classes, and this one has {has}")


def _open_table(
    config: Config, name: str, supplied: InMemoryInputs, label: str | None
) -> "TableDataset":
    from dpzv.data import diagnostics, tables
    from dpzv.data.tabular import TableDataset, read_party_table

    section = config.party(name)
    source = supplied.tables.get(name, section.data)
    if source is None:
        raise InputError(f"{config.section_name(name)}.data is not set. Name this party's file.")
    sources = [source] if section.test_data is None else [source, section.test_data]
    parts = [read_party_table(name, section, source, section.id) for source in sources]
    table = parts[0]
    left_out = {table.require(column) for column in section.drop}
    read_apart = [label] if label else config.client(name).text or []
    left_out |= {table.require(column) for column in read_apart}
    if label:
        left_out |= _not_features(config, table, label)
    wanted = table.names if section.use is None else map(table.require, section.use)
    stated: dict[str, encoding.ColumnCode] = {}
    types: dict[str, str] = {}
    for column, facts in section.columns.items():
        found = table.require(column)
        if facts.type:
            types[found] = facts.type
        elif facts.range:
            stated[found] = encoding.stated_range(found, *facts.range)
        else:
            values = dict.fromkeys(map(tables.category_key, facts.categories or ()))
            stated[found] = encoding.stated_categories(found, tuple(values))
    features = [column for column in dict.fromkeys(wanted) if column not in left_out]
    in_use = features + [table.require(column) for column in read_apart]
    if name != SERVER and config.server.label:
        diagnostics.check_label_name(table, in_use, config.server.label)
    if len(parts) == 2:
        diagnostics.check_test_rows(table, parts[1], in_use)
    return TableDataset(parts, features, stated, types)


def _not_features(config: Config, table: "Table", label: str) -> set[str]:
    """The weights, and the dates unless `use` names them: later dates are unlike all training's."""
    server, named = config.server, {table.require(label): "label"}
    for key, column in ("split_by", server.split_by), ("weight", server.weight):
        if column and (other := named.setdefault(table.require(column), key)) != key:
            raise InputError(
                f"server.{key} and server.{other} both name the column {quote(column)}. Each "
                "needs one of its own."
            )
    used = set(map(table.require, server.use or ()))
    return {column for column, key in named.items() if key != "split_by" or column not in used}


def _row_weights(table: "TableDataset", name: str, labels: Labels) -> NDArray[np.float64]:
    from dpzv.data import tables

    weights = np.concatenate([tables.numbers(part, part.require(name)) for part in table.parts])
    valid = (weights >= 0) & (weights <= _HEAVIEST)
    need = f"server.weight needs a number from 0 to {_HEAVIEST:g}"
    _require_cells(table, name, labels.present & ~valid, need)
    return weights


def _with_times(table: "TableDataset", name: str, labels: Labels) -> Labels:
    """Dates, or numbers that rise with time, such as years."""
    from dpzv.data import tables

    first = table.parts[0]
    found = tables.detect(first, first.require(name), np.arange(len(first.ids)))
    read = tables.numbers if found.kind == "number" else tables.dates
    times = np.concatenate([read(part, part.require(name)) for part in table.parts])
    need = "server.split_by needs a date such as 2024-01-31, or a number such as 202401,"
    _require_cells(table, name, labels.present & np.isnan(times), need)
    return replace(labels, times=times, times_are_dates=found.kind != "number")


def _require_cells(table: "TableDataset", name: str, wrong: NDArray[np.bool_], need: str) -> None:
    """`wrong` runs over all the table's parts."""
    for part, own in zip(table.parts, np.split(wrong, [len(table.parts[0].ids)]), strict=False):
        if own.any():
            row = int(own.argmax())
            cell = part.array(name)[row].as_py()
            raise InputError(
                f"{part.where(row)}: column {quote(name)} "
                f"{'is empty' if cell in (None, '') else f'has {quote(str(cell))}'}, but {need} in "
                f"every labelled row. Rows like it: {int(wrong.sum()):,}."
            )


def _class_weights(stated: Mapping[str, float], classes: tuple[str, ...]) -> tuple[float, ...]:
    from dpzv.data.tables import category_key

    weights = {category_key(name): 1.0 for name in classes}
    for name, weight in stated.items():
        key = category_key(name)
        key = key if key in weights else _AS_IN_PYTHON.get(key, key)
        if key not in weights:
            known = ", ".join(map(quote, classes))
            raise InputError(
                f"server.class_weights: {quote(name)} is not one of the classes {known}"
            )
        weights[key] = weight
    return tuple(weights.values())
