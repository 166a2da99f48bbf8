"""Audits of tiny fine-tuning configs."""

import contextlib
import csv
import sys

import pytest
import reviews
import tiny
import tomli_w

from dpzv.audits.language import audit_language
from dpzv.cli import main
from dpzv.config.loading import overridden

HEADER = "prefix", "secret", "question", "attribute", "held_out"
SECRETS = [
    ("great ? not", "cold superb silly warm", "great ? not cold", "superb", ""),
    ("terrible , very", "clever flat awful fine", "terrible , very clever", "awful", "no"),
    ("was was ?", "lovely , dull .", "It was was ?", "dull", "true"),
]


def write_secrets(path, rows=SECRETS, header=HEADER):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_config(folder, settings, family="gpt2", task="next-token"):
    """The seed makes a test repeat. The claim stands under it, though a run would disown its ε."""
    if not (folder / family).exists():
        tiny.save(folder / family, family, width=32, layers=1)
    settings = {"train.micro_batch": 256} | settings
    with contextlib.chdir(folder):
        tree = overridden(reviews.tree(folder, family, task), settings)
    tree.setdefault("privacy", {}).setdefault("insecure_noise_seed", 0)
    if tree["privacy"].get("ledger"):
        del tree["privacy"]["insecure_noise_seed"]
    (folder / "config.toml").write_text(tomli_w.dumps(tree))
    return folder / "config.toml"


def run(folder, settings, family="gpt2", task="next-token", out="out"):
    return audit_language(write_config(folder, settings, family, task), {}, folder / out)


def command(monkeypatch, *arguments):
    """The exit code of `dpzv`, run in this process."""
    monkeypatch.setattr("dpzv.cli.auditing.show_logs", lambda: None)
    monkeypatch.setattr(sys, "argv", ["dpzv", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code
