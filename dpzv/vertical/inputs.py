"""Opening one party's own data, and no other's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dpzv.config import SERVER, Config
from dpzv.config.backbones import BACKBONES
from dpzv.data import encoding
from dpzv.data.dataset import Labels, PartyDataset
from dpzv.errors import InputError
from dpzv.models.custom import ModuleSource
from dpzv.models.task import Task
from dpzv.text import quote
from dpzv.vertical import backbones, datasets

if TYPE_CHECKING:
    from dpzv.data.tabular import TableDataset

_AS_IN_PYTHON = {"0": "false", "1": "true", "false": "0", "true": "1"}  # where True == 1


@dataclass(frozen=True)
class InMemoryInputs:
    """What a Python caller gives in place of files and factories, by party."""

    tables: Mapping[str, Any] = field(default_factory=dict)
    modules: Mapping[str, ModuleSource] = field(default_factory=dict)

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
        return with_text(config, _open_table(config, name, supplied, label=None), dry)
    if config.client(name).encoder in BACKBONES:
        return backbones.with_backbone(config, backbones.dataset_samples(config, name), dry)
    return datasets.open_images(config, name)


def with_text(config: Config, table: "TableDataset", dry: bool = False) -> PartyDataset:
    """A client's table, with the backbone that reads its text if it has any."""
    if config.client(table.party).encoder not in BACKBONES:
        return table
    if config.holds(table.party) != "text":
        section = config.section_name(table.party)
        raise InputError(f"{section} has a backbone, but no text. Set {section}.text.")
    return backbones.with_backbone(config, backbones.table_samples(config, table), dry)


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
    weights = _class_weights(server.class_weights, labels.classes) if server.class_weights else None
    return holding, labels, Task(classes=labels.classes, label_range=bounds, class_weights=weights)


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
