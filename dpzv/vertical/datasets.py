"""Opening a party's share of a data set that the config names."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpzv.config import SERVER, Config
from dpzv.data import partition
from dpzv.data.catalogue import DATASETS, Images, Texts
from dpzv.data.dataset import Labels, PartyDataset, numbered_keys
from dpzv.data.downloads import dataset_root
from dpzv.data.images import dataset as images

if TYPE_CHECKING:
    from dpzv.data.images.sources import RawImage
    from dpzv.data.texts import Corpus


def open_labels(config: Config) -> tuple[PartyDataset, Labels]:
    name, stated = str(config.data.dataset), config.server.classes
    dataset = DATASETS[name]
    if isinstance(dataset, Texts):
        corpus = _corpus(config, SERVER, dataset)
        labels, test_rows = corpus.classes(SERVER, stated), corpus.test_rows
    elif dataset.grey:
        return images.read_image_labels(SERVER, name, _root(config))
    else:
        from dpzv.data.images.decode import read_classes

        labels, test_rows = read_classes(_raw_images(config), stated)
    return images.without_features(SERVER, len(labels.values), test_rows), labels


def open_images(config: Config, client: str) -> PartyDataset:
    """For an encoder without a backbone."""
    name, names, model = str(config.data.dataset), config.client_names, config.model
    dataset, wavelets = DATASETS[name], model.features == "wavelets"
    assert isinstance(dataset, Images)
    if dataset.grey and config.data.cut != "patches":
        pixels = partition.strip(dataset.side, names.index(client), len(names))
        return images.read_strip(client, name, _root(config), pixels, wavelets, model.components)
    values, test_rows = read_pixels(config, client)
    rows, channels, _, width = values.shape
    side = width if wavelets else None
    flat = values.reshape(rows, -1)
    return images.ImageDataset(client, flat, test_rows, side, model.components, channels)


def read_pixels(config: Config, client: str) -> tuple[NDArray[np.uint8], int]:
    """[rows, channels, height, width], and how many of the last rows are test rows."""
    name, names = str(config.data.dataset), config.client_names
    dataset = DATASETS[name]
    assert isinstance(dataset, Images)
    side = config.data.side or dataset.side
    box = partition.box(side, names.index(client), len(names), config.data.cut == "patches")
    if dataset.grey:
        return images.read_grey(name, _root(config), box)
    from dpzv.data.images.decode import read_crops

    return read_crops(_raw_images(config), side, box)


def read_passages(config: Config, client: str) -> tuple[list[str], partition.Columns]:
    """The rows' keys, and the client's columns of text."""
    dataset, names = DATASETS[str(config.data.dataset)], config.client_names
    assert isinstance(dataset, Texts)
    corpus = _corpus(config, client, dataset)
    keys = numbered_keys(len(corpus.labels), corpus.test_rows)
    return keys, partition.passage(corpus.columns, names.index(client), len(names))


def _root(config: Config) -> Path:
    return dataset_root(str(config.data.dataset), config.data.root)


def _raw_images(config: Config) -> Iterable["RawImage"]:
    from dpzv.data.images import sources

    if config.data.hub:
        return sources.from_hub(config.data.hub, config.server.label or "label")
    return sources.from_files(str(config.data.dataset), _root(config))


def _corpus(config: Config, party: str, dataset: Texts) -> "Corpus":
    from dpzv.data import texts
    from dpzv.data.tabular import dialect_of

    data, label = config.data, config.server.label
    columns = data.text or dataset.columns
    local = data.root or os.path.exists(_root(config))
    if hub := data.hub or (None if local else dataset.hub):
        return texts.from_hub(hub, columns, label or "label")
    dialect = dialect_of(config.server)
    return texts.from_files(party, _root(config), columns, label or dataset.label, dialect)
