"""From a table's typed columns to numbers of about unit size."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dpzv.record import Record

Matrix = NDArray[np.float32]
Numbers = NDArray[np.float64]
Categories = tuple[NDArray[np.int32], list[str]]  # codes, with -1 for missing, and their values

_MOST_VALUES = 100  # of a category column; rarer ones share the all-zero code
_BOUND = 3.0


class ColumnFormat(Record):
    """How a column's cells are written. None means that nothing showed it."""

    decimal: str | None = None
    date_order: str | None = None
    units: tuple[str, ...] | None = None  # "%" or currencies; empty for bare numbers


class ColumnCode(Record):
    """How one column of a table turns into numbers."""

    name: str
    kind: Literal["number", "category", "boolean", "date", "dropped"]
    stated: bool = False  # by the config, so nothing was fitted
    reason: str = ""  # why it is dropped
    centre: float = 0.0
    spread: float = 1.0
    edges: tuple[float, ...] = ()  # between quantile bins
    missing: bool = False  # whether a missing cell has an indicator of its own
    values: tuple[str, ...] = ()
    means: tuple[float, ...] = ()  # subtracted from the indicators
    format: ColumnFormat = ColumnFormat()  # in the training file
    extent: tuple[float, float] | None = None  # of the training rows; only notices use it


def fit_numbers(code: ColumnCode, values: Numbers, bins: int) -> ColumnCode:
    known = values[~np.isnan(values)]
    # Trimming first keeps one wild value from flattening the rest of the column.
    trimmed = np.clip(known, *np.quantile(known, [0.01, 0.99], method="nearest"))
    basis = trimmed if trimmed.min() < trimmed.max() else known
    size = float(np.abs(basis).max()) or 1.0  # squares of raw values could overflow
    edges: tuple[float, ...] = ()
    if bins and len(np.unique(known)) > 2:
        cuts = np.unique(np.quantile(known, np.arange(1, bins) / bins, method="lower"))
        edges = tuple(cuts[cuts < known.max()].tolist())
    code = code.model_copy(
        update={
            "centre": float((basis / size).mean()) * size,
            "spread": float((basis / size).std()) * size or 1.0,
            "edges": edges,
            "extent": (float(known.min()), float(known.max())),
            "missing": len(known) < len(values),
        }
    )
    return _centred(code, _number_indicators(code, values))


def fit_categories(code: ColumnCode, column: Categories) -> ColumnCode:
    codes, values = column
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    common = sorted((-count, value) for count, value in zip(counts, values, strict=True) if count)
    kept = tuple(sorted(value for _, value in common[:_MOST_VALUES]))
    code = code.model_copy(update={"values": kept, "missing": bool((codes < 0).any())})
    return _centred(code, _category_indicators(code, column))


def stated_range(name: str, low: float, high: float) -> ColumnCode:
    """Scaled as if the values were spread evenly over the range."""
    spread = (high - low) / 12**0.5
    return ColumnCode(
        name=name, kind="number", stated=True, centre=low / 2 + high / 2, spread=spread
    )


def usual_range(code: ColumnCode) -> tuple[float, float]:
    """A number's stated range, or else that of its training rows."""
    # A run may have stored no extent. Five spreads out, the squashing has flattened a value.
    half = code.spread * (3**0.5 * (1 + 1e-9) if code.stated else 5)
    return code.extent or (code.centre - half, code.centre + half)


def stated_categories(name: str, values: tuple[str, ...]) -> ColumnCode:
    means = (1 / len(values),) * len(values)
    return ColumnCode(name=name, kind="category", stated=True, values=values, means=means)


def width(code: ColumnCode) -> int:
    return len(code.means) + (code.kind not in ("category", "dropped"))


def encode_numbers(code: ColumnCode, values: Numbers) -> Matrix:
    """[rows, width]: the standardised and squashed value, then its indicators."""
    indicators: Matrix = _number_indicators(code, values) - np.array(code.means, np.float32)
    return np.column_stack([squashed(code, values), indicators])


def squashed(code: ColumnCode, values: Numbers) -> Matrix:
    """[rows]: standard scores, bent so as to stay within ±3. A missing value is 0."""
    with np.errstate(over="ignore"):
        standard = np.nan_to_num((values - code.centre) / code.spread)
    return (_BOUND * np.tanh(standard / _BOUND)).astype(np.float32)


def encode_categories(code: ColumnCode, column: Categories) -> Matrix:
    """[rows, width]. A value that training never saw sets no indicator."""
    return _category_indicators(code, column) - np.array(code.means, np.float32)


def category_slots(code: ColumnCode, column: Categories) -> NDArray[np.int64]:
    """[rows]: positions in `code.values`, with one past the last for missing and -1 for others."""
    codes, values = column
    known = {value: slot for slot, value in enumerate(code.values)}
    return np.array([*(known.get(value, -1) for value in values), len(known)])[codes]


def _centred(code: ColumnCode, indicators: NDArray[np.bool_]) -> ColumnCode:
    return code.model_copy(update={"means": tuple(indicators.mean(0).tolist())})


def _number_indicators(code: ColumnCode, values: Numbers) -> NDArray[np.bool_]:
    bins = len(code.edges) + 1 if code.edges else 0
    slot = np.searchsorted(code.edges, values) if bins else np.full(len(values), -1)
    return _one_hot(np.where(np.isnan(values), bins, slot), bins + code.missing)


def _category_indicators(code: ColumnCode, column: Categories) -> NDArray[np.bool_]:
    return _one_hot(category_slots(code, column), len(code.values) + code.missing)


def _one_hot(slots: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    hot: NDArray[np.bool_] = slots[:, None] == np.arange(count)
    return hot
