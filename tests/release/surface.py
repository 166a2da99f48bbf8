"""Asks dpzv, as a user would, which flags and config keys it takes."""

import inspect
import re
from pathlib import Path

import tomli_w
from release.baseline import attempt

# Every probe has this unknown key too, so that its config is checked and nothing runs.
STOP = "no_such_key"
# For each kind of file: the command that reads it, and the least that it must hold.
_FINETUNE = {"model": {"name": "a/b"}, "data": {"dataset": "sst2"}}
FILES = {
    "vertical": (("check",), {}),
    "finetune": (("finetune", "--out", "run"), _FINETUNE),
    "audit": (("audit", "--out", "run"), {"audit": {STOP: 1}}),
    "language audit": (("audit", "--out", "run"), _FINETUNE | {"audit": {STOP: 1}}),
    "sweep": (("sweep", "--out", "run"), {"config": "a.toml"}),
}


def refusals(kind, settings):
    """What dpzv says against these keys of a file, which is written in the working directory."""
    (name, *flags), least = FILES[kind]
    tree = {key: dict(part) if isinstance(part, dict) else part for key, part in least.items()}
    for key, value in (settings | {STOP: 1}).items():
        *sections, last = key.split(".")
        table = tree
        for section in sections:
            table = table.setdefault(section, {})
        table[last] = value
    Path("probe.toml").write_text(tomli_w.dumps(tree))
    code, said = attempt(name, "probe.toml", *flags)
    assert code == 2, said
    assert STOP in said, said
    lines = said.replace("error: probe.toml: ", "").splitlines()
    return [
        line
        for line in lines
        for key in settings
        if re.match(rf"(unknown key ')?{re.escape(key)}[ .']", line)
    ]


def commands():
    return re.findall(r"^  ([a-z-]+) ", attempt("--help")[1].split("Commands:")[1], re.MULTILINE)


def flags(name):
    """Each flag of a command, and whether it must be given."""
    entries = re.split(r"\n  (?=-)", attempt(name, "--help")[1].split("Options:")[1])
    return {
        re.search(r"--[a-z-]+", entry)[0]: "required]" in entry
        for entry in entries
        if "--" in entry
    }


def signature(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
