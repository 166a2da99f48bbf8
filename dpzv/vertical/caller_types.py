"""Predictions in the types of the caller's own IDs and labels, which a run holds as text."""

import datetime
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from dpzv.config import SERVER, Config

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# Only what prints back the same: "007" is a code.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_TRUTH = {"true": True, "false": False}


def label_values(
    config: Config, tables: Mapping[str, Any], classes: Sequence[str]
) -> list[Any] | None:
    """Each class as the server's table holds it, fit for JSON. None if that table has no types."""
    label = config.server.label
    if label is None or config.data.dataset or not classes:
        return None
    frame = _typed_columns(tables.get(SERVER, config.server.data), [label])
    if frame is None:
        return None
    from dpzv.data.tables.frames import object_text

    # The commonest spelling of a class comes last, and so stands for it.
    found = frame.iloc[:, 0].value_counts(ascending=True).index.tolist()
    values = {_class_key(object_text(value)): _to_json(value) for value in found}
    others = classes if any(isinstance(value, str) for value in found) else _parsed(classes)
    return [
        values.get(_class_key(name), other) for name, other in zip(classes, others, strict=True)
    ]


def with_caller_types(
    scores: "DataFrame",
    missing_ids: Mapping[str, Sequence[str]],
    config: Config,
    tables: Mapping[str, Any],
    record: Mapping[str, Any],
) -> "DataFrame":
    """`missing_ids` has the ID columns of the unscored rows. `record` is the server's run.json."""
    from pandas import DataFrame

    typed, names, lacking = scores.copy(), list(missing_ids), DataFrame(missing_ids)
    if classes := record["setup"]["task"]["classes"]:
        values = map(_from_json, record.get("label_values") or _parsed(classes))
        typed["prediction"] = scores["prediction"].map(dict(zip(classes, values, strict=True)))
    parties = [party for party in (SERVER, *config.client_names) if party in tables]
    found = (_typed_columns(tables[party], config.party(party).id_columns) for party in parties)
    originals = [_by_key(ids) for ids in found if ids is not None and ids.shape[1] == len(names)]
    scored = _by_key(scores[names]).index if originals else None
    if (known := _covering(originals, scored)) is not None:
        ids = known.loc[scored].reset_index(drop=True)
        for name, (_, column) in zip(names, ids.items(), strict=True):
            typed[name] = column
        unscored = _rows(_by_key(lacking)) if len(lacking) else {}
        for ids in reversed(originals):
            unscored |= _rows(ids[ids.index.isin(list(unscored))])
    else:
        for name in names:
            cells = _parsed([*scores[name], *lacking[name]])
            typed[name], lacking[name] = cells[: len(scores)], cells[len(scores) :]
        unscored = _rows(lacking)
    lackers = scores.attrs["missing"].values()
    typed.attrs["missing"] = dict(zip(unscored.values(), lackers, strict=True))
    return typed


def _covering(tables: Sequence["DataFrame"], keys: Any) -> "DataFrame | None":
    """The IDs of the first few `tables` that hold all `keys`. Only a fallback needs a second."""
    from pandas import concat

    for count in range(1, len(tables) + 1):
        ids = concat(tables[:count])
        if keys.isin(ids.index).all():
            return ids[~ids.index.duplicated()]
    return None


def _typed_columns(source: Any, names: Sequence[str]) -> "DataFrame | None":
    """These columns of a DataFrame or a Parquet file. Other files have no types to give."""
    import pandas
    import pyarrow.parquet

    from dpzv.data.tables.words import name_key

    keys = [name_key(name) for name in names]
    if isinstance(source, str | PathLike):
        try:
            stored = pyarrow.parquet.read_schema(source).names
            source = pandas.read_parquet(source, columns=[n for n in stored if name_key(n) in keys])
        except (OSError, ValueError, pyarrow.ArrowException):
            return None
    columns: dict[str, Series] = {}
    levels = (source.index.get_level_values(level) for level in range(source.index.nlevels))
    for label, column in [*((level.name, level.to_series()) for level in levels), *source.items()]:
        text = " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        columns[name_key(text)] = column
    if not all(key in columns for key in keys):
        return None
    return pandas.DataFrame({key: columns[key].reset_index(drop=True) for key in keys})


def _by_key(ids: "DataFrame") -> "DataFrame":
    """These ID columns, indexed by the key under which a run knows each row."""
    from dpzv.data.tables import read_table
    from dpzv.data.tabular import TableDataset

    names = [f"id{place}" for place in range(ids.shape[1])]
    blank = ids.isna() | ids.astype(str).map(lambda cell: not str(cell).strip())
    rows = ids[~blank.all(axis=1)].drop_duplicates().set_axis(names, axis=1)
    table = read_table(
        SERVER, rows.assign(place=range(len(rows))), names if names[1:] else names[0]
    )
    places = [int(place) for place in table.texts("place")]
    return rows.iloc[places].set_axis(TableDataset([table]).keys)


def _rows(ids: "DataFrame") -> dict[Any, Any]:
    """Each row's ID by its index. An ID of several columns is a tuple."""
    rows = ids.itertuples(name=None)
    return {index: cells[0] if len(cells) == 1 else tuple(cells) for index, *cells in rows}


def _parsed(texts: Sequence[str]) -> list[Any]:
    """Integers, floats or booleans if all of `texts` are, much as pandas reads a CSV file."""
    if all(map(_INTEGER.fullmatch, texts)):
        return [int(text) for text in texts]
    if all(map(_DECIMAL.fullmatch, texts)):
        return [float(text) for text in texts]
    if all(text.lower() in _TRUTH for text in texts):
        return [_TRUTH[text.lower()] for text in texts]
    return list(texts)


def _class_key(text: str) -> str:
    from dpzv.data.tables import category_key

    return category_key(text.strip().removesuffix("."))


def _to_json(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return {"time" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    finite = isinstance(value, float) and abs(value) < float("inf")
    return value if finite or isinstance(value, int | str) else str(value)


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "date" in value:
        return datetime.date.fromisoformat(value["date"])
    return datetime.datetime.fromisoformat(value["time"])
