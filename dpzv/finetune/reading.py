"""From a config to its corpus: a known data set, tables, JSON lines, or plain text."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas

from dpzv.config import SERVER
from dpzv.data import hub, tables
from dpzv.data.images import dataset_root
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.grid import Source
from dpzv.errors import InputError
from dpzv.finetune.catalogue import KNOWN, layout
from dpzv.finetune.config import Data, FinetuneConfig
from dpzv.finetune.corpus import Corpus, Row, at_most, hold_out, shots
from dpzv.finetune.prompts import template_columns
from dpzv.text import quote

log = logging.getLogger("dpzv.finetune")

_VALIDATION_FRACTION = 0.1
_PARTS = ("train", "validation", "test")
_REWORDINGS = {
    r"party 'server', ": "",
    r"`(encoding|delimiter)`( for this party)?": r"data.\1",
    r"Set `label_range` = .* if the numbers": "Fine-tuning has no regression. If the numbers",
    r"`classes`": "prompt.label_words or data.classes",
    r"`label`": "data.label",
}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")


def read_corpus(config: FinetuneConfig) -> Corpus:
    try:
        corpus = _read(config)
    except InputError as error:
        raise InputError(_reworded(str(error))) from error
    for label, name in enumerate(corpus.classes):
        if not any(row.label == label for row in corpus.train):
            log.warning("class %s has no training rows", quote(name))
    if (
        not corpus.validation
        and config.data.validation_rows
        and config.data.validation_fraction != 0
    ):
        log.warning("no row fell to validation. Raise data.validation_fraction to get some.")
    return corpus


def _reworded(message: str) -> str:
    """The table readers speak of parties, and of a vertical config's keys."""
    for pattern, words in _REWORDINGS.items():
        message = re.sub(pattern, words, message)
    return message


def _read(config: FinetuneConfig) -> Corpus:
    data = config.data
    paths = {part: Path(name) for part in _PARTS if (name := getattr(data, part))}
    for part, path in paths.items():
        if not path.is_file():
            raise InputError(
                f"data.{part}: {path} " + ("is not a file" if path.exists() else "does not exist")
            )
    unlabelled = config.chosen_task == "next-token" and not (data.dataset or data.text)
    if unlabelled and _suffix(paths["train"]) not in (*_JSON_LINES, *_TABLES):
        lines = {part: _lines(path, data.encoding).values() for part, path in paths.items()}
        whole = _corpus(["text"], [], {p: [Row((t,)) for t in texts] for p, texts in lines.items()})
    elif data.dataset:
        whole = _from_tables(config, _open_known(data))
    else:
        whole = _from_tables(config, {part: _open(path, data) for part, path in paths.items()})
    train, validation = whole.train, whole.validation
    if data.validation is None:
        default = KNOWN[data.dataset].validation_fraction if data.dataset else _VALIDATION_FRACTION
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
    train, validation, test = (rows.get(part, []) for part in _PARTS)
    return Corpus(tuple(columns), tuple(classes), train, validation, test)


def _from_tables(config: FinetuneConfig, opened: Mapping[str, tables.Table]) -> Corpus:
    data, task, first = config.data, config.chosen_task, opened["train"]
    known = layout(data.dataset) if data.dataset else None
    label = None if task == "next-token" else known.label if known else data.label
    if task == "prompt":
        columns, classes = template_columns(config.template), list(config.label_words)
    else:
        columns = data.text or list(known.columns if known else _only_text(first, data.label))
        classes = list(KNOWN[data.dataset].label_words) if data.dataset else data.classes or []
    if len(columns) > 2 and task == "classifier":
        raise InputError("data.text: a classifier reads one text column, or a pair")
    if label is not None and first.require(label) in map(first.find, columns):
        raise InputError(f"the label column {quote(label)} cannot also be read as text")
    stated = label is None or bool(classes)
    if label is not None and not classes:
        classes = list(tables.read_labels(first, label, None, None).classes)
    rows = {part: _rows(table, columns, label, classes) for part, table in opened.items()}
    return replace(_corpus(columns, classes if label else [], rows), classes_stated=stated)


def _open_known(data: Data) -> dict[str, tables.Table]:
    """GLUE keeps its test labels secret, so its `dev` rows are the test rows."""
    assert data.dataset is not None
    root, known = dataset_root(data.dataset, data.root), layout(data.dataset)
    if data.root is None and not root.is_dir():
        splits = hub.load_splits(str(known.hub), "label")
        frames = {"train": splits["train"].to_pandas(), "test": splits["validation"].to_pandas()}
        classes = dict(enumerate(KNOWN[data.dataset].label_words))
        for frame in frames.values():
            frame[known.label] = frame["label"].map(classes)
        return {part: tables.read_table(SERVER, frame, None) for part, frame in frames.items()}
    opened = {}
    for part, stems in {"train": ["train"], "test": ["dev", "heldout"]}.items():
        paths = [root / f"{stem}.tsv{end}" for stem in stems for end in ("", ".gz")]
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise InputError(f"data.root: {root} has no {paths[0].name}, gzipped or plain")
        opened[part] = tables.read_table(SERVER, path, None, tables.Dialect(delimiter="\t"))
        opened[part].notices.clear()  # GLUE's lack of quoting is no news
    return opened


def _open(path: Path, data: Data) -> tables.Table:
    if _suffix(path) not in _JSON_LINES:
        dialect = tables.Dialect(encoding=data.encoding, delimiter=data.delimiter)
        return tables.read_table(SERVER, path, None, dialect)
    try:
        table = tables.read_table(SERVER, _json_lines(path, data.encoding), None)
    except InputError as error:
        raise InputError(str(error).replace("DataFrame", f"file {path}", 1)) from error
    table.origin = table.source.path = str(path)
    return table


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    source = Source(SERVER, str(path))
    try:
        with open_text(source, path, encoding) as file:
            lines = {number: line.strip() for number, line in enumerate(file, 1) if line.strip()}
    except OSError as error:
        raise source.error(f"the file cannot be read ({error.strerror})") from error
    for notice in source.notices:
        log.warning("%s", _reworded(notice))
    if not lines:
        raise source.error("the file has no text. Give one record a line.")
    return lines


def _json_lines(path: Path, encoding: str | None) -> pandas.DataFrame:
    source, records, nested = Source(SERVER, str(path)), [], set()
    for number, line in _lines(path, encoding).items():
        try:
            record = json.loads(line)
            cells = {key: None if cell is None else str(cell) for key, cell in record.items()}
            "".join(filter(None, cells.values())).encode()  # JSON can spell half a character
        except (ValueError, AttributeError, RecursionError) as error:
            raise source.error("this is not a JSON object. Give one a line.", number) from error
        nested |= {key for key, cell in record.items() if isinstance(cell, list | dict)}
        records.append(cells)
    frame = pandas.DataFrame(records, dtype=object).drop(columns=list(nested))
    if nested:
        keys = ", ".join(map(quote, sorted(nested)))
        problem = f"lists and objects cannot be read as text, and stand under {keys}"
        if frame.empty:
            raise source.error(f"{problem}. Join each record into one string.")
        log.warning("%s: %s", path, problem)
    return frame


def _only_text(table: tables.Table, label: str | None) -> list[str]:
    others = [name for name in table.names if label is None or name != table.require(label)]
    if len(others) == 1:
        return others
    if found := table.find("text"):
        return [found]
    shown = ", ".join(map(quote, others[:8]))
    raise InputError(f"data.text is not set. Name the text column of {table.origin}: {shown}")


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
    for notice in table.notices:
        log.warning("%s", _reworded(notice))
    return rows
