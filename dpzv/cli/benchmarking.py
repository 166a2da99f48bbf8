"""`dpzv bench`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dpzv.cli.options import Settings, read_config
from dpzv.errors import InputError
from dpzv.report.terminal import announce, say, say_table, show_logs


class What(StrEnum):
    MEMORY = "memory"
    COMMUNICATION = "communication"
    SPEED = "speed"
    CLIPPING = "clipping"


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
        typer.Option(help="Repeatable. Default: dpzv and vafl for memory, all for communication."),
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
    """Measure memory, communication, speed, or the cost of per-row clipping."""
    from dpzv.benchmarks.runs import DEFAULT_CONFIG, Bench
    from dpzv.config import build_config, parse_settings

    if not (0 < target <= 1 and 0 < bandwidth < math.inf and 0 <= round_trip < math.inf):
        raise InputError("--target must lie in (0, 1], --bandwidth above 0, --round-trip from 0")
    from dpzv.config.methods import OPEN_METHODS

    for name in set(method or ()) - OPEN_METHODS.keys():
        raise InputError(f"--method must be one of {', '.join(OPEN_METHODS)} (got {name!r})")
    show_logs()
    overrides = parse_settings(settings or ())
    if what == What.CLIPPING:
        if config is None:
            raise InputError("bench clipping needs --config, with a config for `dpzv finetune`")
        from dpzv.benchmarks.clipping import measure_clipping

        _show(measure_clipping(config, overrides, out, announce, repeats), out)
        return
    loaded = read_config(config, settings) if config else build_config(DEFAULT_CONFIG, overrides)
    runs = Bench(loaded, out, announce)
    if what == What.MEMORY and loaded.has_backbone:
        from dpzv.benchmarks.backbones import measure_backbone

        document = measure_backbone(runs, method or ["dpzv", "vafl"], repeats)
    elif what == What.MEMORY:
        from dpzv.benchmarks.memory import measure_memory

        document = measure_memory(runs, method or ["dpzv", "vafl"])
    elif what == What.COMMUNICATION:
        from dpzv.benchmarks.communication import Link, measure_communication

        link, counts = (
            Link(bandwidth * 1e6, round_trip / 1e3),
            directions or ([] if method else [1, 8]),
        )
        document = measure_communication(runs, method or list(OPEN_METHODS), counts, target, link)
    else:
        from dpzv.benchmarks.speed import measure_speed

        document = measure_speed(runs, repeats)
    _show(document, out)


def _show(document: dict[str, Any], out: Path) -> None:
    from dpzv.report.cells import format_cell
    from dpzv.report.writing import write_report

    say("", document["machine"], *document["notes"], "")
    for table in document["tables"]:
        units = [column["unit"] for column in table["columns"]]
        say(table["title"], table["note"], "")
        rows = (list(map(format_cell, row, units)) for row in table["rows"])
        say_table([column["name"] for column in table["columns"]], rows, units.count("text"))
    say(f"Wrote {write_report(out)}")
