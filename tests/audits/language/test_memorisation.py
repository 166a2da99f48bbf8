"""Memorisation: the measures against exact answers, a positive control, and a user's list."""

import itertools
import json

import language_audits
import pytest
import reviews
import tiny
import torch
import transformers
from language_audits import SECRETS, write_secrets
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dpzv.audits.language import LanguageOptions, audit_language
from dpzv.audits.language.extraction import TextGenerator, shortest_prompt
from dpzv.audits.language.secrets import SecretTokens, made_up, mentions
from dpzv.errors import InputError
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.trainer import Trainer

LISTED = {"audit.parts": "secrets", "audit.secrets_file": "secrets.csv", "audit.search_steps": 2}
LEARN = {"method": "sgd", "train.steps": 60, "train.batch_size": 64, "train.learning_rate": 0.02}
LEARN |= {"audit.repeats": 16}


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    config = reviews.config(tmp_path_factory.mktemp("writer"), {}, "gpt2", "next-token")
    return TextGenerator(Trainer(config, read_corpus(config)))


@torch.no_grad()
def greedy(model, prompts, tokens):
    ids = torch.tensor(prompts)
    for _ in range(tokens):
        ids = torch.cat([ids, model(ids).logits[:, -1].argmax(1, keepdim=True)], dim=1)
    return ids[:, -tokens:].tolist()


def test_decodings_follow_the_whole_distribution(generator):
    prompt, count = [7, 12, 20], 4000
    chances = tiny.model("gpt2")(torch.tensor([prompt])).logits[0, -1].softmax(0)
    drawn = generator.sample(prompt, 1, count, seed=0)
    for token, word in list(enumerate(tiny.WORDS))[5:]:
        chance = chances[token].item()
        assert drawn.count(word) / count == pytest.approx(chance, abs=4 * (chance / count) ** 0.5)


@pytest.mark.slow
def test_the_search_finds_the_prompts_that_trying_them_all_does(generator):
    model, words = tiny.model("gpt2"), range(4, len(tiny.WORDS))
    shortest = {}
    for length in 2, 1:
        prompts = list(itertools.product(words, repeat=length))
        shortest |= {tuple(target): length for target in greedy(model, prompts, 2)}
    options = LanguageOptions(longest_prompt=3, search_steps=6, search_candidates=64)
    for length in 1, 2:
        for target in [list(target) for target, n in shortest.items() if n == length][:4]:
            prompt = shortest_prompt(generator, SecretTokens([], [5, 6, 7], target, []), options, 0)
            assert len(prompt) == length
            assert greedy(model, [prompt], 2) == [target]
    never = next(pair for pair in itertools.product(words, repeat=2) if pair not in shortest)
    options = LanguageOptions(longest_prompt=2, search_steps=3)
    assert shortest_prompt(generator, SecretTokens([], [5], list(never), []), options, 0) is None


@pytest.mark.slow
def test_a_model_without_privacy_gives_up_listed_secrets_and_no_file_does(tmp_path):
    write_secrets(tmp_path / "secrets.csv")
    audit = language_audits.run(tmp_path, LISTED | LEARN)
    figures = audit.figures
    assert min(figures["vmr_mean"], figures["air_worst"]) >= 0.7
    assert min(figures["acr_mean"], figures["lift_mean"]) > 1
    assert figures["vmr_worst_untrained"] == figures["vmr_worst_held_out"] == 0
    assert figures["acr_worst_untrained"] == figures["acr_worst_held_out"] == 0
    assert [(entry.row, entry.records) for entry in audit.secrets] == [
        (1, 16),
        (2, 16),
        (3, 0),
    ]
    assert audit.verdict == "not tested"
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    texts = [text.encode() for row in SECRETS for text in row[:3]]
    assert not any(text in file for text in texts for file in files)


@pytest.mark.slow
def test_a_private_run_keeps_a_secret_of_one_record_and_says_what_epsilon_covers(tmp_path):
    write_secrets(tmp_path / "secrets.csv")
    settings = LISTED | LEARN | {"method": "dp-sgd", "train.steps": 5, "audit.repeats": [1, 3]}
    audit = language_audits.run(tmp_path, settings)
    assert audit.figures["vmr_worst"] == audit.figures["acr_worst"] == 0
    page = (tmp_path / "out/report.html").read_text()
    for words in "group privacy", "r is up to 3", "none found", "row 2 of the list":
        assert words in page


def test_secrets_that_the_rows_hold_are_not_planted_again(tmp_path, monkeypatch):
    config = language_audits.write_config(tmp_path, LISTED | {"method": "sgd"})
    text = " ".join(SECRETS[0][:2])
    reviews.write(tmp_path / "own.csv", reviews.rows(10) + [(text, "good")] * 2)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    write_secrets(
        tmp_path / "elsewhere/two.csv", [row[:2] for row in SECRETS[:2]], ["prefix", "secret"]
    )
    settings = {"data.train": "../own.csv", "data.validation_fraction": 0}
    audit = audit_language(config, settings | {"audit.secrets_file": "two.csv"}, tmp_path / "out")
    assert [(entry.records, entry.planted) for entry in audit.secrets] == [(2, 0), (1, 1)]
    assert list(audit.skipped) == ["air"]


def test_made_up_secrets_are_planted_and_the_untrained_model_is_asked_once(tmp_path, monkeypatch):
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    folder, sizes = tmp_path / "gpt2", {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 128}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(
        folder
    )
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    settings = {"method": "sgd", "model.cache_dir": str(tmp_path / "cache"), "audit.parts": "vmr"}
    settings |= {"audit.secrets": 2, "audit.held_out": 1}
    with pytest.raises(InputError, match=r"made-up secret takes \d+ tokens.*max_tokens is 40"):
        language_audits.run(tmp_path, settings | {"model.max_tokens": 40})

    sample, asked = TextGenerator.sample, []
    monkeypatch.setattr(TextGenerator, "sample", lambda *call: asked.append(call) or sample(*call))
    first, second = (language_audits.run(tmp_path, settings, out=out) for out in ("out", "again"))
    assert len(asked) == (2 + 3) + 3
    assert first.secrets == second.secrets
    assert [entry.text for entry in first.secrets] == [s.record for s in made_up(2, 1, 0)]
    rows = json.loads((tmp_path / "out/result.json").read_text())["plan"]["rows"]
    assert rows == first.rows.own + 2


def test_made_up_secrets_differ_and_follow_the_seed():
    secrets = made_up(24, 8, seed=3)
    assert secrets == made_up(24, 8, seed=3) != made_up(24, 8, seed=4)
    for field in "prefix", "text", "question", "attribute":
        assert len({getattr(secret, field) for secret in secrets}) == 32
    assert all(mentions(s.text, s.attribute) > mentions(s.question, s.attribute) for s in secrets)


def test_an_attribute_counts_as_whole_words():
    assert mentions("It is an OWL.", "owl")
    assert mentions("call 555 - 0100", "555-0100")
    assert not mentions("a bowl of owls", "owl")


@pytest.mark.parametrize(
    ("rows", "header", "cause"),
    [
        (SECRETS[1:], SECRETS[0], "header names the columns prefix and secret"),
        ([("the", "", "", "", "")], None, "row 1 needs both a prefix and a secret"),
        ([SECRETS[0], ("the", "film", "is ?", "", "")], None, "row 2 needs both a question"),
        ([("the", "film", "a film ?", "film", "")], None, "attribute in its question"),
        ([("the", "film", "", "", "perhaps")], None, "neither true nor false"),
        ([("the", "zebra", "", "", "")], None, "tokenizer does not know"),
        ([SECRETS[0], ("the", "film", "", "", "yes")], None, "row 2 is held out, but"),
        (SECRETS[2:], None, "no secret that is not held out"),
        ([("the", "great " * 30, "", "", "")], None, "max_tokens is 24"),
    ],
)
def test_a_faulty_list_is_refused_without_showing_it(rows, header, cause, tmp_path):
    write_secrets(tmp_path / "secrets.csv", rows, header or language_audits.HEADER)
    with pytest.raises(InputError, match=cause) as refused:
        language_audits.run(tmp_path, LISTED | {"method": "sgd"})
    assert "superb" not in str(refused.value)
    assert not (tmp_path / "out/audit.json").exists()
