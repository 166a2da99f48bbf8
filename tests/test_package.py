"""The package as a whole: its layers, its stubs, and installing it."""

import ast
import graphlib
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from federations import REPOSITORY

# A module may import from its own layer and from those after it.
LAYERS = [
    {"cli", "api", "flower", "__main__", "__init__"},
    {"audits", "sweeps", "benchmarks", "report", "serving"},
    {"vertical"},
    {"finetuning"},
    {"runs"},
    {"transport", "config"},
    {"zeroth", "privacy", "models", "data"},
    {"storage", "memory", "record", "text", "errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
HEAVY = {"dp_accounting", "sklearn", "scipy", "pandas", "pyarrow", "matplotlib", "torchvision"}


def imports():
    """(file, its top-level part, an imported module) for every import in the package."""
    for path in (REPOSITORY / "dpzv").rglob("*.py"):
        part = path.relative_to(REPOSITORY).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def loaded_by(modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    return {name.partition(".")[0] for name in python("-c", code).split()}


@pytest.mark.slow
def test_imports_point_down_the_layers_only():
    own = [
        (path, part, name.split(".")[1]) for path, part, name in imports() if name[:5] == "dpzv."
    ]
    assert [(path, name) for path, part, name in own if DEPTH[name] < DEPTH[part]] == []


@pytest.mark.slow
def test_no_two_parts_of_a_layer_import_each_other():
    edges = {(part, name.split(".")[1]) for _, part, name in imports() if name[:5] == "dpzv."}
    graph = {part: {b for a, b in edges if a == part != b} for part in DEPTH}
    graphlib.TopologicalSorter(graph).prepare()
    assert "finetuning" not in graph["vertical"]
    front_ends = {"cli", "api", "flower"}
    assert not {(a, b) for a, b in edges if a != b and {a, b} <= front_ends}


@pytest.mark.slow
def test_parties_know_no_sockets_and_nothing_pickles():
    found = {(part, name.partition(".")[0]) for _, part, name in imports()}
    assert not {name for _, name in found} & {"pickle", "multiprocessing", "joblib", "shelve"}
    assert {part for part, name in found if name == "grpc"} == {"transport", "benchmarks"}


@pytest.mark.slow
def test_help_and_clients_import_nothing_that_they_do_not_need():
    assert not loaded_by("dpzv.cli") & (HEAVY | {"torch", "numpy", "pydantic", "grpc"})
    assert not loaded_by("dpzv.vertical.client, dpzv.transport.grpc_client") & HEAVY


def test_the_stubs_match_the_protocol(tmp_path):
    outputs = f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"
    source = "-Idpzv/transport=proto", "dpzv/transport/wire.proto"
    python("-m", "grpc_tools.protoc", *outputs, *source, cwd=REPOSITORY)
    for name in "dpzv/transport/wire_pb2.py", "dpzv/transport/wire_pb2.pyi":
        assert (tmp_path / name).read_text() == (REPOSITORY / name).read_text(), "run `make stubs`"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, route):
    clone, site = tmp_path / "clone", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "*.egg-info", "tests")
    shutil.copytree(REPOSITORY, clone, ignore=ignored)
    shutil.copytree(REPOSITORY / "dpzv" / "runs", clone / "dpzv" / "runs", ignore=ignored)
    if route == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in ("init",), ("add", "."), (*author, "commit", "-m", "Copy"):
            subprocess.run(["git", *arguments], cwd=clone, check=True, capture_output=True)
        package = f"git+file://{clone}"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    python("-m", "pip", "install", *offline, "--target", site, package)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import dpzv; print(dpzv.__file__)", **outside).startswith(str(site))
    transport = "grpc" if route == "wheel" else "memory"
    settings = "--set", f"network.transport={transport}", "--set", "data.clients=2"
    shown = python(site / "bin" / "dpzv", "simulate", "--out", "run", *settings, **outside)
    assert all(
        words in shown
        for words in ("frozen control", "(ε, δ)", "What the server learns", "peak memory")
    )
    result, control = (
        json.loads((tmp_path / "run" / name / "result.json").read_text())["test_refit"]["accuracy"]
        for name in (".", "frozen.control")
    )
    assert result > control
    python(site / "bin" / "dpzv", "report", "run", **outside)


def test_version_is_that_of_the_project():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert python("-m", "dpzv", "--version") == f"dpzv {project['version']}\n"
