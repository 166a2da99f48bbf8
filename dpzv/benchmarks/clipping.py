"""What DP-SGD's clipping costs: tied against untied, ghost against per-sample, and Opacus."""

import dataclasses
import importlib.util
import random
import statistics
import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from dpzv.benchmarks.runner import (
    Job,
    claim_folder,
    measure_in_child,
    serve_measurement,
    write_benchmark,
)
from dpzv.config.loading import to_toml
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig, build_finetune, load_finetune
from dpzv.finetuning.gradients import PrivateGradient
from dpzv.finetuning.gradients.clipping import GhostRows
from dpzv.finetuning.gradients.ghost import Factored, own_terms
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.trainer import Trainer
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.bench_results import Benchmark, BenchTable, Value
from dpzv.runs.usage import measure_usage
from dpzv.zeroth.estimators import trainable

Variant = Literal["ghost", "no cross term", "opacus"]
Release = Callable[[Iterable[Callable[[], Tensor]], float], None]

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
) -> Benchmark:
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
    return write_benchmark(out, "clipping", "Per-row clipping", notes, [*times, memory])


def _memory(configs: Mapping[str, FinetuneConfig], announce: Announce) -> BenchTable:
    found = {}
    for name, config in configs.items():
        announce(f"running two steps with {name} clipping in a fresh process")
        found[name] = _in_fresh_process(name, config)
    key = "peak_cuda_bytes" if found["ghost"]["peak_cuda_bytes"] else "peak_memory_bytes"
    return BenchTable.build(
        "Peak memory, tied",
        "Two steps in a fresh process: what torch allocated on a GPU, or else the resident memory "
        "of the whole process. The time is the second step's.",
        {
            "clipping": "text",
            "peak": "bytes",
            "less than per-sample": "fraction",
            "step": "seconds",
        },
        [
            [name, usage[key], 1 - usage[key] / found["per-sample"][key], usage["seconds"]]
            for name, usage in found.items()
        ],
        ["peak"],
    )


def _in_fresh_process(name: str, config: FinetuneConfig) -> dict[str, Any]:
    job, what = {"config": to_toml(config)}, f"two steps with {name} clipping"
    return measure_in_child(__name__, job, what, _DEADLINE_SECONDS)


def _times(
    configs: Mapping[bool, FinetuneConfig], announce: Announce, repeats: int
) -> list[BenchTable]:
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

    def ratio(one: str, other: str) -> list[Value]:
        ratios = [seconds[one] / seconds[other] for seconds in rounds if other in seconds]
        return [one, other, statistics.median(ratios) if ratios else None]

    tied, no_cross_term, untied, opacus = _STEPS
    note = (
        "Without the cross term the clipping bound does not hold. For Opacus, Conv1D layers become "
        "Linear, which its ghost mode covers; its sums are float32 and its noise is torch's."
    )
    return [
        BenchTable.build(
            "Ratios of step times",
            f"Medians over {repeats} rounds, in which all take a step on the same rows."
            + ("" if with_opacus else " Opacus is not installed."),
            {"step": "text", "against": "text", "ratio": "ratio"},
            [ratio(tied, untied), ratio(tied, no_cross_term), ratio(untied, opacus)],
        ),
        BenchTable.build(
            "Step times",
            note,
            {"step": "text", "median": "seconds"},
            [[name, statistics.median(seconds[name] for seconds in rounds)] for name in steps],
            ["median"],
        ),
    ]


class _LayerByLayerRows(GhostRows):
    """Not private where weights are shared. It exists to be timed."""

    def _squared_norms(self, uses: list[Factored]) -> Tensor:
        return own_terms(uses)


class Steps:
    """Bare DP-SGD steps: a model of its own, and `count` batches drawn from the seed alone."""

    def __init__(
        self, config: FinetuneConfig, variant: Variant, count: int, multiplier: float = 1.0
    ) -> None:
        assert config.train.batch_size
        self._size, corpus = config.train.batch_size, read_corpus(config)
        rows = random.Random(config.seed).choices(corpus.train, k=count * self._size)
        trainer = Trainer(config, dataclasses.replace(corpus, train=rows, validation=[], test=[]))
        self._trainable, self.device = trainer.trainable, trainer.model.device
        self.model = model = trainer.trainable.module
        noise = Noise(clip=config.privacy.clip or 1.0, multiplier=multiplier)
        self._release: Release
        if variant == "opacus":
            from dpzv.benchmarks.clipping_opacus import OpacusGradient

            self._release = OpacusGradient(model, noise, self._size).release
        else:
            form = config.privacy.clipping if variant == "ghost" else _LayerByLayerRows
            mechanism = GaussianMechanism(noise, SecretRandom())
            self._release = PrivateGradient(model, form, mechanism).release
        rate = config.train.learning_rate or 1e-4
        self._adam = torch.optim.Adam(trainable(model).values(), rate, fused=True)

    def release(self, index: int) -> None:
        rows = range(index * self._size, (index + 1) * self._size)
        self._release(self._trainable.passes("train", rows), self._size)

    def timed(self, index: int) -> float:
        """Take a step on batch `index`, and return its seconds."""
        started = time.perf_counter()
        self.release(index)
        self._adam.step()
        self._adam.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - started


def _two_steps(job: Job) -> dict[str, Any]:
    """Adam's moments exist only from the second step on."""
    steps = Steps(build_finetune(tomllib.loads(job["config"])), "ghost", 2)
    seconds = [steps.timed(index) for index in range(2)][-1]
    return measure_usage(steps.device).model_dump() | {"seconds": seconds}


if __name__ == "__main__":
    serve_measurement(_two_steps)
