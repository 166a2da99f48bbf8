"""What DP-SGD's clipping costs: tied against untied, ghost against per-sample, and Opacus."""

import importlib.util
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpzv.benchmarks.clipping_steps import Steps, Variant
from dpzv.benchmarks.runs import Cell, claim_folder, table, write_bench
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.finetuning.config import FinetuneConfig, load_finetune

_DEADLINE_SECONDS = 3600
_STEPS: Mapping[str, tuple[bool, Variant]] = {  # whether tied, and how clipped
    "ghost, tied": (True, "ghost"),
    "ghost, tied, without the cross term": (True, "no cross term"),
    "ghost, untied": (False, "ghost"),
    "Opacus's ghost mode, untied": (False, "opacus"),
}
Announce = Callable[[str], None]


def measure_clipping(
    config: Path, settings: Mapping[str, Any], out: Path, announce: Announce, repeats: int
) -> dict[str, Any]:
    base = load_finetune(config, settings)
    if base.method != "dp-sgd" or base.chosen_task == "classifier" or base.chosen_tune == "head":
        raise InputError(
            f'{config}: bench clipping needs method = "dp-sgd", a prompt or next-token task, and a '
            'model.tune other than "head"'
        )
    rows = base.train.batch_size or 24

    def variant(tied: bool, clipping: str = "ghost") -> FinetuneConfig:
        whole_batch = {"train.batch_size": rows, "train.micro_batch": rows}
        changes = {"model.tie_embeddings": tied, "privacy.clipping": clipping}
        return load_finetune(config, dict(settings) | whole_batch | changes)

    claim_folder(out)
    # Memory comes first, while this process holds no model.
    memory = _memory({name: variant(True, name) for name in ("ghost", "per-sample")}, announce)
    times = _times({tied: variant(tied) for tied in (True, False)}, announce, repeats)
    padding = f"to {base.model.max_tokens or 'the most'} tokens" if base.train.pad else "as needed"
    notes = [
        f"{base.model.name} ({base.chosen_tune}), {rows} rows in one micro-batch, padded "
        f"{padding}. A step is the forward and backward passes, clipping, noise and Adam.",
        "The steps are charged to no ledger, and their weights are thrown away.",
    ]
    return write_bench(out, "clipping", "Per-row clipping", notes, [*times, memory])


def _memory(configs: Mapping[str, FinetuneConfig], announce: Announce) -> dict[str, Any]:
    found = {}
    for name, config in configs.items():
        announce(f"running two steps with {name} clipping in a fresh process")
        found[name] = _in_fresh_process(name, config)
    key = "peak_cuda_bytes" if found["ghost"]["peak_cuda_bytes"] else "peak_memory_bytes"
    return table(
        "Peak memory, tied",
        "Two steps in a fresh process: what torch allocated on a GPU, or else the resident memory "
        "of the whole process. The time is the second step's.",
        {"clipping": "text", "peak": "bytes", "less than per-sample": "fraction"}
        | {"step": "seconds"},
        [
            [name, usage[key], 1 - usage[key] / found["per-sample"][key], usage["seconds"]]
            for name, usage in found.items()
        ],
        ["peak"],
    )


def _in_fresh_process(name: str, config: FinetuneConfig) -> dict[str, Any]:
    command = [sys.executable, "-m", Steps.__module__]
    try:
        done = subprocess.run(
            command, input=to_toml(config).encode(), capture_output=True, timeout=_DEADLINE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"two steps with {name} clipping took over an hour") from None
    if not done.returncode:
        usage: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
        return usage
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode == InputError.exit_code:
        raise InputError(cause)
    if done.returncode < 0:
        cause = f"signal {-done.returncode}. If memory ran out, lower train.batch_size."
    raise RunError(f"the steps with {name} clipping failed: {cause}")


def _times(
    configs: Mapping[bool, FinetuneConfig], announce: Announce, repeats: int
) -> list[dict[str, Any]]:
    with_opacus = importlib.util.find_spec("opacus") is not None
    steps = {
        name: Steps(configs[is_tied], variant, repeats + 1)
        for name, (is_tied, variant) in _STEPS.items()
        if with_opacus or variant != "opacus"
    }
    rounds = []
    for index in range(repeats + 1):
        announce(f"timing round {index} of {repeats}" if index else "warming up")
        # A step's time depends on what memory the one before it left, so the order turns.
        first = index % len(steps)
        order = [*steps][first:] + [*steps][:first]
        rounds.append({name: steps[name].timed(index) for name in order})
    del rounds[0]

    def ratio(one: str, other: str) -> list[Cell]:
        ratios = [seconds[one] / seconds[other] for seconds in rounds if other in seconds]
        return [one, other, statistics.median(ratios) if ratios else None]

    tied, no_cross_term, untied, opacus = _STEPS
    note = (
        "Without the cross term the clipping bound does not hold. For Opacus, Conv1D layers become "
        "Linear, which its ghost mode covers; its sums are float32 and its noise is torch's."
    )
    return [
        table(
            "Ratios of step times",
            f"Medians over {repeats} rounds, in which all take a step on the same rows."
            + ("" if with_opacus else " Opacus is not installed."),
            {"step": "text", "against": "text", "ratio": "ratio"},
            [ratio(tied, untied), ratio(tied, no_cross_term), ratio(untied, opacus)],
        ),
        table(
            "Step times",
            note,
            {"step": "text", "median": "seconds"},
            [[name, statistics.median(seconds[name] for seconds in rounds)] for name in steps],
            ["median"],
        ),
    ]
