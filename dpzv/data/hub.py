"""Data sets through `datasets`: by their name on the Hugging Face Hub, or from a folder."""

import os
from typing import Any

from dpzv.errors import InputError
from dpzv.text import cause, quote


def load_splits(name: str, label: str) -> dict[str, Any]:
    """The splits of "owner/name" or "owner/name:subset" that have labels in the column `label`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    path, _, subset = (name, "", "") if os.path.isdir(name) else name.partition(":")
    try:
        saved = os.path.isfile(os.path.join(path, "dataset_dict.json"))
        found = (
            datasets.load_from_disk(path) if saved else datasets.load_dataset(path, subset or None)
        )
    except Exception as error:
        raise InputError(
            f"data.hub: cannot load {name!r} ({cause(error)}). Check the name, or "
            "set data.root to the data set's files."
        ) from error
    splits = {
        str(part): split
        for part, split in found.items()
        if label in split.column_names and any(labels(split, label))
    }
    if not splits:
        columns = ", ".join(map(quote, next(iter(found.values())).column_names))
        raise InputError(
            f"data.hub: {name!r} has no labels in a column {quote(label)}. Set server.label to one "
            f"of {columns}."
        )
    return splits


def labels(split: Any, label: str) -> list[str]:
    """Each row's class by name, and "" where it has none."""
    names, values = getattr(split.features[label], "names", None), split.data[label].to_pylist()
    if names is None:
        return ["" if value is None else str(value) for value in values]
    return ["" if value is None or value < 0 else names[value] for value in values]
