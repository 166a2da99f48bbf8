"""`bench.json`, as types: a few tables, whose columns have units."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from dpzv import storage
from dpzv.runs.results import Document

Unit = Literal["text", "bytes", "seconds", "ratio", "fraction", "count"]
Value = str | bool | int | float | None


class BenchColumn(Document):
    name: str
    unit: Unit


class BenchTable(Document):
    title: str
    note: str | None = None
    columns: list[BenchColumn]
    rows: list[list[Value]]
    chart: list[str] | None = None  # the columns that the report draws as bars

    @classmethod
    def build(
        cls,
        title: str,
        note: str,
        columns: Mapping[str, Unit],
        rows: Sequence[Sequence[Value]],
        chart: list[str] | None = None,
    ) -> Self:
        return cls(
            title=title,
            note=note,
            columns=[BenchColumn(name=name, unit=unit) for name, unit in columns.items()],
            rows=list(map(list, rows)),
            chart=chart,
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("every row needs one cell for each column")
        for name in self.chart or ():
            if not any(column.name == name and column.unit != "text" for column in self.columns):
                raise ValueError(f"chart names {name!r}, which is not a numeric column")
        return self


class Benchmark(Document):
    format_version: int = storage.FORMAT_VERSION
    benchmark: str = ""
    title: str
    machine: str = ""
    notes: list[str] = Field(default_factory=list)
    tables: list[BenchTable]
