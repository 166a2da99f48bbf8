"""The Arrow operations that the readers share.

A stored column is a list of chunks: stripped text, integers, floats, booleans or timestamps.
An empty cell is null.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array: TypeAlias = Any  # an Arrow array, chunked or not; pyarrow's kernels have no type stubs
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

_TRIAL = 32


def is_text(array: Array) -> bool:
    return bool(pa.types.is_string(array.type))


def is_date(array: Array) -> bool:
    return bool(pa.types.is_timestamp(array.type))


def join(chunks: Sequence[Array]) -> Array:
    """One column from its chunks. Where only some are packed as floats, all become text."""
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks)


def tidy(text: Array) -> Array:
    """Strip outer spaces, and make empty cells null."""
    text = pc.utf8_trim_whitespace(text)
    lengths = pc.binary_length(text)
    if pc.min(lengths).as_py() == 0:
        return pc.if_else(pc.equal(lengths, 0), pa.scalar(None, pa.string()), text)
    return text


def try_cast(array: Array, target: Any) -> Array | None:
    """The array as `target`, or None. A few cells go first, because each failure is slow."""
    try:
        array[:_TRIAL].cast(target)
        return array.cast(target)
    except pa.ArrowInvalid:
        return None


def floats(array: Array) -> Floats:
    """A writable copy, with NaN for null."""
    return np.array(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def mask(array: Array) -> Mask:
    """A boolean array, with False for null."""
    return np.array(array.fill_null(False).to_numpy(zero_copy_only=False), dtype=np.bool_)


def matches(text: Array, pattern: str) -> Mask:
    """Which cells match the RE2 `pattern` as a whole."""
    return mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def distinct(array: Array) -> tuple[NDArray[np.int32], Array]:
    """Each cell's code (-1 for null), and the distinct values as text."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), pa.scalar(None, array.type), array)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    encoded = array.dictionary_encode()
    values = encoded.dictionary.cast(pa.string())
    if is_date(array):
        values = pc.replace_substring_regex(values, r"( 00:00:00)?\.0+$", "")
    return encoded.indices.fill_null(-1).to_numpy(), values


def spread(values: Sequence[Any] | NDArray[Any], codes: NDArray[np.int32], null: Any) -> Any:
    """One entry per cell, from one per distinct value and the entry for null."""
    return np.append(np.asarray(values, dtype=type(null)), null)[codes]


def first(rows: Mask) -> int:
    """The position of the first True."""
    return int(np.argmax(rows))
