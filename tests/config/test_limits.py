"""Configs that are too deep or too large get one short line."""

import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.config import build_config, load_config, parse_settings
from dpzv.config.parsing import MOST_LEVELS, parse_toml, read_toml
from dpzv.errors import InputError
from dpzv.sweeps import run_sweep

DIGITS = {"data": {"dataset": "digits"}}
DEEP, LONG = "more than 32 levels deep", "more than 1,000 digits"
VALUES = {
    "lists": ("[" * 1000 + "]" * 1000, DEEP),
    "lists that the parser survives": ("[" * 100 + "]" * 100, DEEP),
    "open lists": ("[" * 100_000, DEEP),
    "tables": ("{a=" * 1000 + "1" + "}" * 1000, DEEP),
    "a key in a table": ("{" + "a." * 100_000 + "a=1}", DEEP),
    "digits": ("9" * 5000, LONG),
    "hexadecimal digits": ("0x" + "f" * 5000, LONG),
}
FILES = {name: (f"seed = {value}", why) for name, (value, why) in VALUES.items()} | {
    "a key": ("a." * 500_000 + "a = 1", DEEP),
    "a quoted key": ('"#" . \'"\' . ' * 100_000 + "a = 1", DEEP),
    "a key after strings": ('b = """\\""""" # \'\'\'\n' + "a." * 500_000 + "a = 1", DEEP),
    "a header": ("[" + "a." * 500_000 + "a]", DEEP),
    "a header and a key": ("[" + "a." * 20 + "a]\n" + "a." * 20 + "a = 1", DEEP),
    "large": ("#" * 8_000_001, "over 8 MB"),
    "open strings": ('"""\\' * 200_000, "not valid TOML"),
    "a long unknown key": ("a" * 500_000 + " = 1", "unknown key"),
    "a long value for a section": (f"privacy = '{'a' * 500_000}'", "must be a section"),
    "a NUL in a path": ('server.data = "~\\u0000"', "NUL"),
    "a long name": (f"model.pretrained = '{'a' * 5000}'", "name a data.dataset"),
}


def refusal(call, *arguments):
    with pytest.raises(InputError) as caught:
        call(*arguments)
    text = str(caught.value)
    assert "\n" not in text
    assert len(text) < 500
    return text


@pytest.mark.parametrize("case", FILES)
def test_a_file_beyond_the_limits_is_refused(tmp_path, case):
    text, why = FILES[case]
    (path := tmp_path / "run.toml").write_text(text)
    assert why in refusal(load_config, path)


@pytest.mark.parametrize("case", VALUES)
def test_a_set_value_beyond_the_limits_is_refused(case):
    value, why = VALUES[case]
    assert why in refusal(parse_settings, [f"seed={value}"])


@pytest.mark.parametrize("part", ["a.", "é.", "."])
def test_a_key_of_too_many_parts_is_refused_in_settings_and_in_a_grid(tmp_path, part):
    key = part * 2000 + "a"
    assert DEEP in refusal(build_config, DIGITS, {key: 1})
    (spec := tmp_path / "spec.toml").write_text(f'config = "a"\ngrid."{key}" = [1]', "utf-8")
    assert DEEP in refusal(run_sweep, spec, tmp_path / "out")


def test_a_python_value_that_holds_itself_is_refused():
    loop = {}
    loop["a"] = loop["b"] = loop
    assert DEEP in refusal(build_config, DIGITS, {"privacy": loop})


def test_only_the_first_of_many_problems_are_explained():
    with pytest.raises(InputError, match=r"and 4,980 more problems$"):
        build_config(DIGITS | {f"key{number}": 1 for number in range(5000)})


def test_the_deepest_key_is_read(tmp_path):
    (path := tmp_path / "run.toml").write_text(text := "a." * (MOST_LEVELS - 1) + "a = 1")
    assert read_toml(path) == tomllib.loads(text)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(['"', "'", '"""', "'''"]), st.text("\"'\\#\n a", max_size=5))
def test_dots_in_strings_and_comments_are_no_levels(quote, start):
    dots = "a." * 50
    text = f"x = {quote}{start}{dots}{quote} # {dots}\ny = [{'1.5, ' * 50}]"
    try:
        plain = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return
    assert parse_toml(text, "the text") == plain
