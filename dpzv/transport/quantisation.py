"""Floats in 2, 4 or 8 bits, with a scale of one byte for each row. proto/wire.proto has the format.

A scale for the whole batch would let one row change the others. All the work is done on
[columns, rows], because reductions along a row of a few entries are many times slower.
"""

import numpy as np
from numpy.typing import NDArray

_ZERO, _NOT_FINITE = 0, 255  # the scale bytes of such rows
_PER_OCTAVE, _ONE = 4, 160
_STEPS = np.exp2((np.arange(256) - _ONE) / _PER_OCTAVE).astype(np.float32)
_STEPS[[_ZERO, _NOT_FINITE]] = 0, np.nan
# Four levels hold a Gaussian best at 0.996 σ apart (Max, 1960), and a scale is rounded up.
_TWO_BIT_STEP = 0.92


def quantised_size(rows: int, entries: int, bits: int) -> int:
    """In bytes."""
    return rows + -(-entries * bits // 8)


def quantise(rows: NDArray[np.float32], bits: int) -> NDArray[np.uint8]:
    """[rows, n] to their bytes. A row that is too large for the scales counts as not finite."""
    columns, top = np.ascontiguousarray(rows.T), 2**bits - 1
    with np.errstate(all="ignore"):
        steps = np.maximum(columns.max(0), -columns.min(0)) * (2 / top)
        if bits == 2:  # so few levels are better spent on the bulk than on the largest entry
            squares = np.einsum("cr,cr->r", columns, columns) / len(columns)
            steps = np.minimum(steps, _TWO_BIT_STEP * np.sqrt(squares))
        exponents = np.ceil(np.log2(steps) * _PER_OCTAVE) + _ONE
        scales = np.maximum(np.fmin(exponents, _NOT_FINITE), _ZERO).astype(np.uint8)
        levels = columns * (1 / _STEPS.take(scales))
        if scales.min() == _ZERO or scales.max() == _NOT_FINITE:
            levels[:, (scales == _ZERO) | (scales == _NOT_FINITE)] = 0
        levels += (top + 1) / 2
    planes = np.zeros((8 // bits, -(-levels.size * bits // 8)), np.uint8)
    planes.ravel()[: levels.size] = levels.clip(0, top, out=levels).ravel()
    for index in range(1, len(planes)):
        planes[0] += planes[index] * np.uint8(1 << index * bits)
    return np.concatenate([scales, planes[0]])


def dequantise(data: NDArray[np.uint8], rows: int, entries: int, bits: int) -> NDArray[np.float32]:
    """The reverse, as [rows, entries / rows]. Any bytes of the right length are valid."""
    top, shifts = 2**bits - 1, np.arange(0, 8, bits, dtype=np.uint8)
    codes = (data[rows:] >> shifts[:, None]) & np.uint8(top)
    columns = codes.ravel()[:entries].reshape(-1, rows).astype(np.float32)
    columns -= top / 2
    columns *= _STEPS.take(data[:rows])
    return columns.T
