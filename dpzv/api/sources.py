"""Arrays, tensors and Hugging Face data sets as the parties' tables, aligned by ID or position."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpzv.api import arguments
from dpzv.config import SERVER
from dpzv.data.tables.grid import is_id
from dpzv.errors import InputError
from dpzv.text import quote

POSITION = "row_position"  # the ID column of a run whose rows are aligned by position

_CHANNELS = (1, 3)
_KINDS = "a DataFrame, a path, a NumPy array, a tensor or a datasets.Dataset"


@dataclass(frozen=True)
class Source:
    """One party's rows. Those of images have a table too, which holds only their IDs."""

    table: "pd.DataFrame | Path"
    given_as: str  # "path", "frame", "series", "dataset" or "array"
    images: NDArray[np.uint8] | None = None  # [rows, channels, height, width]

    @property
    def names(self) -> list[str]:
        """Of the columns and the index's levels. Not for a path."""
        assert not isinstance(self.table, Path)
        labels = [*self.table.columns, *self.table.index.names]
        return [arguments.column_name(label) for label in labels if label is not None]

    @property
    def rows(self) -> int:
        assert not isinstance(self.table, Path)
        return len(self.table)

    def has(self, ids: Sequence[str]) -> bool:
        """Whether it has any of these ID columns. A file must."""
        return self.given_as == "path" or any(is_id(name, ids) for name in self.names)


def read_all(value: Any, argument: str) -> dict[str, Source]:
    named = arguments.by_party(value, argument)
    return {party: read(each, f"{argument}[{party!r}]") for party, each in named.items()}


def read(value: Any, argument: str) -> Source:
    if isinstance(value, str | bytes | os.PathLike):
        return Source(arguments.path(value, argument, "table.csv"), "path")
    if isinstance(value, pd.DataFrame):
        return Source(value, "frame")
    if isinstance(value, pd.Series):
        return Source(value.to_frame(), "series")
    if _is(value, "datasets", "Dataset"):
        return _from_dataset(value, argument)
    if _is(value, "datasets", "DatasetDict"):
        raise InputError(f"{argument} has the splits {', '.join(map(str, value))}. Pass one.")
    if _is(value, "torch", "Tensor"):
        tensor = value.detach().cpu().to_dense()
        narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bfloat16
        value = (tensor.float() if narrow else tensor).numpy()
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise InputError(f"{argument} must be {_KINDS} (got {type(value).__name__})")
    if value.ndim > 2:
        return Source(pd.DataFrame(index=range(len(value))), "array", _pixels(value, argument))
    return Source(pd.DataFrame(value), "array")


def read_server(value: Any, label: Any) -> tuple[Source, Any]:
    """The server's rows, and their label column. A vector is the labels, which `label` names."""
    if isinstance(value, list | tuple | pd.Categorical | pd.Index):
        value = pd.Series(value)
    source = read(value, SERVER)
    table = source.table
    if isinstance(table, Path) or source.given_as not in ("array", "series"):
        return source, label
    if table.shape[1] == 1:
        return replace(source, table=table.set_axis([label], axis=1)), label
    if isinstance(table.columns, pd.RangeIndex) and source.images is None:
        width = table.shape[1]
        if label not in map(str, range(-width, width)):
            raise InputError(
                f"server is an array of {width} columns, so label must be the position of the "
                f"labels' column, as in label=-1 (got {label!r}). Or pass the labels alone."
            )
        return source, str(int(label) % width)
    return source, label


def by_position(sources: Mapping[str, Source], ids: Mapping[str, Sequence[str]]) -> bool:
    """Whether no party has its ID, and so the rows must be aligned by position.

    DataFrames alone never are: there, a missing ID column is likelier to be a wrong name.
    """
    have = [party for party, source in sources.items() if source.has(ids[party])]
    lack = [party for party in sources if party not in have]
    if all(sources[party].given_as == "frame" for party in lack):
        return False  # the reader names any column that is missing
    if have:
        raise InputError(
            f"party {have[0]!r} has the ID column {quote(ids[have[0]][0])}, and party {lack[0]!r} "
            "has none, so their rows cannot be aligned. Give every party its IDs. Or, if all hold "
            "the same rows in the same order, give none any."
        )
    return True


def require_no_shared_column(sources: Mapping[str, Source]) -> None:
    """A column that all the tables with names share is probably an ID under another name."""
    named = [s.names for s in sources.values() if s.given_as in ("frame", "dataset")]
    for name in set.intersection(*map(set, named)) if len(named) > 1 else ():
        raise InputError(
            f"several parties have a column {quote(name)}. If it is the ID, pass id={name!r}. If "
            "all hold the same rows in the same order, pass id=None."
        )


def numbered(sources: Mapping[str, Source], ids: Mapping[str, Sequence[str]]) -> dict[str, Source]:
    """With each row's position in its party's ID columns."""
    frames = {}
    for party, source in sources.items():
        if isinstance(source.table, Path):
            raise InputError(
                f"party {party!r} is given as a file, and files are aligned by ID alone. Load it "
                "as a DataFrame, or give every party its IDs."
            )
        if source.has(ids[party]):
            raise InputError(f"party {party!r} has a column {quote(ids[party][0])}. Rename it.")
        frames[party] = source.table
    if len(set(map(len, frames.values()))) > 1:
        lengths = ", ".join(f"{party!r} has {len(frame):,}" for party, frame in frames.items())
        raise InputError(
            f"rows without IDs are aligned by position, so every party needs as many: {lengths}"
        )
    indexed = [party for party in frames if sources[party].given_as in ("frame", "series")]
    for party in indexed[1:]:
        first, other = frames[indexed[0]].index, frames[party].index
        if not first.equals(other) and set(first) == set(other):
            raise InputError(
                f"parties {indexed[0]!r} and {party!r} have the same index in different orders, "
                "and rows without IDs are aligned by position. Use sort_index() on both, or "
                "reset_index(drop=True) if the order is right."
            )
    found = {}
    for party, frame in frames.items():
        rows = np.arange(len(frame))
        index = pd.MultiIndex.from_arrays([rows] * len(ids[party]), names=ids[party])
        found[party] = replace(sources[party], table=frame.set_axis(index))
    return found


def images_of(
    sources: Mapping[str, Source], ids: Mapping[str, Sequence[str]]
) -> dict[str, NDArray[np.uint8]]:
    images = {party: each.images for party, each in sources.items() if each.images is not None}
    for party in images:
        if party == SERVER:
            raise InputError("the server cannot hold images. Give them to a client.")
        for name in (name for name in sources[party].names if not is_id(name, ids[party])):
            raise InputError(
                f"client {party!r} holds images, so it cannot use its column {quote(name)} too. "
                "Remove that column, or give it to another party."
            )
    return images


def require_known_columns(party: str, source: Source, known: Collection[str]) -> None:
    """An array's columns have no names, so one more than in training may have moved the rest."""
    if any(not is_id(name, list(known)) for name in source.names):
        raise InputError(
            f"the array of party {party!r} has more columns than in training. Pass the same "
            "columns in the same order."
        )


def _is(value: Any, library: str, kind: str) -> bool:
    """Without importing the library: whoever has such a value has done so."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _from_dataset(dataset: Any, argument: str) -> Source:
    """A column of vectors becomes a column for each entry, and a class that is -1 is missing."""
    import datasets

    flat = dataset.with_format(None).flatten()
    parts, images = [pd.DataFrame(index=range(len(flat)))], []
    for name, feature in flat.features.items():
        column = flat.select_columns(name)
        if isinstance(feature, datasets.Value):
            parts.append(column.to_pandas())
        elif isinstance(feature, datasets.ClassLabel):
            codes = column.to_pandas()[name].astype("Int64")
            parts.append(codes.mask(codes < 0).astype("category").to_frame())
        else:
            where = f"column {quote(name)} of {argument}"
            keep = {"dtype": np.uint8} if isinstance(feature, datasets.Image) else {}
            values = np.asarray(column.with_format("numpy", **keep)[:][name])
            if values.dtype == object or values.ndim < 2:
                raise InputError(
                    f"{where} must hold vectors of one length, or images of one size and mode. "
                    "Make them so with Dataset.map, or remove the column."
                )
            if values.ndim == 2:
                parts.append(pd.DataFrame(values).add_prefix(f"{name} "))
            else:
                images.append(_pixels(values, where))
    if len(images) > 1:
        raise InputError(f"{argument} has {len(images)} columns of images. A client can hold one.")
    return Source(pd.concat(parts, axis=1), "dataset", images[0] if images else None)


def _pixels(values: NDArray[Any], argument: str) -> NDArray[np.uint8]:
    """[rows, channels, height, width]. The type alone sets the scale, so that rows never mix."""
    shape = list(values.shape)
    if values.ndim == 3:
        values = values[:, None]
    elif values.ndim == 4 and shape[1] not in _CHANNELS:
        values = values.transpose(0, 3, 1, 2)
    as_table = "If they are not images, reshape them to [rows, columns]."
    if values.ndim != 4 or values.shape[1] not in _CHANNELS or not values.size:
        raise InputError(
            f"{argument} has the shape {shape}. Images are [rows, height, width], or have 1 or 3 "
            f"channels before or after those two. {as_table}"
        )
    top = {"b": 1, "f": 1, "i": 255, "u": 255}.get(values.dtype.kind)
    if top is None or not (values.min() >= 0 and values.max() <= top):
        found = f" from {values.min():g} to {values.max():g}" if top else ""
        raise InputError(
            f"{argument} holds {values.dtype}{found}. Pixels are integers from 0 to 255, or floats "
            f"from 0 to 1, and are not normalised. {as_table}"
        )
    return np.array(
        values if top == 255 else np.rint(values * np.float32(255)), np.uint8, order="C"
    )
