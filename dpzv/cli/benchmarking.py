"""`dpzv bench`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpzv.cli.options import Settings, read_config
from dpzv.errors import InputError, RunError
from dpzv.report.terminal import announce, say, say_table, show_logs

if TYPE_CHECKING:
    from dpzv.runs.bench_results import Benchmark


class What(StrEnum):
    MEMORY = "memory"
    COMMUNICATION = "communication"
    SPEED = "speed"
    CLIPPING = "clipping"
    GPU = "gpu"


def bench(
    what: What,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets bench.json and report.html.")],
    config: Annotated[
        Path | None,
        typer.Option(help="Default: MNIST over 4 clients. clipping needs one for `finetune`."),
    ] = None,
    settings: Settings = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeatable. Default: dpzv and vafl for memory, all open ones for communication, "
            "and sealed too if the config is."
        ),
    ] = None,
    directions: Annotated[
        list[int] | None,
        typer.Option(min=1, help="communication: also dpzv at this K. Repeatable. Default: 1, 8."),
    ] = None,
    target: Annotated[float, typer.Option(help="communication: the score to reach.")] = 0.85,
    bandwidth: Annotated[float, typer.Option(help="communication: Mbit/s a client.")] = 100.0,
    round_trip: Annotated[float, typer.Option(help="communication: milliseconds.")] = 50.0,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs for each median.")] = 3,
) -> None:
    """Measure memory, communication, speed, the cost of per-row clipping, or a GPU."""
    from dpzv.benchmarks.runner import DEFAULT_CONFIG, BenchRunner
    from dpzv.config import build_config, parse_settings
    from dpzv.config.methods import OPEN_METHODS, is_external

    if not (0 < target <= 1 and 0 < bandwidth < math.inf and 0 <= round_trip < math.inf):
        raise InputError("--target must lie in (0, 1], --bandwidth above 0, --round-trip from 0")
    names = (*OPEN_METHODS, "sealed")
    for name in (name for name in method or () if not (name in names or is_external(name))):
        raise InputError(
            f"--method must be one of {', '.join(names)} or module:Class (got {name!r})"
        )
    show_logs()
    overrides = parse_settings(settings or ())
    if what == What.GPU:
        if config or overrides:
            raise InputError("bench gpu builds its own models and rows: give no --config or --set")
        from dpzv.benchmarks.gpu import measure_gpu, require_gpu

        require_gpu()
        benchmark, failures = measure_gpu(out, announce)
        _show(benchmark, out)
        if failures:
            raise RunError(f"{len(failures)} of the measurements failed. {' '.join(failures)}")
        return
    if what == What.CLIPPING:
        if config is None:
            raise InputError("bench clipping needs --config, with a config for `dpzv finetune`")
        from dpzv.benchmarks.clipping import measure_clipping

        _show(measure_clipping(config, overrides, out, announce, repeats), out)
        return
    loaded = read_config(config, settings) if config else build_config(DEFAULT_CONFIG, overrides)
    sealed = ["sealed"] if loaded.method == "sealed" else []
    if sealed and what == What.SPEED:
        raise InputError(
            "bench speed times the steps of the open protocol, and sealed training has none. "
            "Add --set method=dpzv, or read train_seconds from `dpzv simulate`."
        )
    if "sealed" in (method or ()) and loaded.sealed.labels is None:
        raise InputError("--method sealed needs --set sealed.labels=encrypted, or =randomised")
    own = [str(loaded.method)] if sealed or is_external(loaded.method) else []
    runner = BenchRunner(loaded, out, announce)
    if what == What.MEMORY:
        from dpzv.benchmarks.memory import measure_backbone, measure_memory

        methods = method or [*own, "dpzv", "vafl"]
        if loaded.has_backbone and "sealed" not in methods:
            _show(measure_backbone(runner, methods, repeats), out)
        else:
            _show(measure_memory(runner, methods), out)
    elif what == What.COMMUNICATION:
        from dpzv.benchmarks.communication import Link, measure_communication

        link = Link(bandwidth * 1e6, round_trip / 1e3)
        methods, counts = (
            method or [*own, *OPEN_METHODS],
            directions or ([] if method else [1, 8]),
        )
        _show(measure_communication(runner, methods, counts, target, link), out)
    else:
        from dpzv.benchmarks.speed import measure_speed

        _show(measure_speed(runner, repeats), out)


def _show(benchmark: "Benchmark", out: Path) -> None:
    from dpzv.report.bench import as_text
    from dpzv.report.writing import write_report

    say("", benchmark.machine, *benchmark.notes, "")
    for table in benchmark.tables:
        say(table.title, table.note or "", "")
        say_table(*as_text(table))
    say(f"Wrote {write_report(out)}")
