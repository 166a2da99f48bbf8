"""The release whose programs and files must keep working, and the ways in that users have.

These tests know dpzv only by its commands, its Python API, its files and its wire, so that they
hold however the package is arranged inside. `record.py` made their data with the release itself.
"""

import contextlib
import io
import json
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

COMMIT = "9ee87c9"
RECORDED = Path(__file__).with_name(COMMIT)
PLACEHOLDER = "@ROOT@"  # stands for the folder in every stored path
TEXT = ".toml", ".json"

# Fixed noise, and no rounding on the wire that would magnify another CPU's last digits.
REPEATABLE = {"privacy.insecure_noise_seed": 1, "train.codec": "fp32"}
GOLDEN = {
    **{
        method: {"method": method}
        for method in ("dpzv", "frozen", "split", "vafl", "zoo-vfl", "czofo", "label-rr")
    },
    "mlp": {"model.encoder": "mlp"},
    "regression": {
        "server.label": "balance",
        "server.label_range": [-5, 5],
        "server.drop": ["y"],
    },
}
NEW_ROWS = {party: f"new/{party}.csv" for party in ("server", "bank", "telecom")}
SCORED = {"finished": NEW_ROWS, "backbone": {"server": "new/server.csv", "desk": "new/desk.csv"}}
# Each unfinished run whose noise is fixed, with the command that goes on with it.
RESUMED = {
    "unfinished": ("simulate", "tables.toml", "--set", "privacy.insecure_noise_seed=1"),
    "upload-noise": ("simulate", "upload-noise.toml"),
    "cnn": ("simulate", "cnn.toml"),
    "dpzero-unfinished": ("finetune", "dpzero.toml"),
    "dp-sgd-unfinished": ("finetune", "dp-sgd.toml"),
}


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def read_result(run):
    return json.loads(Path(run, "result.json").read_text(encoding="utf-8"))


def copy_tree(source, target, old, new):
    """Copy a folder, and rewrite the paths that its files hold."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in target.rglob("*"):
        if path.suffix in TEXT:
            path.write_bytes(path.read_bytes().replace(str(old).encode(), str(new).encode()))


def unpack_release(folder):
    """Put the released package in `folder`. False if git does not have it, as in a plain copy."""
    if not shutil.which("git"):
        return False
    command = ["git", "archive", COMMIT, "dpzv"]
    archive = subprocess.run(command, cwd=RECORDED.parents[2], capture_output=True, timeout=60)
    if archive.returncode == 0:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True, timeout=60)
    return archive.returncode == 0


def attempt(*words):
    """`python -m dpzv WORDS` in this process: the exit code, and all that it printed."""
    said, code = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["dpzv", *map(str, words)]),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        try:
            runpy.run_module("dpzv", run_name="__main__")
        except SystemExit as stop:
            code = stop.code or 0
    return code, said.getvalue()


def command(*words):
    code, said = attempt(*words)
    assert code == 0, said
    return said


def set_flags(settings):
    pairs = (f"{key}={json.dumps(value)}" for key, value in settings.items())
    return [word for pair in pairs for word in ("--set", pair)]


@contextlib.contextmanager
def free_address():
    """The port stays bound but idle, so that only a server which asks for it can get it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def leaves(tree, prefix=""):
    """Nested objects to dotted keys."""
    if not isinstance(tree, dict) or not tree:
        return {prefix[:-1]: tree} if prefix else {}
    return {
        k: v for key, inner in tree.items() for k, v in leaves(inner, f"{prefix}{key}.").items()
    }
