"""A sweep's runs, where each is `dpzv simulate`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER, Config, build_config
from dpzv.runs.directory import RESULT_FILE, PartyFiles, holds_run
from dpzv.sweeps.kinds import ORIGIN, Cost, Report, Row
from dpzv.vertical.simulation import require_files, simulate

_PARTS = ("validation", "validation_refit", "test", "test_refit")


class Simulations:
    family = "vertical"
    free = re.compile(r"data\.root|network\.timeout|((server|clients\.[^.]+)\.)?(device|threads)")
    problem_keys = ("data.dataset", "privacy.epsilon", "method")

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
        return build_config(tree, settings, ORIGIN)

    def require_files(self, config: Config) -> None:
        require_files(config)

    def facts(self, config: Config) -> Row:
        return {
            "method": config.method,
            "dataset": config.data.dataset,
            "epsilon_asked": config.privacy.epsilon,
            "shared_process": config.network.transport == "memory",
        }

    def has_begun(self, folder: Path) -> bool:
        return holds_run(folder, SERVER)

    def run(self, config: Config, folder: Path, report: Report) -> Row:
        return _findings(simulate(config, folder, folder.exists(), report))

    def findings(self, folder: Path) -> Row | None:
        path = folder / RESULT_FILE
        return _findings(storage.read_json(path)) if path.exists() else None

    def cost(self, folder: Path) -> Cost | None:
        if (folder / RESULT_FILE).exists():
            terms = storage.read_json(folder / RESULT_FILE)["privacy"]
        else:
            terms = PartyFiles(folder, SERVER).read_record()["setup"]["terms"]["plan"]
        epsilon = terms["epsilon"]
        return None if epsilon is None else Cost(epsilon, terms["delta"], "replace-one")


def _findings(result: Mapping[str, Any]) -> Row:
    privacy, classes = result["privacy"], len(result["task"]["classes"] or ())
    return {
        "method": result["method"],
        "protects": "nothing" if privacy["epsilon"] is None else privacy["protects"],
        "metric": {0: "rmse", 2: "auc"}.get(classes, "accuracy"),
        "figures": _figures(result),
    }


def _figures(result: Mapping[str, Any]) -> dict[str, float | None]:
    server = result["parties"][SERVER]
    clients = [party for name, party in result["parties"].items() if name != SERVER]
    peaks = [party["peak_memory_bytes"] for party in clients if party["peak_memory_bytes"]]
    return {f"{part}_{name}": value for part in _PARTS for name, value in result[part].items()} | {
        "epsilon": result["privacy"]["epsilon"],
        "epsilon_claimed": result["privacy"]["epsilon_claimed"],
        "delta": result["privacy"]["delta"],
        "bytes_up": server["bytes_received"],
        "bytes_down": server["bytes_sent"],
        "client_peak_memory_bytes": max(peaks, default=None),
        "server_peak_memory_bytes": server["peak_memory_bytes"],
        "staleness": result["staleness"]["mean"],
        "seconds": result["train_seconds"],
    }
