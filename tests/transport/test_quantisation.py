import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.transport.quantisation import dequantise, quantise, quantised_size


def through(rows, bits):
    data = quantise(rows, bits)
    assert len(data) == quantised_size(len(rows), rows.size, bits)
    return dequantise(data, len(rows), rows.size, bits)


def gaussian(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    sizes = 10 ** random.uniform(-6, 4, (rows, 1))
    return (random.normal(size=(rows, columns)) * sizes).astype(np.float32)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([4, 8]), st.integers(0, 99))
def test_an_entry_is_within_half_a_step_of_its_value(rows, columns, bits, seed):
    values = gaussian(rows, columns, seed)
    half_step = 2**0.25 * np.abs(values).max(1, keepdims=True) / (2**bits - 1)
    assert (np.abs(through(values, bits) - values) <= half_step * 1.001).all()


@pytest.mark.parametrize("columns", [1, 2, 32, 256])
def test_two_bits_hold_a_gaussian_as_well_as_four_even_levels_can(columns):
    values = gaussian(2000, columns)
    errors = np.square(through(values, 2) - values).sum(1) / np.square(values).sum(1)
    assert errors.mean() < 0.125  # the optimum for a known σ is 0.119 (Max, 1960)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("wild", [0.0, 1e-30, 1e30, math.nan, math.inf, -math.inf])
def test_a_wild_row_changes_no_other_and_arrives_as_zero_or_nan(bits, wild):
    values = gaussian(5, 7)
    changed = values.copy()
    changed[2] = wild if abs(wild) < 1 else [wild, *values[2, 1:]]
    found = through(changed, bits)
    assert np.array_equal(np.delete(found, 2, 0), np.delete(through(values, bits), 2, 0))
    assert (found[2] == 0).all() if abs(wild) < 1 else np.isnan(found[2]).all()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_any_bytes_mean_what_the_protocol_file_says(bits):
    rows, columns = 5, 3
    size = quantised_size(rows, rows * columns, bits)
    data = np.random.default_rng(bits).integers(1, 255, size, np.uint8)
    found, codes = dequantise(data, rows, rows * columns, bits), data[rows:].tolist()
    for index in range(rows * columns):
        code = (codes[index % len(codes)] >> bits * (index // len(codes))) % 2**bits
        column, row = divmod(index, rows)
        value = (code - (2**bits - 1) / 2) * 2 ** ((int(data[row]) - 160) / 4)
        assert found[row, column] == pytest.approx(value, rel=1e-6, abs=0)
