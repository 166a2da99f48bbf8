"""Configs, files and prompts, good and bad."""

import gzip
import json
import re
import tomllib

import datasets
import pandas
import pytest
import reviews
import tiny
import tomli_w
from federations import REPOSITORY, require_data, run_command
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.config.loading import flatten, is_finetune, load_config
from dpzv.errors import InputError, RunError
from dpzv.finetuning.config import build_finetune, load_finetune
from dpzv.finetuning.prompts import PromptTemplate
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.running import finetune

TOKENIZER = tiny.tokenizer()
TEXTS = st.lists(st.sampled_from([*tiny.WORDS, "{mask}", "é", "\n"]), max_size=40).map(" ".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reviews")


def own(path, **data):
    tree = {"model": {"name": "any"}, "data": {"train": str(path), "validation_fraction": 0} | data}
    return read_corpus(build_finetune(tree))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TEXTS, TEXTS)
def test_no_text_cuts_off_the_mask_or_adds_one(first, second):
    template = PromptTemplate("{a} ? {mask} , {b} .", TOKENIZER, True, 12)
    ((tokens, slot, _),) = template.encode([(first, second)])
    words = [tiny.WORDS[token] for token in tokens]
    assert len(words) <= 12
    assert words[slot - 1 : slot + 2] == ["?", "<mask>", ","]
    assert (words[0], words[-2:]) == ("<s>", [".", "</s>"])
    assert [words.count(word) for word in ("<s>", "<mask>", "</s>", "<pad>")] == [1, 1, 1, 0]


def test_the_longer_text_of_a_pair_is_cut_first():
    template = PromptTemplate("{a} {b} was {mask}", tiny.tokenizer(False), False, 6)
    ((tokens, slot, cut),) = template.encode([("the film " * 9, "very dull")])
    assert [tiny.WORDS[token] for token in tokens] == ["the", "film", "the", "very", "dull", "was"]
    assert (slot, cut) == (5, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt.label_words.good": "very fine"}, r"label_words.good: 'very fine' is 2 tokens"),
        ({"prompt.label_words.good": "zzz"}, "'zzz' is not in the model's vocabulary"),
        ({"prompt.label_words.good": "terrible"}, "also the word of class 'bad'"),
        ({"prompt.template": "{text} It was"}, r"must hold \{mask\} once"),
        ({"prompt.template": "{text {mask}"}, "prompt.template"),
        ({"prompt.template": "{txet} {mask}"}, "no column 'txet'. Did you mean 'text'"),
        ({"prompt.template": "{label} {mask}"}, "cannot also be read as text"),
        ({"model.max_tokens": 5}, "leaves the text none"),
        ({"model.max_tokens": 500}, "from 4 to 24"),
        ({"data.shots": 500}, "class 'bad' has only"),
        ({"data.test": "absent.csv"}, "data.test: .* does not exist"),
        ({"task": "next-token"}, "needs a causal one"),
        ({"model.name": "./absent"}, "does not exist"),
        ({"model.tie_embeddings": True}, "tie_embeddings cannot be true"),
        ({"method": "dp-sgd", "model.precision": "bf16"}, "round away in bf16"),
        ({"train.lr": 3}, "Did you mean 'train.learning_rate'"),
        ({"prompt.label_words": {"0": "flat", "1": "fine"}}, "^file .* not one of the classes"),
    ],
)
def test_bad_input_is_refused_by_name_before_anything_is_spent(folder, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        finetune(reviews.config(folder, change), tmp_path)
    assert not list(tmp_path.rglob("ledger*"))


def test_a_causal_model_refuses_text_after_the_mask():
    with pytest.raises(InputError, match=r"cannot see \{b\}"):
        PromptTemplate("{a} {mask} {b}", tiny.tokenizer(False), False, 12)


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


def test_a_config_for_another_command_is_named_as_such():
    with pytest.raises(InputError, match="is for `dpzv finetune`"):
        load_config(REPOSITORY / "configs" / "sst2-dpzero.toml")
    with pytest.raises(InputError, match="is for `dpzv simulate`"):
        load_finetune(REPOSITORY / "configs" / "mnist.toml")


def test_a_run_that_diverges_fails_and_saves_no_model(folder, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        finetune(reviews.config(folder, {"method": "sgd", "train.learning_rate": 1e30}), tmp_path)
    assert not (tmp_path / "server" / "model").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_record_a_line(tmp_path, encoding):
    content = 'text\r\n\r\nA café, "open".\r\ntotal\r\n'.encode(encoding)
    (tmp_path / "notes.txt.gz").write_bytes(gzip.compress(content))
    texts = [row.texts[0] for row in own(tmp_path / "notes.txt.gz").train]
    assert texts == ["text", 'A café, "open".', "total"]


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


def test_the_shipped_configs_load_and_the_manual_has_every_key():
    paths = (REPOSITORY / "configs").glob("*.toml")
    ours = [path for path in paths if is_finetune(tomllib.loads(path.read_text()))]
    loaded = {path.name: load_finetune(path) for path in ours}
    assert {"sst2-dpzero.toml", "sst2-dp-sgd.toml"} <= loaded.keys()
    manual = (REPOSITORY / "docs" / "finetuning.md").read_text()
    keys = flatten(loaded["sst2-dpzero.toml"].model_dump(exclude={"prompt": {"label_words"}}))
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_the_command_writes_the_result_that_scripts_rely_on(tmp_path):
    tree = reviews.tree(tmp_path)
    tree["model"]["name"], tree["data"]["train"] = "roberta", "train.csv"  # beside the config
    (tmp_path / "run.toml").write_text(tomli_w.dumps(tree))
    done = run_command("finetune", tmp_path / "run.toml", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert re.search(r"training: \d/3 steps, ε spent", done.stderr)
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["privacy"]["neighbours"] == "add-or-remove"
    assert result["privacy"]["epsilon"] == pytest.approx(1, abs=0.01)
    assert list(result["parties"]) == ["server"]
    assert {"accuracy", "auc"} <= result["test"].keys()
    assert list((tmp_path / "out" / "server").glob("ledger*"))
