"""The typed results, against the files that a release wrote."""

import json
from pathlib import Path

import pytest

from dpzv.errors import InputError
from dpzv.runs.results import read_result

STORED = Path(__file__).parents[1] / "release" / "9ee87c9" / "stored"


@pytest.mark.parametrize("path", sorted(STORED.rglob("result.json")), ids=lambda p: p.parent.name)
def test_a_released_result_is_dumped_with_the_same_keys_values_and_types(path):
    dumped, stored = read_result(path).as_dict(), json.loads(path.read_text())
    assert json.dumps(dumped, sort_keys=True) == json.dumps(stored, sort_keys=True)


def test_unknown_keys_are_kept_and_a_wrong_value_is_named(tmp_path):
    path, fields = (
        tmp_path / "result.json",
        json.loads((STORED / "finished/result.json").read_text()),
    )
    fields["parties"]["bank"]["later"] = [1]
    path.write_text(json.dumps(fields))
    assert read_result(path).as_dict() == fields
    fields["parties"]["bank"]["steps"] = "many"
    path.write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"result\.json is damaged.*'parties\.bank\.steps'"):
        read_result(path)
