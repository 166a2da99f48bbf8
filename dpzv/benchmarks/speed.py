"""Speed, as ratios against the limits that this machine sets."""

import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch

from dpzv.benchmarks.echo import bare_exchanges_per_second
from dpzv.benchmarks.runner import (
    BenchRunner,
    clients_of,
    simulate_in,
)
from dpzv.config import SERVER, Config, build_config
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.bench_results import Benchmark, BenchTable, Unit, Value
from dpzv.runs.directory import METRICS_FILE
from dpzv.runs.process import thread_share
from dpzv.runs.results import VerticalResult
from dpzv.transport import codec
from dpzv.transport.messages import STEP, Message
from dpzv.vertical.in_memory import agree_plan, open_parties
from dpzv.vertical.open.client import OpenClient, Training
from dpzv.vertical.open.head import head_steps_due
from dpzv.vertical.open.methods.base import Upload
from dpzv.vertical.open.server import OpenServer

_PROCESSES = {"network.transport": "grpc", "train.evaluations": 0}
_SLOWDOWN = 5
_TINY = {
    "data": {"dataset": "digits", "clients": 1},
    "model": {"embedding_dim": 2},
    "train": {"batch_size": 16, "directions": 1, "epochs": 40, "evaluations": 0},
    "head": {"steps": 50, "hidden": 0},
}


def measure_speed(bench: BenchRunner, repeats: int) -> Benchmark:
    threads = torch.get_num_threads()
    try:
        tables = [_overhead(bench, repeats), _exchanges(bench, repeats), _directions(bench)]
    finally:
        torch.set_num_threads(threads)
    if len(bench.config.client_names) > 1:
        tables.append(_straggler(bench))
    return bench.write("speed", "Speed", tables)


def _overhead(bench: BenchRunner, repeats: int) -> BenchTable:
    runs, loops = [], defaultdict(list)
    for _ in range(repeats):
        runs.append(bench.run(_PROCESSES).train_seconds)
        for threads in sorted({1, thread_share(1)}):
            bench.announce(f"running the plain loop on {threads} threads")
            torch.set_num_threads(threads)
            with bench.scratch() as folder:
                loops[threads].append(plain_loop_seconds(*untrained_parties(bench.config, folder)))
    run, loop = statistics.median(runs), min(map(statistics.median, loops.values()))
    return BenchTable.build(
        "Training in processes, against a plain loop",
        f"Medians of {repeats}. The loop calls the same kernels in one process, on one thread or "
        "on all the cores, whichever is faster.",
        {"processes": "seconds", "plain loop": "seconds", "ratio": "ratio"},
        [[run, loop, run / loop]],
    )


def _exchanges(bench: BenchRunner, repeats: int) -> BenchTable:
    ours, bare = [], []
    for _ in range(repeats):
        bench.announce("running a tiny model, and a bare stream")
        result, moments = _step_moments(bench, build_config(_TINY | {"device": "cpu"}))
        (client,) = clients_of(result)
        up, down = (
            client.step_bytes_sent // client.steps,
            client.step_bytes_received // client.steps,
        )
        ours.append(_rate(*moments.values()))
        bare.append(bare_exchanges_per_second(up, down, client.steps))
    rate, limit = statistics.median(ours), statistics.median(bare)
    return BenchTable.build(
        "Exchanges per second with a tiny model, against a bare stream",
        f"Medians of {repeats}. One client on digits, with 16 rows and K = 1, noise and ledger on. "
        f"The bare stream carries the same {up} bytes up and {down} down.",
        {"dpzv": "count", "bare gRPC": "count", "ratio": "ratio"},
        [[rate, limit, rate / limit]],
    )


def _directions(bench: BenchRunner) -> BenchTable:
    torch.set_num_threads(1)
    rows: list[list[Value]] = []
    for shape in "unit", "dense":
        bench.announce(f"timing a client's step with {shape} directions")
        (one, _), (many, product) = (_client_step(bench, shape, count) for count in (1, 32))
        rows.append([shape, one, many, many / one, product])
    columns: dict[str, Unit] = {"directions": "text", "K = 1": "seconds", "K = 32": "seconds"}
    columns |= {"ratio": "ratio", "product alone": "seconds"}
    return BenchTable.build(
        "A client's step at K = 32, against K = 1",
        "One thread: gather the batch, probe, encode the upload, apply a reply. The last column "
        "is the one matrix product that a linear encoder needs at K = 32.",
        columns,
        rows,
    )


def _client_step(bench: BenchRunner, shape: str, count: int) -> tuple[float, float]:
    config = bench.variant(
        {"method": "dpzv", "train.directions": count, "train.direction_shape": shape}
    )
    with bench.scratch() as folder:
        client = next(iter(untrained_parties(config, folder)[1].values()))
    steps, offer = min(client.terms.plan.schedule.steps, 10), client.manifest.offer
    precision = client.terms.codec_for(offer, config.train.codec).precision(STEP)

    def step() -> None:
        client.step %= steps
        inputs = client.inputs()
        tensors = Upload(*client.learner.upload(client.step, inputs))._asdict()
        codec.encode(Message(STEP, tensors=tensors, precision=precision))
        client.advance(inputs, torch.randn(count))

    batch = client.inputs()
    weights = batch.new_ones(offer.features, client.method.upload_entries(1))
    return _median_seconds(step), _median_seconds(lambda: (batch @ weights)[0, 0].item())


def _straggler(bench: BenchRunner) -> BenchTable:
    slow, *others = bench.config.client_names
    epochs = {"train.epochs": min(bench.config.train.epochs or 5, 5)}

    def rates(settings: Mapping[str, Any]) -> tuple[float, float, int]:
        bench.announce(f"running with {dict(settings) or 'no client slowed'}")
        result, moments = _step_moments(bench, bench.variant(_PROCESSES | epochs | dict(settings)))
        rest = statistics.mean(_rate(moments[name]) for name in others)
        assert result.staleness is not None
        return rest, _rate(moments[slow]), result.staleness.max

    even = rates({})
    delay = {f"clients.{slow}.delay": (_SLOWDOWN - 1) / even[1]}
    bounds = {
        "0 (a barrier)": 0,
        "as configured": bench.config.train.max_staleness,
        "inf": math.inf,
    }
    slowed = {name: rates(delay | {"train.max_staleness": bound}) for name, bound in bounds.items()}
    barrier = slowed["0 (a barrier)"][0]
    return BenchTable.build(
        f"One client slowed {_SLOWDOWN}×",
        f"Before each step it sleeps for {_SLOWDOWN - 1} of its undisturbed steps. Under a finite "
        "bound, the others fall to its pace once they are that far ahead.",
        {
            "max_staleness": "text",
            "others, steps/s": "count",
            "slowed, steps/s": "count",
            "largest staleness": "count",
            "others / barrier": "ratio",
        },
        [["none slowed", *even, None]] + [[n, *r, r[0] / barrier] for n, r in slowed.items()],
        ["others, steps/s"],
    )


def _step_moments(
    bench: BenchRunner, config: Config
) -> tuple[VerticalResult, dict[str, list[float]]]:
    """A run's result, and when the server answered each step of each client."""
    moments = defaultdict(list)
    with bench.scratch() as folder:
        result = simulate_in(folder, config)
        for row in map(json.loads, (folder / SERVER / METRICS_FILE).read_text().splitlines()):
            if row["kind"] == "step":
                moments[row["client"]].append(row["seconds"])
    return result, moments


def _rate(moments: list[float]) -> float:
    return max(len(moments) - 1, 1) / max(moments[-1] - moments[0], 1e-4)


def _median_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(60):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def untrained_parties(config: Config, out: Path) -> tuple[OpenServer, dict[str, Training]]:
    """The server's and the clients' state once the plan is frozen, with nothing released yet."""
    with open_parties(config, out) as (server, clients):
        agree_plan(server, clients, server.traffic)
    trainings = {client.name: cast(OpenClient, client.side).training for client in clients}
    return cast(OpenServer, server.side), trainings


def plain_loop_seconds(server: OpenServer, clients: dict[str, Training]) -> float:
    """The arithmetic of a run as one loop: no messages, codec, ledger, checks or logs.

    It calls the kernels that a run calls, so a run's extra time is its overhead alone.
    """
    plan, cache, head = server.plan, server.cache, server.head_training
    mechanism, targets = GaussianMechanism(plan.replies, SecretRandom()), server.targets

    def refresh() -> None:
        for name, client in clients.items():
            cache.values[:, cache.columns[name]] = apply_in_chunks(client.encoder, client.features)

    def train_head(end: int) -> None:
        while head.step < end:
            head.advance(head.noisy_sum(cache.values, targets).float())

    started = time.perf_counter()
    refresh()
    for step in range(plan.schedule.steps):
        rows = torch.from_numpy(plan.schedule.batch(step)).to(targets.device)
        for turn, (name, client) in enumerate(clients.items()):
            inputs, columns = client.inputs(), cache.columns[name]
            upload = Upload(*client.learner.upload(step, inputs))
            block = cache.values.index_select(0, rows)
            block[:, columns] = upload.embeddings
            cache.values.index_copy_(0, rows, block)
            train_head(head_steps_due(plan, step + turn / len(clients)))
            gradients = head.gradients.by_inputs(block, targets[rows], columns)[0]
            reply = client.method.answer(step, gradients, upload, mechanism)
            client.advance(inputs, reply.float().flatten())
    refresh()
    train_head(plan.head_steps)
    cache.values.sum().item()  # waits for a GPU
    return time.perf_counter() - started
