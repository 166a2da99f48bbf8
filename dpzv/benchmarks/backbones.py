"""What a large encoder costs a client: memory beside inference and first order, and time."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dpzv.benchmarks.runs import Bench, Cell, table
from dpzv.config.backbones import BACKBONES
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.text import size
from dpzv.vertical.open.methods import method_class

_INFERENCE, _OURS = "inference", "dpzv"


def measure_backbone(bench: Bench, methods: Sequence[str], steps: int) -> dict[str, Any]:
    """Of the first client that has a backbone."""
    config = bench.config
    client = next(name for name in config.client_names if config.client(name).encoder in BACKBONES)
    found = {}
    for title, settings in _variants(methods, client, config.client(client).tune):
        bench.announce(f"measuring {title}")
        found[title] = run = _probe(bench, client, settings, steps, timed=title == _OURS)
        run["over"] = run["peak_memory_bytes"] - run["idle"]
        bench.announce(f"  {size(run['over'])} over idle")
    used = {title: max(run["peak_cuda_bytes"] or run["over"], 1) for title, run in found.items()}
    rows: list[list[Cell]] = []
    for title, run in found.items():
        rival = _OURS in used and title not in (_INFERENCE, _OURS)
        saved = 1 - used[_OURS] / used[title] if rival else None
        amounts = (run[key] for key in ("peak_memory_bytes", "over", "peak_cuda_bytes"))
        rows.append([title, *amounts, used[title] / used[_INFERENCE], saved])
    columns = {"client": "text"} | dict.fromkeys(("peak", "over idle", "CUDA peak"), "bytes")
    columns |= {"against inference": "ratio", "dpzv saves": "fraction"}
    note = (
        f"Resident memory of a fresh process in which {client!r} reads its data, takes steps "
        f"({steps}) and writes checkpoints. Its server is scripted. Idle is that process after its "
        "imports. Inference is the frozen control, in the same micro-batches. On a GPU the last "
        "two columns compare CUDA's peaks."
    )
    tables = [table("A client's peak memory", note, columns, rows, ["over idle"])]
    if _OURS in found:
        tables.append(_step_time(found[_OURS], steps))
    return bench.write("memory", "Peak memory", tables)


def _variants(
    methods: Sequence[str], client: str, tune: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    yield _INFERENCE, {"method": "frozen", "train.recompute": True}
    tunings: dict[str, dict[str, Any]] = {"": {}}
    if tune != "lora":
        tunings[", LoRA"] = {f"clients.{client}.tune": "lora"}
    for method in methods:
        if not method_class(method).backpropagates or tune == "head":
            yield method, {"method": method, "train.recompute": False}
            continue
        for name, tuning in tunings.items():
            for batch, recompute in ("whole batch", False), ("micro-batches", True):
                settings = {"train.optimizer": "adamw", "train.recompute": recompute}
                yield f"{method}, AdamW{name}, {batch}", {"method": method} | settings | tuning


def _probe(
    bench: Bench, client: str, settings: Mapping[str, Any], steps: int, timed: bool
) -> dict[str, Any]:
    # No server answers, so no noise need be planned.
    fixed = {"privacy.epsilon": math.inf, "train.steps": steps, "train.epochs": steps}
    config = bench.variant({**fixed, **settings})
    command = [sys.executable, "-m", "dpzv.benchmarks.probe"]
    timeout = config.network.timeout
    with bench.scratch() as folder:
        job = {"config": to_toml(config), "client": client, "out": str(folder)}
        text = json.dumps(job | {"steps": steps, "timed": timed})
        try:
            done = subprocess.run(
                command, input=text, stdout=subprocess.PIPE, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"client {client!r} took over {timeout:g} s (network.timeout)") from None
    if done.returncode:
        raise RunError(
            f"client {client!r} ended with status {done.returncode} under {dict(settings)}. If "
            "memory ran out, lower train.batch_size, or choose methods with --method."
        )
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (InputError if answer["code"] == InputError.exit_code else RunError)(answer["error"])
    return answer


def _step_time(run: Mapping[str, Any], steps: int) -> dict[str, Any]:
    return table(
        "A step of dpzv, against one forward pass",
        f"Medians of {steps}, on {run['rows']} rows in the same micro-batches. A step is every "
        "perturbed pass and the update. On a CPU, these are one thread's processor seconds.",
        {"step": "seconds", "forward pass": "seconds", "ratio": "ratio"},
        [[run["step"], run["forward"], run["step"] / run["forward"]]],
    )
