"""Files of text, good and bad, and their split."""

import gzip
import json

import datasets
import pandas
import pytest
import reviews
from federations import require_data

from dpzv.errors import InputError
from dpzv.finetuning.config import build_finetune
from dpzv.finetuning.corpus import Row, hold_out
from dpzv.finetuning.reading import read_corpus


def own(path, **data):
    tree = {"model": {"name": "any"}, "data": {"train": str(path), "validation_fraction": 0} | data}
    return read_corpus(build_finetune(tree))


def test_a_label_without_a_word_names_its_line(folder, tmp_path):
    path = reviews.write(tmp_path / "more.csv", [*reviews.rows(5), ("flat", "middling")])
    with pytest.raises(InputError, match=r"line 7: 'middling' .* prompt.label_words"):
        read_corpus(reviews.config(folder, {"data.train": str(path)}))


def test_json_lines_and_tables_give_the_same_rows(tmp_path):
    made = [('a "fine", long\nfilm', "1"), ("NA", "0"), ("=1+1", "1"), ("no label", "")]
    lines = [json.dumps({"text": text, "label": int(y) if y else None}) for text, y in made]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    table, jsonl = (
        own(path, label="label")
        for path in (reviews.write(tmp_path / "rows.csv", made), tmp_path / "rows.jsonl")
    )
    assert table == jsonl
    assert [(row.texts[0], str(row.label)) for row in table.train] == made[:3]
    (tmp_path / "rows.jsonl").write_text(lines[0] + "\n\n[1]")
    with pytest.raises(InputError, match="line 3: this is not a JSON object"):
        own(tmp_path / "rows.jsonl", label="label")
    (tmp_path / "chat.json").write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    with pytest.raises(InputError, match=r"cannot be read as text.*'messages'"):
        own(tmp_path / "chat.json")


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


CHAT = [{"role": "user", "content": "the film is fine"}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"id": "r1", "messages": CHAT}, {}),
        ({"system": "You are kind.", "messages": CHAT}, {}),
        ({"id": "r1", "messages": ["the", "film"]}, {}),
        ({"id": "r1", "source": "web", "messages": CHAT}, {}),
        ({"id": "r1", "messages": CHAT, "y": "a"}, {"label": "y", "classes": ["a", "b"]}),
        ({"id": "r1", "messages": CHAT}, {"text": "messages"}),
    ],
)
def test_a_conversation_is_refused_whatever_stands_beside_it(tmp_path, suffix, record, keys):
    path = jsonl(tmp_path / f"chat.{suffix}", [record] * 3)
    if suffix == "parquet":
        pandas.DataFrame([record] * 3).to_parquet(path)
    with pytest.raises(InputError, match="cannot be read as text, and stand under 'messages'"):
        own(path, **keys)


def test_a_guessed_text_column_is_named_if_it_is_doubtful(tmp_path, caplog):
    tagged = jsonl(tmp_path / "a.jsonl", [{"body": "a fine film", "meta": {"year": 1}}])
    assert own(tagged).train[0].texts == ("a fine film",)
    assert "column 'body' is read as the text" in caplog.text
    (tmp_path / "b.csv").write_text("id,y\nr1,a\nr2,b\n")
    own(tmp_path / "b.csv", label="y")
    assert "'id' is read as the text, though most of its cells are single words" in caplog.text


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_rows_of_json_lines(tmp_path, indent):
    records = [{"text": text, "label": label} for text, label in reviews.rows(6)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    lines = jsonl(tmp_path / "a.jsonl", records)
    assert own(tmp_path / "a.json", label="label") == own(lines, label="label")
    with pytest.raises(InputError, match=r"a\.json, record 2: 'good' .* not one of the classes"):
        own(tmp_path / "a.json", label="label", classes=["bad", "fair"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'{"text": "fine \ud83d"}', r"'text' holds \\ud83d, which is half of a character"),
        (r'{"\udc00": "a"}', "half of a character"),
        ('{"text": "fine}', r"not valid JSON \(Unterminated string starting at character 10"),
        ("{'text': 'fine'}", "not valid JSON"),
        ('"fine"', "not a JSON object, but a string"),
        ('{"a": ' * 100_000, "nested too deeply"),
        ('{"text": ' + "1" * 5000 + "}", "too many digits"),
    ],
    ids=["half", "half in a key", "cut", "python", "string", "deep", "long"],
)
def test_a_bad_json_line_gets_its_true_cause(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"text": "a b"}\n\n' + line)
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        own(tmp_path / "a.jsonl")


def test_what_spoils_a_score_gets_a_warning(tmp_path, caplog):
    made = [(f"film number {n}", ["positive", "negative"][n % 2]) for n in range(40)]
    clean = reviews.write(tmp_path / "clean.csv", made)
    other = reviews.write(tmp_path / "other.csv", [("a new one", "positive")])
    own(clean, label="label", test=str(other))
    assert caplog.text == ""
    train = reviews.write(tmp_path / "train.csv", [*made, (" ", "positive"), ("a b", "postive")])
    held = reviews.write(tmp_path / "held.csv", [("Film  number 1", "negative"), ("", "positive")])
    own(train, label="label", validation=str(held), test=str(clean))
    assert "column 'text' has no text in 1 of 42 rows" in caplog.text
    assert "1 of the 2 validation rows are also training rows" in caplog.text
    assert "40 of the 40 test rows are also training rows" in caplog.text
    assert "'postive'" in caplog.text


def test_a_glue_folder_is_read_once_and_without_its_unlabelled_test_file(tmp_path):
    train = "sentence\tlabel\na fine film\t1\na dull film\t0\n"
    (tmp_path / "train.tsv").write_text(train)
    (tmp_path / "train.tsv.gz").write_bytes(gzip.compress(train.encode()))
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\nvery warm\t1\n")
    (tmp_path / "test.tsv").write_text("index\tsentence\n0\tvery cold\n")
    data = {"dataset": "sst2", "root": str(tmp_path), "validation_fraction": 0}
    corpus = read_corpus(build_finetune({"model": {"name": "any"}, "data": data}))
    assert (len(corpus.train), corpus.test) == (2, [(("very warm",), 1)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_record_a_line(tmp_path, encoding):
    content = 'text\r\n\r\nA café, "open".\r\ntotal\r\n'.encode(encoding)
    (tmp_path / "notes.txt.gz").write_bytes(gzip.compress(content))
    texts = [row.texts[0] for row in own(tmp_path / "notes.txt.gz").train]
    assert texts == ["text", 'A café, "open".', "total"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("qnli", 5463), ("qqp", 1000)])
def test_known_data_sets_are_read_whole_and_sampled_by_class(name, rows):
    data = {"dataset": name, "root": str(require_data(name)), "shots": 16}
    first, second = (
        read_corpus(build_finetune({"model": {"name": "any"}, "data": data, "seed": seed}))
        for seed in (0, 1)
    )
    assert len(first.test) == rows
    assert sorted(row.label for row in first.train) == [0] * 16 + [1] * 16
    assert first.train != second.train
    assert first.validation == second.validation
    assert not set(first.train) & set(first.validation)


def test_a_known_data_set_without_files_comes_from_the_hub(tmp_path, monkeypatch):
    rows = {"question": ["q1", "q2"], "sentence": ["s1", "s2"], "label": [1, 0]}
    split = datasets.Dataset.from_dict(rows).cast_column(
        "label", datasets.ClassLabel(names=["entailment", "not_entailment"])
    )
    asked = []
    splits = {"train": split, "validation": split}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or splits)
    monkeypatch.setenv("DPZV_DATA", str(tmp_path))
    corpus = read_corpus(build_finetune({"model": {"name": "any"}, "data": {"dataset": "qnli"}}))
    assert asked == [("nyu-mll/glue", "qnli")]
    assert [corpus.classes[row.label] for row in corpus.test] == ["not_entailment", "entailment"]


def test_a_new_record_moves_no_other_between_training_and_validation():
    rows = [Row((text,), 0) for text, _ in reviews.rows()]
    fewer, more = hold_out(rows[1:], 0.3), hold_out(rows, 0.3)
    assert [[row for row in side if row is not rows[0]] for side in more] == list(fewer)
    assert 20 < len(more[1]) < 55
