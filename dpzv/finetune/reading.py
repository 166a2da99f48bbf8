"""From a config to its corpus: a known data set, tables, JSON lines, or plain text."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas

from dpzv.config import SERVER
from dpzv.data import hub, tables
from dpzv.data.images import dataset_root
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.grid import Source
from dpzv.errors import InputError
from dpzv.finetune.catalogue import HUB, KNOWN
from dpzv.finetune.config import Data, FinetuneConfig
from dpzv.finetune.corpus import Corpus, Row, at_most, hold_out, shots
from dpzv.finetune.prompts import template_columns
from dpzv.text import quote

log = logging.getLogger("dpzv.finetune")

_VALIDATION_FRACTION = 0.1


def read_corpus(config: FinetuneConfig) -> Corpus:
    data, task = config.data, config.chosen_task
    known = KNOWN[data.dataset] if data.dataset else None
    opened = _open_known(data) if known else _open_own(data, task == "next-token")
    label = None if task == "next-token" else known.label if known else data.label
    if task == "prompt":
        columns, classes = template_columns(config.template), list(config.label_words)
    else:
        columns = data.text or (known.text if known else _only_text(opened["train"], data.label))
        classes = list(known.label_words) if known else data.classes or []
    if len(columns) > 2 and task == "classifier":
        raise InputError("data.text: a classifier reads one text column, or a pair")
    if label is not None and opened["train"].require(label) in map(opened["train"].find, columns):
        raise InputError(f"the label column {quote(label)} cannot also be read as text")
    stated = label is None or bool(classes)
    if label is not None and not classes:
        classes = list(tables.read_labels(opened["train"], label, None, None).classes)
    rows = {part: _rows(table, columns, label, classes) for part, table in opened.items()}
    if "validation" not in rows:
        default = known.validation_fraction if known else _VALIDATION_FRACTION
        fraction = default if data.validation_fraction is None else data.validation_fraction
        rows["train"], rows["validation"] = hold_out(rows["train"], fraction)
    if data.shots:
        rows["train"] = shots(rows["train"], classes, data.shots, config.seed)
    if not rows["train"]:
        raise InputError(f"{opened['train'].origin} leaves no rows for training")
    return Corpus(
        tuple(columns),
        tuple(classes) if label else (),
        at_most(rows["train"], data.train_rows),
        at_most(rows["validation"], data.validation_rows),
        at_most(rows.get("test", []), data.test_rows),
        stated,
    )


def _open_known(data: Data) -> dict[str, tables.Table]:
    """GLUE keeps its test labels secret, so its `dev` rows are the test rows."""
    assert data.dataset is not None
    root, known = dataset_root(data.dataset, data.root), KNOWN[data.dataset]
    if data.root is None and not root.is_dir():
        splits = hub.load_splits(f"{HUB}:{data.dataset}", "label")
        frames = {"train": splits["train"].to_pandas(), "test": splits["validation"].to_pandas()}
        for frame in frames.values():
            frame[known.label] = frame["label"].map(dict(enumerate(known.label_words)))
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


def _open_own(data: Data, unlabelled: bool) -> dict[str, tables.Table]:
    dialect = tables.Dialect(encoding=data.encoding, delimiter=data.delimiter)
    opened = {}
    for part in "train", "validation", "test":
        if (name := getattr(data, part)) is None:
            continue
        if not (path := Path(name)).is_file():
            raise InputError(f"data.{part}: the file {path} does not exist")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        source: Any = path
        if suffix in (".jsonl", ".ndjson"):
            source = _json_lines(path, data.encoding)
        elif unlabelled and not data.text and suffix not in (".csv", ".tsv", ".parquet", ".xlsx"):
            source = pandas.DataFrame({"text": list(_lines(path, data.encoding).values())})
        try:
            opened[part] = tables.read_table(SERVER, source, None, dialect)
        except InputError as error:
            raise InputError(str(error).replace("DataFrame", f"file {path}", 1)) from error
        opened[part].origin = opened[part].source.path = str(path)
    return opened


def _lines(path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    source = Source(SERVER, str(path))
    try:
        with open_text(source, path, encoding) as file:
            lines = {number: line.strip() for number, line in enumerate(file, 1) if line.strip()}
    except OSError as error:
        raise source.error(f"the file cannot be read ({error.strerror})") from error
    for notice in source.notices:
        log.warning("%s", notice)
    if not lines:
        raise source.error("the file has no text. Give one record a line.")
    return lines


def _json_lines(path: Path, encoding: str | None) -> pandas.DataFrame:
    records = []
    for number, line in _lines(path, encoding).items():
        try:
            record = json.loads(line)
            cells = {key: None if cell is None else str(cell) for key, cell in record.items()}
            "".join(filter(None, cells.values())).encode()  # JSON can spell half a character
        except (ValueError, AttributeError, RecursionError) as error:
            raise Source(SERVER, str(path)).error("this is not a JSON object", number) from error
        records.append(cells)
    return pandas.DataFrame(records, dtype=object)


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
        try:
            labels = tables.read_labels(table, label, classes, None)
        except InputError as error:
            hint = str(error).replace("`classes`", "prompt.label_words or data.classes")
            raise InputError(hint) from error
        marked = zip(texts, labels.values.tolist(), labels.present, strict=True)
        rows = [Row(cells, value) for cells, value, present in marked if present]
    if left_out := len(table.ids) - len(rows):
        lack = "text" if label is None else "label"
        log.warning("%s rows of %s have no %s, and are left out", left_out, table.origin, lack)
    for notice in table.notices:
        log.warning("%s", notice)
    return rows
