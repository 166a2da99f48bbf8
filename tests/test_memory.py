"""A size that the config allows either fits in memory, or is refused before budget is reserved."""

import platform
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from federations import make_frames
from torch import nn

import dpzv
from dpzv import memory
from dpzv.config import build_config
from dpzv.data.projection import fit_projection
from dpzv.data.split import Counts
from dpzv.models.encoders import squash
from dpzv.models.task import Task
from dpzv.vertical.open.encoder import EncoderSpec
from dpzv.vertical.open.hyperparameters import derive_plan
from dpzv.vertical.open.spec import EncoderInfo
from dpzv.zeroth.directions import Directions, units
from dpzv.zeroth.estimators import UnitEstimator

CPU, GIB = torch.device("cpu"), 2**30
COUNTS = Counts(train=50_000, validation=5_000, test=10_000)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the files through which Linux tells a process its limits."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "cgroup")
    write({"proc/self/cgroup": "0::/", "cgroup/memory.max": GIB})
    return write


def require(size, **options):
    memory.require_memory("the party", [memory.Need("work", "a.key", size)], CPU, **options)


def config_with(settings, clients=("c",)):
    tree = {"method": "dpzv", "server": {"label": "y"}, "clients": {name: {} for name in clients}}
    return build_config(tree, {"privacy.epsilon": np.inf, "device": "cpu"} | settings)


def serve(settings, width=8, clients=("c",), local=False):
    offer = EncoderInfo(
        width=width, columns=9, features=9, per_unit=True, trainable=True, fitted=False
    )
    offers, task = dict.fromkeys(clients, offer), Task(classes=("a", "b"))
    return derive_plan(config_with(settings, clients), COUNTS, task, offers, local=local)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "cgroup/a/b/memory.max": "max",
            "cgroup/a/memory.max": GIB // 2,
        },
        {
            "proc/self/cgroup": "3:cpu:/\n4:memory:/a",
            "cgroup/memory/a/memory.limit_in_bytes": GIB // 2,
        },
        {"proc/self/status": "Name:\tpython\nRssAnon:\t  524288 kB"},
    ],
)
def test_the_tightest_container_limit_counts_less_what_is_in_use(container, files):
    container(files)
    require(GIB // 2)
    with pytest.raises(dpzv.InputError, match=r"the party .*cgroup\) leaves 0.50 GiB. Lower a.key"):
        require(GIB // 2 + 1)


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_a_process_limit_binds_only_what_this_process_holds(container, monkeypatch, kind, field):
    container({"proc/self/status": f"{field}:\t 786432 kB"})
    limits = {kind: (GIB, GIB)}
    monkeypatch.setattr(resource, "getrlimit", lambda k: limits.get(k, [resource.RLIM_INFINITY]))
    require(GIB // 2, elsewhere=True)
    with pytest.raises(dpzv.InputError, match=r"ulimit -.\) leaves 0.25 GiB"):
        require(GIB // 2)


def test_no_machine_has_a_petabyte():
    with pytest.raises(dpzv.InputError, match=r"Lower a\.key"):
        require(2**50)


def test_tensors_count_against_the_gpu_and_not_the_host(container, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * GIB, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: GIB)
    gpu = torch.device("cuda:0")
    memory.require_memory("it", [memory.Need("work", "a.key", 4 * GIB)], gpu)
    with pytest.raises(dpzv.InputError, match=r"cuda:0 leaves 4\.00 GiB"):
        memory.require_memory("it", [memory.Need("work", "a.key", 5 * GIB)], gpu)


@pytest.mark.parametrize(
    ("settings", "width", "key"),
    [
        ({}, 4096, "model.embedding_dim"),
        ({"train.directions": 65_536}, 8, "train.directions"),
        ({"head.hidden": 65_536}, 8, "head.hidden"),
        ({"head.hidden": 1024, "head.batch_size": 50_000}, 8, "head.batch_size"),
        ({"method": "czofo", "train.batch_size": 50_000}, 32, "train.batch_size"),
    ],
)
def test_the_server_names_the_key_to_lower(container, settings, width, key):
    serve({})
    with pytest.raises(dpzv.InputError, match=f"^the server would need .* Lower .*{key}"):
        serve(settings, width)


def test_a_simulation_counts_the_clients_too(container):
    settings, clients = {"train.directions": 2048}, [f"c{n}" for n in range(8)]
    serve(settings, clients=clients)
    with pytest.raises(dpzv.InputError, match="the parties together"):
        serve(settings, clients=clients, local=True)


@pytest.mark.parametrize(
    ("settings", "features", "width", "key"),
    [
        ({"model.init": "random"}, 20_000, 65_536, "model.embedding_dim"),
        ({"train.directions": 65_536, "train.direction_shape": "unit"}, 9, 8, "train.directions"),
        ({"train.directions": 65_536}, 9, 1, "train.directions"),
        ({"train.direction_shape": "dense"}, 9, 1024, "train.batch_size"),
        ({}, 10_000, 8, 'model.init = "random"'),
    ],
)
def test_a_client_names_the_key_to_lower(container, settings, features, width, key):
    EncoderSpec("c", "linear", 8, seed=0).prepare(config_with({}), COUNTS, 9, True, CPU)
    spec = EncoderSpec("c", "linear", width, seed=0)
    with pytest.raises(dpzv.InputError, match=f"^client 'c' would need .* Lower .*{key}"):
        spec.prepare(config_with(settings), COUNTS, features, True, CPU)


def test_principal_components_that_cannot_fit_are_refused(container):
    assert len(fit_projection(np.eye(3, dtype=np.float32), 2**31 - 1).axes[0]) == 3
    with pytest.raises(dpzv.InputError, match=r"model\.components"):
        fit_projection(np.zeros((2, 10_000), np.float32), 8)


@pytest.mark.parametrize(
    "sizes",
    [
        {
            "train.directions": 65_536,
            "model.embedding_dim": 32_768,
            "train.direction_shape": "unit",
        },
        {"head.hidden": 65_536, "model.embedding_dim": 1024},
    ],
)
def test_a_refusal_comes_in_check_too_and_costs_no_budget(container, tmp_path, sizes):
    ledger = tmp_path / "budget.jsonl"
    privacy = {"ledger": ledger, "lifetime_epsilon": 1.0, "lifetime_delta": 1e-5}
    settings = {"method": "dpzv", "device": "cpu", "head.steps": 1, "privacy": privacy} | sizes
    with pytest.raises(dpzv.InputError, match="GiB"):
        dpzv.check(*make_frames(60), label="y", settings=settings)
    with pytest.raises(dpzv.InputError, match="GiB"):
        dpzv.train(*make_frames(60), label="y", out=tmp_path / "run", settings=settings)
    assert not ledger.exists() or len(ledger.read_text().splitlines()) <= 1


@pytest.mark.parametrize(("width", "count"), [(3, 8), (40, 7), (2**19, 2)])
def test_unit_gradients_are_exact_without_a_square_matrix(width, count):
    directions, slopes = Directions(b"seed"), torch.randn(count)
    estimator = UnitEstimator(nn.Linear(2, width), squash, directions, count, 1e-3)
    chosen = torch.arange(width)[:, None] == units(5, count, width, CPU)
    shares = chosen * (width**0.5 / count) * slopes
    signs = directions.signs("linear", 5, 0, count, 3, CPU)
    weight, bias = estimator.gradient(5, slopes)
    assert torch.equal(weight, shares @ signs[:, :-1])
    assert torch.equal(bias, shares @ signs[:, -1])


FAULTS = """
import resource, sys
from dpzv.runs.process import keep_freed_memory, peak_memory
before = peak_memory()
if sys.argv[1] == "keep":
    keep_freed_memory()
grown, faults = peak_memory() - before, resource.getrusage(0).ru_minflt
for _ in range(50):
    blocks = [b"x" * 2**20 for _ in range(4)]
    del blocks
print(grown, resource.getrusage(0).ru_minflt - faults)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators differ")
def test_freed_memory_is_reused_at_no_cost_to_the_peak():
    def run(way):
        command = [sys.executable, "-c", FAULTS, way]
        return map(int, subprocess.check_output(command, timeout=60).split())

    (_, usual), (grown, faults) = run("usual"), run("keep")
    assert faults < usual / 5
    assert grown < 2**22
