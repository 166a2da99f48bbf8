"""A GPU's first check: five measurements in one table, with no network and no data."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpzv.benchmarks.clipping import Steps, Variant
from dpzv.benchmarks.memory import probe_client
from dpzv.benchmarks.runner import (
    BenchRunner,
    Job,
    measure_in_child,
    serve_measurement,
    simulate_in,
    write_benchmark,
)
from dpzv.benchmarks.synthetic import Sizes, write_model, write_texts
from dpzv.config import Config, build_config
from dpzv.errors import DpzvError, InputError
from dpzv.finetuning.config import build_finetune
from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.custom import seeded
from dpzv.models.devices import select_device
from dpzv.models.pretrained import Precision
from dpzv.runs.bench_results import Benchmark, BenchTable, Unit, Value
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import trainable
from dpzv.zeroth.layered import LayeredEstimator
from dpzv.zeroth.precision import smoothing_for

# What was measured, its target, its unit and its value.
Figure = tuple[str, str, Unit, float]

_DEADLINE_SECONDS = 250.0
_ROUNDS = 3
_UNITS: tuple[Unit, ...] = ("ratio", "fraction", "bytes", "seconds")


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise InputError(
            f"bench gpu needs a CUDA device, and PyTorch {torch.__version__} sees none. Nothing "
            "was measured."
        )


def measure_gpu(
    out: Path, announce: Callable[[str], None], device: str = "auto", sizes: Sizes | None = None
) -> tuple[Benchmark, list[str]]:
    """The benchmark, and why any measurement failed. One that fails does not stop the others."""
    sizes, deadline = sizes or Sizes(), time.monotonic() + _DEADLINE_SECONDS
    bench = BenchRunner(build_config(_digits(device, sizes)), out, announce)
    figures: list[Figure] = []
    failures = []
    with bench.scratch() as folder:
        announce("building models with random weights")
        for family in "distilbert", "gpt2":
            write_model(folder / family, family, sizes)
        texts = write_texts(folder / "texts.csv", sizes.rows + 8, sizes)
        bench.config = _client_config(folder / "distilbert", texts, device, sizes)
        job = {"folder": str(folder), "device": device, "sizes": vars(sizes)}

        def seconds_left() -> float:
            return max(deadline - time.monotonic(), 1.0)

        for name in "agreement", "client", "clipping", "processes":
            announce(f"measuring: {name}")
            try:
                if name == "client":
                    figures += _client(bench, seconds_left)
                else:
                    found = measure_in_child(__name__, job | {"name": name}, "it", seconds_left())
                    figures += found["figures"]
            except DpzvError as error:
                failures.append(f"Not measured ({name}): {str(error).rstrip('.')}.")
    note = (
        f"Transformers of {sizes.layers} layers of width {sizes.width}, with random weights, on "
        f"rows of {sizes.tokens} tokens. Times are medians of {_ROUNDS}. On a GPU, memory is the "
        "peak of what torch allocated."
    )
    columns: dict[str, Unit] = {"measurement": "text", "target": "text", **{u: u for u in _UNITS}}
    rows: list[list[Value]] = [
        [what, target, *(value if unit == each else None for each in _UNITS)]
        for what, target, unit, value in figures
    ]
    table = BenchTable.build(f"On {select_device(device, 'bench')}", note, columns, rows)
    return write_benchmark(out, "gpu", "A GPU's first check", failures, [table]), failures


def _client_config(model: Path, texts: Path, device: str, sizes: Sizes) -> Config:
    data = {"dataset": "texts", "root": str(texts), "clients": 1, "validation_fraction": 0.0}
    encoder = {"encoder": "text", "pretrained": str(model), "tune": "full"}
    return build_config(
        {
            "method": "dpzv",
            "device": device,
            "data": data | {"test_fraction": 8 / (sizes.rows + 8)},
            "model": encoder | {"max_tokens": sizes.tokens, "embedding_dim": 8},
            "train": {"batch_size": sizes.rows, "directions": 1, "optimizer": "adamw"},
        }
    )


def _client(bench: BenchRunner, seconds_left: Callable[[], float]) -> Iterator[Figure]:
    """A client that tunes the whole of its backbone: its step's time, and its memory."""
    (client,) = bench.config.client_names

    def probe(method: str) -> tuple[dict[str, Any], int]:
        settings = {"method": method, "network.timeout": seconds_left()}
        run = probe_client(bench, client, settings, _ROUNDS, timed=method == "dpzv")
        return run, run["peak_cuda_bytes"] or run["peak_memory_bytes"]

    run, peak = probe("dpzv")
    yield "a zeroth-order step", "", "seconds", run["step"]
    yield "that against a forward pass", "2.1×", "ratio", run["step"] / run["forward"]
    yield "its peak memory", "", "bytes", peak
    yield "that against inference", "", "ratio", peak / probe("frozen")[1]
    yield "what it saves against vafl with AdamW", "", "fraction", 1 - peak / probe("vafl")[1]


def _agreement(folder: Path, device: str, sizes: Sizes) -> Iterator[Figure]:
    """The relative error of two-point differences, against the CPU's in fp32."""
    text = "text", str(folder / "distilbert"), (sizes.tokens,)
    image = sizes.image_encoder, None, (3, sizes.image_side, sizes.image_side)
    for encoder, pretrained, shape in text, image:
        variants: list[tuple[str, Precision]] = [
            ("cpu", "fp32"),
            (device, "fp32"),
            (device, "bf16"),
        ]
        exact, *found = (
            _differences(Settings(encoder, pretrained, tune="full", precision=kind), shape, where)
            for where, kind in variants
        )
        for (_, precision), ours in zip(variants[1:], found, strict=True):
            error = float((ours - exact).norm() / exact.norm())
            yield f"{encoder} in {precision}: error against the CPU", "", "fraction", error


def _differences(settings: Settings, shape: tuple[int, ...], device: str) -> Tensor:
    with seeded(0):
        backbone = load_backbone(settings, shape, select_device(device, "bench"), settings.encoder)
        samples = backbone.examples().to(backbone.device)
    smoothing = smoothing_for(1e-3, settings.precision, settings.tune)
    estimator = LayeredEstimator(trainable(backbone), Directions(b"agreement"), 1, smoothing)
    return estimator.probe(0, lambda: backbone(samples))[1].cpu()


def _clipping(folder: Path, device: str, sizes: Sizes) -> Iterator[Figure]:
    rows = sizes.clipped_rows
    config = build_finetune(
        {
            "method": "dp-sgd",
            "device": device,
            "model": {"name": str(folder / "gpt2"), "tie_embeddings": False},
            "data": {"train": str(folder / "texts.csv"), "text": "text"},
            "train": {"batch_size": rows, "micro_batch": rows, "pad": True},
        }
    )

    def seconds(variant: Variant) -> float:
        steps = Steps(config, variant, _ROUNDS + 1)
        return statistics.median([steps.timed(index) for index in range(_ROUNDS + 1)][1:])

    ours = seconds("ghost")
    yield "a step of DP-SGD with ghost clipping", "", "seconds", ours
    yield "that against Opacus's ghost mode", "", "ratio", ours / seconds("opacus")


def _digits(device: str, sizes: Sizes) -> dict[str, Any]:
    """scikit-learn's digits come with it. The noise is fixed, so that two runs can be compared."""
    return {
        "method": "dpzv",
        "device": device,
        "privacy": {"epsilon": 4.0, "insecure_noise_seed": 0},
        "data": {"dataset": "digits", "clients": 4},
        "model": {"embedding_dim": 2},
        "train": {"epochs": sizes.epochs},
    }


def _processes(folder: Path, device: str, sizes: Sizes) -> Iterator[Figure]:
    apart = simulate_in(folder / "apart", build_config(_digits(device, sizes)))
    devices = ", ".join(sorted({str(party.device) for party in apart.parties.values()}))
    yield f"five processes on {devices}: training", "", "seconds", apart.train_seconds
    on_cpu = build_config(_digits("cpu", sizes), {"network.transport": "memory"})
    together = simulate_in(folder / "together", on_cpu)
    for what, result in ("their accuracy", apart), ("that of one process on the CPU", together):
        yield what, "", "fraction", result.as_dict()["test"]["accuracy"]


_IN_CHILD = {"agreement": _agreement, "clipping": _clipping, "processes": _processes}


def run_job(job: Job) -> Mapping[str, Any]:
    measure = _IN_CHILD[job["name"]]
    return {"figures": list(measure(Path(job["folder"]), job["device"], Sizes(**job["sizes"])))}


if __name__ == "__main__":
    serve_measurement(run_job)
