"""`runs.csv`, a row a run, and `summary.csv`, a row a cell."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpzv.data.tables import write_csv

TABLES = ("runs.csv", "summary.csv")
_FACTS = ("protects", "shared_process")


def write_tables(sweep: Mapping[str, Any], out: Path) -> None:
    settings = {cell["name"]: cell["settings"] for cell in sweep["cells"]}
    winners = {winner["cell"] for winner in sweep["winners"]}
    runs = [
        {"cell": run["cell"], **settings[run["cell"]]}
        | {key: run[key] for key in ("seed", "status", "error", "folder", *_FACTS)}
        | ({"verdict": run["verdict"]} if sweep["audited"] else {})
        | run["figures"]
        for run in sweep["runs"]
    ]
    cells = [
        {"cell": cell["name"], **cell["settings"], **cell["counts"]}
        | {"winner": cell["name"] in winners}
        | {key: cell[key] for key in _FACTS}
        | {
            f"{name}_{statistic}": value
            for name, spread in cell["figures"].items()
            for statistic, value in spread.items()
        }
        for cell in sweep["cells"]
    ]
    for name, rows in zip(TABLES, (runs, cells), strict=True):
        _write(out / name, rows)


def _write(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([_cell(row.get(name)) for name in header] for row in rows))


def _cell(value: Any) -> str | float:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value
