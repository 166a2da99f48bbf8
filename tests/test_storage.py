import json

import pytest
import torch
from safetensors.torch import save_file

from dpzv import storage
from dpzv.errors import InputError


def test_no_flipped_bit_in_a_file_of_tensors_goes_unseen(tmp_path):
    path = tmp_path / "weights.safetensors"
    storage.write_tensors(path, {"a": torch.arange(3.0), "b": torch.ones(2)}, {"step": 7})
    content = path.read_bytes()
    assert storage.read_tensors(path)[1]["step"] == 7
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        with pytest.raises(InputError):
            storage.read_tensors(path)


def test_checked_json_survives_another_layout_and_no_other_value(tmp_path):
    path = tmp_path / "run.json"
    storage.write_checked_json(path, {"centre": 0.25, "counts": {1: 2}})
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True))
    assert storage.read_checked_json(path)["centre"] == 0.25
    path.write_text(path.read_text().replace("0.25", "0.35"))
    with pytest.raises(InputError, match="checksum"):
        storage.read_checked_json(path)


def test_files_of_version_1_open_without_a_checksum_and_later_versions_do_not(tmp_path):
    old = {"format_version": 1, "step": 3}
    (tmp_path / "run.json").write_text(json.dumps(old))
    save_file({"a": torch.ones(2)}, tmp_path / "weights", {"dpzv": json.dumps(old)})
    assert storage.read_checked_json(tmp_path / "run.json") == old
    assert storage.read_tensors(tmp_path / "weights")[1] == old
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="Upgrade dpzv"):
        storage.read_checked_json(tmp_path / "run.json")


def test_a_line_after_a_torn_one_stands_on_its_own(tmp_path):
    (tmp_path / "log").write_text("whole\ntor")
    lines = storage.Lines(tmp_path / "log")
    lines.write("next")
    lines.write("last")
    assert (tmp_path / "log").read_text() == "whole\ntor\nnext\nlast\n"
