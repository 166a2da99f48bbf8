"""A fine-tuning run and its directory, from the config to `result.json`."""

import json
import secrets
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.finetuning import result
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus
from dpzv.finetuning.hyperparameters import Hyperparameters, derive_hyperparameters
from dpzv.finetuning.model import MODEL_FOLDER, save_model
from dpzv.finetuning.optimisers import Optimiser
from dpzv.finetuning.plan import STEPS, SinglePlan
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.tokenisation import digest
from dpzv.finetuning.trainer import Trainer
from dpzv.finetuning.training import TrainingLoop
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.budget import lifetime_account, lifetime_budget
from dpzv.runs.directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RESULT_FILE,
    Folder,
    require_usable,
)
from dpzv.runs.progress import Progress, ignore

_HELD_OUT = ("validation", "test")
_ACCOUNTING_SECONDS = 2.0
_LIVE_COARSENESS = 20.0


def finetune(
    config: FinetuneConfig,
    out: Path,
    resume: bool = False,
    report: Callable[[Progress], None] = ignore,
    corpus: Corpus | None = None,
    rows: int | None = None,
    intercept: Callable[[Trainer, Hyperparameters, Optimiser], Optimiser] | None = None,
) -> dict[str, Any]:
    """Run, or go on with the run in `out`, and return `result.json`.

    The last three are for audits. `corpus` takes the place of the config's data, and `rows` of its
    number of training rows in the plan. `intercept` sees the untrained job before anything is
    charged, and returns the optimiser that is to be trained.
    """
    require_usable(out, SERVER, resume)
    if (out / RESULT_FILE).exists():
        with Folder(out, SERVER, resume) as folder:
            folder.record(config.lasting_settings())
        return storage.read_json(out / RESULT_FILE)
    corpus = corpus or read_corpus(config)
    with Folder(out, SERVER, resume) as folder:
        record = folder.record(config.lasting_settings())
        rows = rows or len(corpus.train)
        hyperparameters = (
            Hyperparameters(**record["recipe"]) if record else derive_hyperparameters(config, rows)
        )
        plan = hyperparameters.plan
        budget = lifetime_budget(config, plan.neighbours)
        if budget and not record:
            budget.check(plan.epsilon, plan.delta)
        unspent = None if plan.epsilon is None else 0.0

        def reading(done: int, total: int) -> None:
            report(Progress("running the frozen model", done, total, unspent, "rows"))

        trainer = Trainer(config, corpus, reading)
        if record:
            _require_same(trainer, record)
        random = SecretRandom(config.privacy.insecure_noise_seed)
        optimiser = trainer.create_optimiser(hyperparameters, random)
        if intercept:
            optimiser = intercept(trainer, hyperparameters, optimiser)
        if not record:
            report(Progress("scoring the untrained model", 0, plan.steps, unspent))
            record = _begin(trainer, hyperparameters, folder)
        storage.write_bytes(out / CONFIG_FILE, to_toml(config).encode(), 0o644)
        account = lifetime_account(config, record["run"], plan.epsilon, plan.delta, plan.neighbours)
        releases = Releases(folder.path, record["run"], {STEPS: plan.steps}, account)
        with closing(releases):
            training = TrainingLoop(
                optimiser, plan, releases, random, folder.path / CHECKPOINT_FILE
            )
            training.run(_Observer(trainer, training, plan, releases, folder.path, report))
        report(Progress("scoring", plan.steps, plan.steps, plan.epsilon))
        described = result.describe(trainer, hyperparameters, training, optimiser.clip)
        del optimiser
        return _conclude(trainer, plan, training, folder, described | record["untrained"])


def _begin(trainer: Trainer, hyperparameters: Hyperparameters, folder: Folder) -> dict[str, Any]:
    record = {
        "run": secrets.token_hex(8),
        "recipe": hyperparameters.model_dump(),
        "model": trainer.identity,
        "data": digest(trainer.splits["train"]),
        "untrained": {
            f"{split}_untrained": trainer.evaluate(split, untrained=True) for split in _HELD_OUT
        },
    }
    with folder.starting(trainer.config.lasting_settings(), record):
        run = str(record["run"])
        Releases.create(folder.path, run, {STEPS: hyperparameters.plan.steps})
        start = {"kind": "start", "format_version": storage.FORMAT_VERSION}
        storage.write_bytes(folder.path / METRICS_FILE, json.dumps(start).encode() + b"\n")
    return record


def _require_same(trainer: Trainer, record: dict[str, Any]) -> None:
    if record["model"] != trainer.identity:
        raise InputError("model.name is not the model that this run began with. Restore it.")
    if record["data"] != digest(trainer.splits["train"]):
        raise InputError(
            "the training rows are not those that this run began with. Restore the file, or start "
            "a new run."
        )


def _conclude(
    trainer: Trainer,
    plan: SinglePlan,
    training: TrainingLoop,
    folder: Folder,
    described: dict[str, Any],
) -> dict[str, Any]:
    card = result.card(trainer, plan)
    scores = {split: trainer.evaluate(split) for split in _HELD_OUT}
    weights = trainer.trainable.weights.values()
    unscored = any(found and found["log_loss"] is None for found in scores.values())
    if unscored or not all(weight.isfinite().all() for weight in weights):
        raise RunError(
            "training diverged, so no model is saved. Lower train.learning_rate or train.rate."
        )
    # Scripts read these keys in every result. With one party there is no other head to refit.
    scores |= {f"{split}_refit": scores[split] for split in _HELD_OUT}
    described["model"]["folder"] = f"{SERVER}/{MODEL_FOLDER}" if trainer.config.model.save else None
    if trainer.config.model.save:
        trainer.trainable.merge()
        save_model(trainer.model, folder.path / MODEL_FOLDER, card)
    document = card | described | scores | {"parties": result.party(trainer, training)}
    storage.write_json(folder.out / RESULT_FILE, document, 0o644)
    (folder.path / CHECKPOINT_FILE).unlink(missing_ok=True)
    return storage.read_json(folder.out / RESULT_FILE)


class _Observer:
    """After each step: shows the progress, and now and then scores the validation rows."""

    def __init__(
        self,
        trainer: Trainer,
        training: TrainingLoop,
        plan: SinglePlan,
        releases: Releases,
        folder: Path,
        report: Callable[[Progress], None],
    ) -> None:
        self._trainer, self._training, self._plan, self._releases = (
            trainer,
            training,
            plan,
            releases,
        )
        self._path, self._report = folder / METRICS_FILE, report
        count, logged = trainer.config.train.evaluations, releases.next_index(STEPS)
        points = (plan.steps * point // count for point in range(1, count))
        self._points = {step for step in points if step > logged and trainer.splits["validation"]}
        self._epsilon: float | None = None
        self._accounted = -_ACCOUNTING_SECONDS

    def __call__(self) -> None:
        step = self._training.step
        if time.monotonic() - self._accounted >= _ACCOUNTING_SECONDS:
            self._epsilon = self._plan.spent(self._releases.charged[STEPS], _LIVE_COARSENESS)
            self._accounted = time.monotonic()
        self._report(Progress("training", step, self._plan.steps, self._epsilon))
        if step in self._points:
            row = {
                "kind": "evaluation",
                "step": step,
                "validation": self._trainer.evaluate("validation"),
            }
            with storage.writing(self._path), self._path.open("a") as file:
                file.write(json.dumps(row) + "\n")
