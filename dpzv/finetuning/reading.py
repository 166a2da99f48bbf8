"""From a config to its corpus: a known data set, tables, JSON, or plain text."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas
import pyarrow.parquet

from dpzv.config import SERVER
from dpzv.data import hub, tables
from dpzv.data.downloads import dataset_root
from dpzv.data.tables import Table
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.grid import Source
from dpzv.data.tables.reader import read_records
from dpzv.data.tables.words import name_key
from dpzv.data.texts import glue_files
from dpzv.errors import InputError
from dpzv.finetuning.config import DEFAULT_PROMPTS, Data, FinetuneConfig, glue_columns
from dpzv.finetuning.corpus import Corpus, Row, at_most, hold_out, shots
from dpzv.finetuning.tokenisation import template_columns
from dpzv.text import quote

log = logging.getLogger("dpzv.finetune")

_VALIDATION_FRACTION = 0.1
_SAMPLED_CELLS = 200
_SPLITS = ("train", "validation", "test")
_KEYS = {
    "encoding": "data.encoding",
    "delimiter": "data.delimiter",
    "label": "data.label",
    "classes": "prompt.label_words or data.classes",
}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")


class _File(NamedTuple):
    table: tables.Table
    nested: dict[str, bool]  # the columns of lists and objects, and whether each is a conversation


def read_corpus(config: FinetuneConfig) -> Corpus:
    corpus = _read(config)
    for label, name in enumerate(corpus.classes):
        if not any(row.label == label for row in corpus.train):
            log.warning("class %s has no training rows", quote(name))
    if (
        not corpus.validation
        and config.data.validation_rows
        and config.data.validation_fraction != 0
    ):
        log.warning("no row fell to validation. Raise data.validation_fraction to get some.")
    _warn_of_repeats(corpus)
    return corpus


def _warn_of_repeats(corpus: Corpus) -> None:
    def key(row: Row) -> tuple[str, ...]:
        return tuple(" ".join(text.casefold().split()) for text in row.texts)

    trained = {key(row) for row in corpus.train if any(row.texts)}
    for split in "validation", "test":
        rows = corpus.splits[split]
        if repeats := sum(key(row) in trained for row in rows):
            log.warning(
                "%s of the %s %s rows are also training rows, so their score may be too high",
                *(f"{repeats:,}", f"{len(rows):,}", split),
            )


def _read(config: FinetuneConfig) -> Corpus:
    data = config.data
    paths = {split: Path(name) for split in _SPLITS if (name := getattr(data, split))}
    for split, path in paths.items():
        if not path.is_file():
            raise InputError(
                f"data.{split}: {path} " + ("is not a file" if path.exists() else "does not exist")
            )
    unlabelled = config.chosen_task == "next-token" and not (data.dataset or data.text)
    if unlabelled and _suffix(paths["train"]) not in (*_JSON_LINES, *_TABLES):
        whole = _corpus(["text"], [], {split: _lines(path, data) for split, path in paths.items()})
    elif data.dataset:
        whole = _from_tables(config, _open_known(data))
    else:
        whole = _from_tables(config, {split: _open(path, data) for split, path in paths.items()})
    train, validation = whole.train, whole.validation
    if data.validation is None:
        default = (
            DEFAULT_PROMPTS[data.dataset].validation_fraction
            if data.dataset
            else _VALIDATION_FRACTION
        )
        fraction = default if data.validation_fraction is None else data.validation_fraction
        train, validation = hold_out(train, fraction)
    if data.shots:
        train = shots(train, whole.classes, data.shots, config.seed)
    if not train:
        raise InputError(f"{data.train or data.dataset} leaves no rows for training")
    return replace(
        whole,
        train=at_most(train, data.train_rows),
        validation=at_most(validation, data.validation_rows),
        test=at_most(whole.test, data.test_rows),
    )


def _corpus(
    columns: Sequence[str], classes: Sequence[str], rows: Mapping[str, list[Row]]
) -> Corpus:
    train, validation, test = (rows.get(split, []) for split in _SPLITS)
    return Corpus(tuple(columns), tuple(classes), train, validation, test)


def _from_tables(config: FinetuneConfig, opened: Mapping[str, _File]) -> Corpus:
    data, task, first = config.data, config.chosen_task, opened["train"].table
    known = glue_columns(data.dataset) if data.dataset else None
    label = None if task == "next-token" else known.label if known else data.label
    if task == "prompt":
        columns, classes = template_columns(config.template), list(config.label_words)
    else:
        columns = data.text or list(
            known.columns if known else _only_text(opened["train"], data.label)
        )
        classes = (
            list(DEFAULT_PROMPTS[data.dataset].label_words) if data.dataset else data.classes or []
        )
    for table, nested in opened.values():
        wanted = {name_key(name) for name in (*columns, label) if name}
        if unread := {key: chat for key, chat in nested.items() if name_key(key) in wanted}:
            raise table.source.error(nested_problem(unread))
    if len(columns) > 2 and task == "classifier":
        raise InputError("data.text: a classifier reads one text column, or a pair")
    if label is not None and first.require(label) in map(first.find, columns):
        raise InputError(f"the label column {quote(label)} cannot also be read as text")
    stated = label is None or bool(classes)
    if label is not None and not classes:
        classes = list(tables.read_labels(first, label, None, None).classes)
    rows = {split: _rows(file.table, columns, label, classes) for split, file in opened.items()}
    return replace(_corpus(columns, classes if label else [], rows), classes_stated=stated)


def _open_known(data: Data) -> dict[str, _File]:
    assert data.dataset is not None
    root, known = dataset_root(data.dataset, data.root), glue_columns(data.dataset)
    if data.root is None and not root.is_dir():
        splits = hub.load_splits(str(known.hub), "label")
        frames = {"train": splits["train"].to_pandas(), "test": splits["validation"].to_pandas()}
        classes = dict(enumerate(DEFAULT_PROMPTS[data.dataset].label_words))
        for frame in frames.values():
            frame[known.label] = frame["label"].map(classes)
        return {
            split: _File(tables.read_table(SERVER, frame, None, keys=_KEYS), {})
            for split, frame in frames.items()
        }
    opened = {}
    for split, path in glue_files(root).items():
        dialect = tables.Dialect(delimiter="\t" if _suffix(path) == ".tsv" else None)
        table = tables.read_table(SERVER, path, None, dialect, keys=_KEYS)
        table.notices.clear()  # GLUE's lack of quoting is no news
        opened[split] = _File(table, {})
    return opened


def _open(path: Path, data: Data) -> _File:
    if _suffix(path) in _JSON_LINES:
        return _File(*read_json(Source(SERVER, str(path), keys=_KEYS), path, data.encoding))
    dialect = tables.Dialect(encoding=data.encoding, delimiter=data.delimiter)
    table = tables.read_table(SERVER, path, None, dialect, keys=_KEYS)
    try:
        fields = pyarrow.parquet.read_schema(path)
    except pyarrow.ArrowInvalid:  # another format, which has no lists
        return _File(table, {})
    nested = {
        field.name: pyarrow.types.is_struct(getattr(field.type, "value_type", pyarrow.null()))
        for field in fields
        if pyarrow.types.is_nested(field.type)
    }
    return _File(table, nested)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path, data: Data) -> list[Row]:
    source = Source(SERVER, str(path), keys=_KEYS)
    lines = read_lines(source, path, data.encoding)
    for notice in source.notices:
        log.warning("%s", notice)
    return [Row((text,)) for text in lines.values()]


def _only_text(file: _File, label: str | None) -> list[str]:
    """Beside lists or objects, the one plain column may be an ID, and the text inside those."""
    table, nested = file
    others = [name for name in table.names if label is None or name != table.require(label)]
    if found := table.find("text"):
        return [found]
    sentences = len(others) == 1 and _has_sentences(table.texts(others[0], _SAMPLED_CELLS))
    shown = ", ".join(map(quote, others[:8]))
    if nested and (any(nested.values()) or not sentences):
        instead = f" To train on another column ({shown}), name it in data.text." * bool(others)
        raise table.source.error(nested_problem(nested) + instead)
    if len(others) != 1:
        raise InputError(f"data.text is not set. Name the text column of {table.origin}: {shown}")
    if nested:
        table.notify(others[0], "is read as the text, and the lists and objects are left out.")
    elif not sentences:
        table.notify(others[0], "is read as the text, though most of its cells are single words.")
    return others


def _has_sentences(cells: Sequence[str]) -> bool:
    """Chinese, Japanese and Thai have no spaces."""
    return sum(1 if " " in cell or not cell.isascii() else -1 for cell in cells if cell) > 0


def _rows(
    table: tables.Table, columns: Sequence[str], label: str | None, classes: Sequence[str]
) -> list[Row]:
    texts = zip(*(table.texts(table.require(column)) for column in columns), strict=True)
    if label is None:
        rows = [Row(cells) for cells in texts if any(cells)]
    else:
        labels = tables.read_labels(table, label, classes, None)
        marked = zip(texts, labels.values.tolist(), labels.present, strict=True)
        rows = [Row(cells, value) for cells, value, present in marked if present]
    if left_out := len(table.ids) - len(rows):
        lack = "text" if label is None else "label"
        log.warning("%s: rows with no %s are left out (%s)", table.origin, lack, left_out)
    for at, column in enumerate(columns):
        if blank := sum(not row.texts[at] for row in rows):
            table.notify(column, f"has no text in {blank:,} of {len(rows):,} rows, which are kept.")
    for notice in table.notices:
        log.warning("%s", notice)
    return rows


_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def read_lines(source: Source, path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        with open_text(source, path, encoding) as file:
            lines = {number: line.strip() for number, line in enumerate(file, 1) if line.strip()}
    except OSError as error:
        raise source.error(f"the file cannot be read ({error.strerror})") from error
    if not lines:
        raise source.error("the file has no text. Give one record a line.")
    return lines


def read_json(source: Source, path: Path, encoding: str | None) -> tuple[Table, dict[str, bool]]:
    """One object a line, or one array of objects.

    Keys that hold lists or objects are left out of the table. They come beside it, each with
    whether it looks like a conversation.
    """
    numbers, records, nested = [], [], dict[str, bool]()
    for number, record in _values(source, read_lines(source, path, encoding)):
        if not isinstance(record, dict):
            kind = _KINDS.get(type(record), "a number")
            raise source.error(
                f'this is not a JSON object, but {kind}. Write a record as {{"text": "..."}}.',
                number,
            )
        cells = {}
        for key, cell in record.items():
            _require_whole(source, number, key, key)
            if isinstance(cell, list | dict):
                turns = isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell)
                nested[key] = nested.get(key, False) or turns
            elif cell is not None and not (isinstance(cell, float) and math.isnan(cell)):
                cells[key] = str(cell)
                _require_whole(source, number, key, cells[key])
            else:
                cells[key] = ""
        numbers.append(number)
        records.append({key: cell or None for key, cell in cells.items()})
    frame = pandas.DataFrame(records, dtype=object).drop(columns=list(nested), errors="ignore")
    if frame.empty:
        raise source.error(nested_problem(nested) if nested else "the file has no records.")
    unit = source.unit
    table = read_records(source, frame, numbers)
    source.unit = unit
    return table, nested


def nested_problem(keys: dict[str, bool]) -> str:
    return (
        "lists and objects cannot be read as text, and stand under "
        f"{', '.join(map(quote, sorted(keys)[:8]))}. Join each record into one string."
    )


def _values(source: Source, lines: dict[int, str]) -> Iterator[tuple[int, Any]]:
    """Each value beside its line or, in an array, its place."""
    first, *_ = lines.values()
    if first.startswith("["):
        whole = "\n".join(lines.get(number, "") for number in range(1, max(lines) + 1))
        array = _parsed(source, whole, 1)
        source.unit = "record"
        yield from enumerate(array, 1)
    else:
        yield from ((number, _parsed(source, line, number)) for number, line in lines.items())


def _parsed(source: Source, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise source.error(
            f"this is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno}). "
            "Give one whole object a line, or one array of objects.",
            line + error.lineno - 1,
        ) from error
    except RecursionError as error:
        raise source.error("this JSON is nested too deeply.", line) from error
    except ValueError as error:
        raise source.error("a number here has too many digits. Put it in quotes.", line) from error


def _require_whole(source: Source, number: int, key: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise source.error(
            f"{quote(key)} holds \\u{ord(text[error.start]):04x}, which is half of a character "
            "such as an emoji. The text was probably cut there. Remove it.",
            number,
        ) from error
