"""From a user's file or DataFrame to typed columns. See `docs/tables.md`."""

from dpzv.data.tables.column_types import Detected, detect, plain_cells
from dpzv.data.tables.date_columns import dates
from dpzv.data.tables.grid import Dialect
from dpzv.data.tables.ids import id_mismatch_hint
from dpzv.data.tables.labels import LabelColumn, read_labels
from dpzv.data.tables.number_columns import numbers
from dpzv.data.tables.reader import read_table
from dpzv.data.tables.table import Table, booleans, categories
from dpzv.data.tables.words import category_key
from dpzv.data.tables.writer import write_csv

__all__ = [
    "Detected",
    "Dialect",
    "LabelColumn",
    "Table",
    "booleans",
    "categories",
    "category_key",
    "dates",
    "detect",
    "id_mismatch_hint",
    "numbers",
    "plain_cells",
    "read_labels",
    "read_table",
    "write_csv",
]
