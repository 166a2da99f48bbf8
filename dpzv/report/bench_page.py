"""The page of a benchmark, from the tables in `bench.json`."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, model_validator

from dpzv.config.loading import validate
from dpzv.report import markup
from dpzv.report.cells import format_cell
from dpzv.report.markup import Html
from dpzv.report.wording import Tree
from dpzv.runs.directory import BENCH_FILE


class _Column(BaseModel):
    name: str
    unit: Literal["text", "bytes", "seconds", "ratio", "fraction", "count"]


class _Table(BaseModel):
    title: str
    note: str | None = None
    columns: list[_Column]
    rows: list[list[str | bool | int | float | None]]
    chart: list[str] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("every row needs one cell for each column")
        for name in self.chart or ():
            if not any(column.name == name and column.unit != "text" for column in self.columns):
                raise ValueError(f"chart names {name!r}, which is not a numeric column")
        return self


class _Benchmark(BaseModel):
    title: str
    machine: str = ""
    notes: list[str] = []
    tables: list[_Table]


def bench_page(document: Tree, folder: Path) -> Html:
    bench = validate(_Benchmark, document, str(folder / BENCH_FILE))
    sections = [*map(_section, bench.tables), markup.section("Notes", markup.points(bench.notes))]
    return markup.document("benchmark", bench.title, bench.machine, sections)


def _section(table: _Table) -> Html:
    texts = [
        [format_cell(value, column.unit) for value, column in zip(row, table.columns, strict=True)]
        for row in table.rows
    ]
    names = [column.name for column in table.columns]
    left = [n for n, column in enumerate(table.columns) if column.unit == "text"]
    # A text column that is the same in every row tells no bar from another.
    telling = [n for n in left if len({row[n] for row in texts}) > 1] or left
    labels = [
        ", ".join(text[n] for n in telling if row[n] not in (None, "")) or f"row {number}"
        for number, (row, text) in enumerate(zip(table.rows, texts, strict=True), 1)
    ]
    charts = (
        markup.bars(
            names[n],
            [
                (label, _length(row[n]), text[n])
                for label, row, text in zip(labels, table.rows, texts, strict=True)
            ],
        )
        for n in map(names.index, table.chart or ())
    )
    return markup.section(
        table.title,
        markup.note(table.note or ""),
        markup.table(names, texts, set(left)) or markup.note("No rows."),
        markup.panels(charts),
    )


def _length(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
