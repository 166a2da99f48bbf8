"""A sweep's runs, where each is `dpzv finetune`."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig, build_finetune
from dpzv.finetuning.plan import SinglePlan
from dpzv.runs.directory import RESULT_FILE, RUN_FILE, holds_run
from dpzv.sweeps.kinds import ORIGIN, Cost, Report, Row
from dpzv.sweeps.launching import launch

_PARTS = ("validation", "validation_untrained", "test", "test_untrained")


class Finetunings:
    """A peak of memory is its process's, so a run in a `shared_process` reports none."""

    family = "finetune"
    free = re.compile(r"device|data\.root|model\.(cache_\w+|save)|train\.micro_batch")
    problem_keys = ("data.dataset", "data.train", "task", "model.name", "privacy.epsilon", "method")

    def __init__(self, shared_process: bool) -> None:
        self.shared_process = shared_process

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> FinetuneConfig:
        """A method that adds no noise is the same at every ε, so it runs once, at `inf`."""
        config = build_finetune(tree, settings, ORIGIN)
        if config.noisy:
            return config
        privacy = config.privacy.model_copy(update={"epsilon": math.inf})
        return config.model_copy(update={"privacy": privacy})

    def require_files(self, config: FinetuneConfig) -> None:
        for key in "train", "validation", "test":
            if (path := getattr(config.data, key)) and not os.path.isfile(path):
                raise InputError(f"data.{key}: the file {path} does not exist")

    def facts(self, config: FinetuneConfig) -> Row:
        return {
            "method": config.method,
            "dataset": config.data.dataset or config.data.train,
            "model": config.model.name,
            "epsilon_asked": config.privacy.epsilon,
            "shared_process": self.shared_process,
        }

    def has_begun(self, folder: Path) -> bool:
        return holds_run(folder, SERVER)

    def run(self, config: FinetuneConfig, folder: Path, report: Report) -> Row:
        if self.shared_process:
            from dpzv.finetuning.running import finetune

            finetune(config, folder, folder.exists(), report)
        else:
            launch(config, folder, report)
        return self._findings(storage.read_json(folder / RESULT_FILE))

    def findings(self, folder: Path) -> Row | None:
        path = folder / RESULT_FILE
        return self._findings(storage.read_json(path)) if path.exists() else None

    def cost(self, folder: Path) -> Cost | None:
        if (folder / RESULT_FILE).exists():
            terms = storage.read_json(folder / RESULT_FILE)["privacy"]
            epsilon, delta, neighbours = terms["epsilon"], terms["delta"], terms["neighbours"]
        else:
            plan = SinglePlan(
                **storage.read_checked_json(folder / SERVER / RUN_FILE)["recipe"]["plan"]
            )
            epsilon, delta, neighbours = plan.epsilon, plan.delta, plan.neighbours
        return None if epsilon is None else Cost(epsilon, delta, neighbours)

    def _findings(self, result: Mapping[str, Any]) -> Row:
        privacy, plan, party = result["privacy"], result["plan"], result["parties"][SERVER]
        peaks = () if self.shared_process else ("peak_memory_bytes", "peak_cuda_bytes")
        figures = {f"{p}_{name}": value for p in _PARTS for name, value in result[p].items()}
        figures |= {key: privacy[key] for key in ("epsilon", "epsilon_claimed", "delta")}
        figures |= {
            "batch_size": plan["batch_size"],
            "steps": plan["steps"],
            # A decaying rate has other units than a constant one, so the two share no column.
            "learning_rate" if plan["constant"] else "decaying_rate": plan["rate"],
            "steps_skipped": party["steps_skipped"],
            "tuned_weights": result["model"]["tuned_weights"],
            **{key: party[key] for key in peaks},
            "seconds": result["train_seconds"],
        }
        private = privacy["epsilon"] is not None
        return {
            "protects": f"{privacy['protects']}, {privacy['neighbours']}" if private else "nothing",
            "metric": "accuracy" if result["task"]["classes"] else "log_loss",
            "figures": figures,
        }
