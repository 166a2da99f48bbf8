import math

import pytest

from dpzv.errors import InputError
from dpzv.report.wording import format_cell


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (None, "bytes", "n/a"),
        (math.nan, "ratio", "n/a"),
        (math.inf, "count", "inf"),
        ("never", "seconds", "never"),
        (1234, "text", "1234"),
        (2_500_000, "bytes", "2.5 MB"),
        (-2_500, "bytes", "-2.5 kB"),
        (0.000012, "seconds", "12.0 µs"),
        (0.25, "seconds", "250 ms"),
        (99.97, "seconds", "100 s"),
        (600, "seconds", "10.0 min"),
        (1.254, "ratio", "1.25×"),
        (12345.6, "ratio", "12,346×"),
        (0.8512, "fraction", "85.1%"),
        (12000, "count", "12,000"),
        (2.5, "count", "2.50"),
    ],
)
def test_a_cell_as_text(value, unit, text):
    assert format_cell(value, unit) == text


def test_an_unknown_unit_is_refused():
    with pytest.raises(InputError, match="'miles' is not a unit"):
        format_cell(1, "miles")
