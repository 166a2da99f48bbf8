"""A benchmark's tables as text, and its page."""

import math

from dpzv.report.rendering import render
from dpzv.report.wording import Bars, Table, format_cell
from dpzv.runs.bench_results import Benchmark, BenchTable, Value


def bench_page(bench: Benchmark) -> str:
    tables = [(each, as_text(each), _text_columns(each), _charts(each)) for each in bench.tables]
    return render("bench.html", bench=bench, tables=tables)


def as_text(table: BenchTable) -> Table:
    units = [column.unit for column in table.columns]
    rows = [list(map(format_cell, row, units)) for row in table.rows]
    return Table([column.name for column in table.columns], rows, units.count("text"))


def _text_columns(table: BenchTable) -> list[int]:
    return [n for n, column in enumerate(table.columns) if column.unit == "text"]


def _charts(table: BenchTable) -> list[Bars]:
    names, texts, _ = as_text(table)
    left, rows = _text_columns(table), list(zip(table.rows, texts, strict=True))
    # A text column that is the same in every row tells no bar from another.
    telling = [n for n in left if len({row[n] for row in texts}) > 1] or left
    labels = [
        ", ".join(text[n] for n in telling if row[n] not in (None, "")) or f"row {number}"
        for number, (row, text) in enumerate(rows, 1)
    ]
    return [
        Bars(
            names[n],
            [
                (label, _length(row[n]), text[n])
                for label, (row, text) in zip(labels, rows, strict=True)
            ],
        )
        for n in map(names.index, table.chart or ())
    ]


def _length(value: Value) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
