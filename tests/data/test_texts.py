import csv
import gzip

import pandas as pd
import pytest
from federations import require_data

from dpzv.config import build_config
from dpzv.errors import InputError
from dpzv.vertical import datasets

PAIRS = pd.DataFrame(
    {
        "code": [f"q{row}" for row in range(8)],
        "question": [f'is "{row}" odd,\nor not?' for row in range(8)],
        "answer": [f"it is {'odd' if row % 2 else 'even'}" for row in range(8)],
        "label": ["no", "yes"] * 4,
    }
)


def read(server=None, **data):
    """Each row as its clients' cells and its class, and how many rows are test rows."""
    config = build_config({"data": {"dataset": "texts"} | data, "server": server or {}})
    dataset, labels = datasets.open_labels(config)
    passages = [datasets.read_passages(config, name) for name in config.client_names]
    assert all(keys == dataset.keys for keys, _ in passages)
    columns = [column for _, own in passages for column in own]
    rows = list(zip(*columns, (labels.classes[y] for y in labels.values), strict=True))
    return rows, sum(key.startswith("t") for key in dataset.keys)


@pytest.mark.parametrize("source", ["root", pytest.param("hub", marks=pytest.mark.slow)])
def test_each_client_gets_one_sentence_of_a_pair(tmp_path, source, monkeypatch):
    folder = tmp_path / "pairs"
    folder.mkdir()
    PAIRS[:6].to_csv(folder / "train.csv", index=False)
    PAIRS[6:].to_csv(folder / "dev.csv", index=False)
    PAIRS.drop(columns="label").to_csv(folder / "test.csv", index=False)
    if source == "hub":
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        (folder / "test.csv").unlink()
    rows, test_rows = read(**{source: str(folder)})
    expected = list(PAIRS.drop(columns="code").itertuples(index=False, name=None))
    assert (sorted(rows[:6]), sorted(rows[6:]), test_rows) == (expected[:6], expected[6:], 2)


@pytest.mark.slow
def test_a_split_whose_labels_are_withheld_is_not_the_test_set(tmp_path):
    from datasets import ClassLabel, Dataset, DatasetDict

    def part(labels):
        rows = {"text": [f"row {n}" for n in range(len(labels))], "label": labels}
        return Dataset.from_dict(rows).cast_column("label", ClassLabel(names=["bad", "good"]))

    splits = {"train": part([0, 1, 1]), "validation": part([1]), "test": part([-1, -1])}
    DatasetDict(splits).save_to_disk(tmp_path)
    rows, test_rows = read(hub=str(tmp_path), clients=1)
    assert (len(rows), rows[-1], test_rows) == (4, ("row 0", "good"), 1)


def test_reviews_are_cut_into_runs_of_words_as_the_csv_module_reads_them():
    file = require_data("amazon") / "kitchen.tsv.gz"
    with gzip.open(file, "rt", newline="") as lines:
        expected = [(text.split(), y) for text, y in list(csv.reader(lines, delimiter="\t"))[1:]]
    rows, _ = read(dataset="amazon", root=file)
    assert sorted((a.split() + b.split(), y) for a, b, y in rows) == sorted(expected)
    assert all(0 <= len(b.split()) - len(a.split()) <= 1 for a, b, _ in rows)
    assert 30 < sum(y == "1" for *_, y in rows[:100]) < 70  # the file is sorted by class


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "qestion"}, "no column 'qestion'. Did you mean 'question'"),
        ({"server": {"label": "stars"}}, "no column 'stars'"),
        ({"root": "/nowhere/at/all"}, "does not exist"),
    ],
)
def test_a_bad_data_set_is_named(tmp_path, keys, message):
    PAIRS.to_csv(tmp_path / "pairs.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(**{"root": tmp_path} | keys)
