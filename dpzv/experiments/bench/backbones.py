"""What a large encoder costs a client: memory beside inference and first order, and time."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from dpzv.config import Config
from dpzv.config.backbones import BACKBONES
from dpzv.experiments.bench.memory import CLIENT_IMPORTS, idle_memory
from dpzv.experiments.bench.plain import untrained_parties
from dpzv.experiments.bench.runs import Bench, Cell, table
from dpzv.methods import method_class
from dpzv.models.pretrained import import_extra, load_config
from dpzv.runtime.process import thread_share

# The second step meets whatever the first one left behind.
_MOST_STEPS = 2
_INFERENCE = "inference"


def measure_backbone(bench: Bench, methods: Sequence[str], repeats: int) -> dict[str, Any]:
    """Of the first client that has a backbone."""
    config = bench.config
    client = next(name for name in config.client_names if config.client(name).encoder in BACKBONES)
    short = {
        "network.transport": "grpc",
        "train.steps": min(config.train.steps or _MOST_STEPS, _MOST_STEPS),
        "train.evaluations": 0,
    }
    for name in config.client_names:  # the server only waits
        threads = config.client(name).threads or thread_share(len(config.client_names))
        short[f"clients.{name}.threads"] = threads
    idle, found = cache(idle_memory), {}
    for title, settings in _variants(methods, client, config.client(client).tune):
        party = bench.run(short | settings)["parties"][client]
        peak = party["peak_memory_bytes"]
        over = peak - idle(_imports(bench.variant(settings), client))
        found[title] = peak, over, party["peak_cuda_bytes"]
    used = {title: cuda or over for title, (_, over, cuda) in found.items()}
    rows: list[list[Cell]] = [
        [title, *found[title], amount / used[_INFERENCE], _saving(used.get("dpzv"), amount, title)]
        for title, amount in used.items()
    ]
    columns = {"client": "text"} | dict.fromkeys(("peak", "over idle", "CUDA peak"), "bytes")
    columns |= {"against inference": "ratio", "dpzv saves": "fraction"}
    note = (
        f"Resident memory of the whole process of {client!r} in a run of {short['train.steps']} "
        "steps, with its data and checkpoints. An idle process has done the imports, and holds no "
        "weights or data. Inference is the frozen control, in the same micro-batches. On a GPU the "
        "last two columns compare CUDA's peaks."
    )
    tables = [table("A client's peak memory", note, columns, rows, ["over idle"])]
    if "dpzv" in methods:
        tables.append(_step_time(bench, client, repeats))
    return bench.write("memory", "Peak memory", tables)


def _variants(
    methods: Sequence[str], client: str, tune: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    yield _INFERENCE, {"method": "frozen"}
    lora = {f"clients.{client}.tune": "lora"}
    for method in methods:
        if not method_class(method).backpropagates or tune == "head":
            yield method, {"method": method}
            continue
        for name, tuning in {"": {}, ", LoRA": lora}.items() if tune != "lora" else [("", {})]:
            for batch, recompute in ("whole batch", False), ("micro-batches", True):
                settings = {"train.optimizer": "adamw", "train.recompute": recompute}
                yield f"{method}, AdamW{name}, {batch}", {"method": method} | settings | tuning


def _saving(ours: float | None, theirs: float, title: str) -> float | None:
    return None if ours is None or title in (_INFERENCE, "dpzv") else 1 - ours / theirs


def _imports(config: Config, client: str) -> str:
    """The modules that this client loads before it reads any file."""
    section = config.client(client)
    modules = [CLIENT_IMPORTS]
    # Arrow imports pandas when it first meets a Python value.
    modules += (
        ["dpzv.data.texts", "pandas"] if section.encoder == "text" else ["dpzv.data.pictures"]
    )
    if section.encoder in ("text", "vision"):
        described = load_config(str(section.pretrained), f"the encoder of client {client!r}")
        model = import_extra("transformers").MODEL_MAPPING[type(described)]
        modules += [model.__module__, "transformers.models.auto.modeling_auto"]
        modules += ["transformers.models.auto.tokenization_auto"] * (section.encoder == "text")
    elif section.encoder != "cnn":
        modules.append("torchvision.models")
    return ", ".join(modules + ["peft"] * (section.tune == "lora"))


def _step_time(bench: Bench, client: str, repeats: int) -> dict[str, Any]:
    bench.announce("timing a step and a forward pass")
    config = bench.variant(
        {"method": "dpzv", "train.directions": 1, "train.backbone_directions": 1}
    )
    with bench.scratch() as folder:
        training = untrained_parties(config, folder)[1][client]
    inputs, threads = training.inputs(), torch.get_num_threads()
    on_cpu = inputs.device.type == "cpu"

    def step() -> None:
        training.step = 0
        training.learner.upload(0, inputs)
        training.advance(inputs, torch.ones(1))

    @torch.no_grad()
    def seconds(work: Callable[[], object]) -> float:
        clock = time.process_time if on_cpu else time.perf_counter
        started = clock()
        work()
        if not on_cpu:
            torch.cuda.synchronize()
        return clock() - started

    torch.set_num_threads(1)
    try:
        pairs = [(seconds(step), seconds(lambda: training.encoder(inputs))) for _ in range(repeats)]
    finally:
        torch.set_num_threads(threads)
    one_step, one_pass = map(statistics.median, zip(*pairs, strict=True))
    return table(
        "A step at K = 1, against one forward pass",
        f"Medians of {repeats}, on {len(inputs)} rows in the same micro-batches. A step is both "
        "perturbed passes and the update. On a CPU, these are one thread's processor seconds.",
        {"step": "seconds", "forward pass": "seconds", "ratio": "ratio"},
        [[one_step, one_pass, one_step / one_pass]],
    )
