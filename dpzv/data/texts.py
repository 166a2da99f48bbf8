"""A labelled data set of text, from tables on disk or through `datasets`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpzv.data import hub, predefined_splits, tables
from dpzv.data.dataset import Labels
from dpzv.errors import InputError
from dpzv.text import quote

_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx"}
_SAMPLED_CELLS = 200


@dataclass(frozen=True)
class Corpus:
    """Columns of text and each row's label as it is spelled. The last rows are test rows."""

    columns: list[list[str]]
    labels: list[str]
    test_rows: int

    def classes(self, party: str, stated: Sequence[str] | None) -> Labels:
        import pandas

        frame = pandas.DataFrame({"id": np.arange(len(self.labels)), "label": self.labels})
        found = tables.read_labels(tables.read_table(party, frame, "id"), "label", stated, None)
        return Labels(found.values, found.present, found.classes, stated is not None)


def table_files(root: Path) -> list[Path]:
    """`root` if it is a file, or else its tables. One that lies unpacked too is listed once."""
    files = sorted(filter(_is_table, root.iterdir())) if root.is_dir() else [root]
    if not root.exists() or not files:
        what = "holds no CSV, TSV, Parquet or xlsx file" if root.exists() else "does not exist"
        raise InputError(f"data.root: {root} {what}. Set data.root, or DPZV_DATA.")
    return [file for file in files if file.suffix != ".gz" or file.with_suffix("") not in files]


def glue_files(root: Path) -> dict[str, Path]:
    """The "train" and "test" tables. GLUE keeps its test labels secret, so `dev` stands in."""
    files = sorted(table_files(root), key=lambda file: ".tsv" in file.suffixes)
    by_stem = {file.name.partition(".")[0]: file for file in files}
    found = {}
    for part, stems in {"train": ["train"], "test": ["dev", "heldout"]}.items():
        if not (named := [by_stem[stem] for stem in stems if stem in by_stem]):
            raise InputError(f"data.root: {root} has no {stems[0]}.tsv, gzipped or plain")
        found[part] = named[0]
    return found


def from_files(
    party: str, root: Path, columns: Sequence[str], label: str, dialect: tables.Dialect
) -> Corpus:
    """`root` is one table, or a folder of them. Without `columns`, those with sentences count."""
    files = table_files(root)
    held_out = predefined_splits.held_out([file.name for file in files])
    found: dict[str, list[list[str]]] = {}
    for file in sorted(files, key=lambda file: file.name in held_out):
        table = tables.read_table(party, file, None, dialect)
        if file.name in held_out and table.find(label) is None:
            continue  # a competition's test file
        others = [name for name in table.names if name != table.require(label)]
        sample = {name: table.texts(name, _SAMPLED_CELLS) for name in others if not columns}
        columns = columns or _prose(sample, str(file))
        found[file.name] = [table.texts(name) for name in (*columns, label)]
        for notice in table.notices:
            logging.getLogger(f"dpzv.{party}").warning("%s", notice)
    return _corpus(found)


def from_hub(name: str, columns: Sequence[str], label: str) -> Corpus:
    found: dict[str, list[list[str]]] = {}
    for part, split in hub.load_splits(name, label).items():
        sample = split[:_SAMPLED_CELLS]
        columns = columns or _prose({n: sample[n] for n in sample if n != label}, name)
        for column in (column for column in columns if column not in sample):
            known = ", ".join(map(quote, sample))
            raise InputError(f"data.text: {name!r} has no column {quote(column)}, only {known}")
        texts = [[str(cell or "") for cell in split.data[c].to_pylist()] for c in columns]
        found[part] = [*texts, hub.labels(split, label)]
    return _corpus(found)


def _is_table(file: Path) -> bool:
    suffixes = {suffix.lower() for suffix in file.suffixes}
    return file.is_file() and not file.name.startswith((".", "~$")) and bool(suffixes & _SUFFIXES)


def _prose(sample: Mapping[str, Sequence[object]], origin: str) -> list[str]:
    """The columns in which most filled cells have several words."""

    def spaced(cells: Sequence[object]) -> Iterator[int]:
        return (1 if isinstance(c, str) and " " in c else -1 for c in cells if c)

    if columns := [name for name, cells in sample.items() if sum(spaced(cells)) > 0]:
        return columns
    raise InputError(f"{origin} has no column of sentences. Name its text in data.text.")


def _corpus(found: Mapping[str, list[list[str]]]) -> Corpus:
    """`found` has each part's columns, the last of which is the label."""
    held_out = predefined_splits.held_out(found)
    rows = [row for columns in found.values() for row in zip(*columns, strict=True)]
    is_test = [part in held_out for part, columns in found.items() for _ in columns[0]]
    digests = [predefined_splits.digest(cell.encode() for cell in row[:-1]) for row in rows]
    ordered = (rows[row] for row in predefined_splits.order(digests, is_test))
    *columns, labels = map(list, zip(*ordered, strict=True))
    return Corpus(columns, labels, sum(is_test))
