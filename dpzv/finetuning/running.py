"""A fine-tuning run and its directory, from the config to `result.json`."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from dpzv.config import SERVER
from dpzv.errors import InputError, RunError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus
from dpzv.finetuning.model import LanguageModel
from dpzv.finetuning.plan import STEPS, Hyperparameters, derive_hyperparameters
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.result import finetune_result, model_card
from dpzv.finetuning.saving import ModelFolder
from dpzv.finetuning.tokenisation import digest
from dpzv.finetuning.trainer import Trainer, TrainingLoop
from dpzv.models.devices import explaining_memory
from dpzv.models.fingerprint import mismatch_hint
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.budget import lifetime_budget
from dpzv.runs.directory import CHECKPOINT_FILE, RESULT_FILE, ROWS_FILE, RUN_FILE, require_usable
from dpzv.runs.lifecycle import Run
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import Document, FinetuneResult, Metrics

log = logging.getLogger("dpzv.finetune")

_HELD_OUT = ("validation", "test")
_ACCOUNTING_SECONDS = 2.0
_LIVE_COARSENESS = 20.0
_STEP_BYTES = 128  # of the ledger, the log and the metrics, beside a step's slopes
_OTHER_MODEL = "model.name is not the model that this run began with"
_OTHER_ROWS = (
    "the training rows are not those that this run began with. Restore the file, or start a new "
    "run."
)


class _DivergedError(RunError):
    """The one failure that resuming would only repeat."""


class RunRecord(Document):
    """`run.json`: all that is fixed when a run begins."""

    run: str
    hyperparameters: Annotated[Hyperparameters, Field(alias="recipe")]
    model: str  # the untrained model's fingerprint
    data: str  # the training rows' digest


@explaining_memory("fine-tuning", "A lower model.max_tokens helps in a new run.")
def finetune(
    config: FinetuneConfig,
    out: Path,
    resume: bool = False,
    report: Callable[[Progress], None] = ignore,
) -> FinetuneResult:
    """Run, or go on with the run in `out`. A run that has finished is only checked."""
    require_usable(out, SERVER, resume)
    corpus = None if resume else read_corpus(config)  # so bad data leaves no folder behind
    with Run(config, config.lasting_settings(), out, resume) as run:
        if run.finished:
            return _check_finished(run, config)
        tuning = Finetuning(run, config, corpus or read_corpus(config), report)
        try:
            return tuning.train()
        except _DivergedError:
            raise
        except RunError as error:
            advice = "Once that is mended, add --resume."
            raise RunError(f"{str(error).rstrip('.')}. {advice}") from error


class Finetuning:
    """An unfinished run. Making it checks all that can be checked, and charges nothing.

    `rows` takes the place of the number of training rows in the plan, as an audit needs.
    """

    def __init__(
        self,
        run: Run,
        config: FinetuneConfig,
        corpus: Corpus,
        report: Callable[[Progress], None] = ignore,
        rows: int | None = None,
    ) -> None:
        self._run, self._config, self._report = run, config, report
        self._model_folder = ModelFolder(run.folder.path)
        self._checkpoint = run.folder.path / CHECKPOINT_FILE
        self._check_paths()
        stored = _stored_record(run) if run.record else None
        self.hyperparameters = (
            stored.hyperparameters
            if stored
            else derive_hyperparameters(config, rows or len(corpus.train))
        )
        self.plan = plan = self.hyperparameters.plan
        if not stored and (budget := lifetime_budget(config, plan.neighbours)):
            budget.check(plan.epsilon, plan.delta)
        self.unspent = None if plan.epsilon is None else 0.0

        def show_rows(done: int, total: int) -> None:
            report(Progress("running the frozen model", done, total, self.unspent, "rows"))

        beside = self.hyperparameters.last_layer is not None
        self.trainer = trainer = Trainer(config, corpus, show_rows, beside)
        self._record = RunRecord(
            run=stored.run if stored else secrets.token_hex(8),
            hyperparameters=self.hyperparameters,
            model=trainer.model.fingerprint.value,
            data=digest(trainer.splits["train"]),
        )
        if stored and not trainer.model.fingerprint.matches(stored.model):
            raise InputError(f"{_OTHER_MODEL}. Restore it.{mismatch_hint(stored.model)}")
        if stored and stored.data != self._record.data:
            raise InputError(_OTHER_ROWS)
        self._random = SecretRandom(config.privacy.insecure_noise_seed)
        self.optimiser = trainer.create_optimiser(self.hyperparameters, self._random)
        if not self._model_folder.exists:
            self._try_saving()
        # On resume too, since the validation and test rows may have changed.
        report(Progress("scoring the untrained model", 0, plan.steps, self.unspent))
        self._untrained = {split: trainer.evaluate(split, untrained=True) for split in _HELD_OUT}

    def train(self, slots: NDArray[np.int64] | None = None) -> FinetuneResult:
        """Spend the budget, and write the model and the result. `slots` is `TrainingLoop`'s."""
        run, plan = self._run, self.plan
        if run.record is None:
            run.begin(self._record.model_dump(), self._record.run, plan.privacy)
        releases = run.open(self._record.run, plan.privacy)
        if self._model_folder.exists and releases.next_index(STEPS) < plan.steps:
            raise InputError(
                f"{self._model_folder.path} exists, but this run has steps left, so it is not this "
                "run's model. Move it away."
            )
        with TrainingLoop(self.optimiser, plan, releases, self._random, run.folder, slots) as loop:
            self._take_steps(loop, releases)
        self._report(Progress("scoring", plan.steps, plan.steps, plan.epsilon))
        return self._finish(loop, self._final_scores())

    def _check_paths(self) -> None:
        config, folder = self._config, self._model_folder
        data = {f"data.{split}": getattr(config.data, split) for split in ("train", *_HELD_OUT)}
        named = {"privacy.ledger": config.privacy.ledger, "model.cache_dir": config.model.cache_dir}
        for key, path in (named | data).items():
            if path and folder.contains(path):
                raise InputError(
                    f"{key}: {path} is where this run saves its model, which may be published. "
                    f"Keep it outside {folder.path}."
                )
        # Adam's checkpoint outlives the saving of the model, and goes only with the result.
        if config.first_order and folder.exists and not self._checkpoint.exists():
            raise InputError(
                f"this run has saved its model, and {folder.path} is left as it is. But "
                f"{self._run.folder.out / RESULT_FILE} is missing, and there is no copy to write "
                "it from. Put it back."
            )

    def _try_saving(self) -> None:
        state, module = self.optimiser.state(), self.trainer.model.module
        save = self._config.model.save
        checkpoint = sum(tensor.nbytes for tensor in state.values())
        model = sum(weight.nbytes for weight in module.parameters()) * save
        beside = self.hyperparameters.last_layer
        slopes = self.hyperparameters.directions + (beside.directions if beside else 0)
        logs = self.plan.steps * (_STEP_BYTES + 4 * slopes)
        # The last checkpoint stays until the next one, or the model, is whole.
        needed = checkpoint * (not self._checkpoint.exists()) + max(checkpoint, model) + logs
        try:
            self._model_folder.try_saving(
                self.trainer.model if save else None,
                {} if self.optimiser.replays else state,  # the log makes up for a lost one
                needed,
            )
        except (InputError, RunError) as error:
            message = f"{str(error).rstrip('.')}. This attempt spent no privacy budget."
            raise type(error)(message) from error

    def _take_steps(self, loop: TrainingLoop, releases: Releases) -> None:
        plan, count = self.plan, self._config.train.evaluations
        points = (plan.steps * point // count for point in range(1, count))
        evaluated = {step for step in points if step > releases.next_index(STEPS)}
        epsilon, account_at = self.unspent, time.monotonic()
        while loop.step < plan.steps:
            loop.take_step()
            if time.monotonic() >= account_at:
                epsilon = plan.spent(releases.charged[STEPS], _LIVE_COARSENESS)
                account_at = time.monotonic() + _ACCOUNTING_SECONDS
            self._report(Progress("training", loop.step, plan.steps, epsilon))
            if loop.step in evaluated and (scores := self.trainer.evaluate("validation")):
                self._run.log({"kind": "evaluation", "step": loop.step, "validation": scores})

    def _final_scores(self) -> dict[str, Metrics]:
        scores = {split: self.trainer.evaluate(split) for split in _HELD_OUT}
        weights = self.trainer.trainable.weights.values()
        unscored = any(found and found["log_loss"] is None for found in scores.values())
        if unscored or not all(weight.isfinite().all() for weight in weights):
            raise _DivergedError(
                "training diverged, so no model is saved. Lower train.learning_rate or train.rate."
            )
        return scores

    def _finish(self, loop: TrainingLoop, scores: Mapping[str, Metrics]) -> FinetuneResult:
        trainer, folder = self.trainer, self._model_folder
        card = model_card(trainer, self.plan)
        if folder.exists:
            folder.require_card(card)
            log.warning("this run had saved its model already, so %s is kept", folder.path)
        elif self._config.model.save:
            trainer.trainable.merge()
            folder.save(trainer.model, card)
        checksums = folder.checksums() if folder.exists else None
        digests = {split: digest(trainer.splits[split]) for split in _HELD_OUT}
        self._run.folder.write_json(ROWS_FILE, {"digests": digests})
        result = self._run.finish(
            finetune_result(
                card, trainer, self.hyperparameters, loop, self._untrained, scores, checksums
            )
        )
        self._checkpoint.unlink(missing_ok=True)
        return result


def _stored_record(run: Run) -> RunRecord:
    return RunRecord.parse(run.record or {}, run.folder.path / RUN_FILE)


def _check_finished(run: Run, config: FinetuneConfig) -> FinetuneResult:
    """The stored result, once the files and the data have been compared with the run's."""
    record = _stored_record(run)
    result = run.result(FinetuneResult, record.run, record.hyperparameters.plan.privacy)
    if result.model.folder:
        ModelFolder(run.folder.path).verify(result.model.checksums)
    elif config.model.save:
        log.warning("this run has finished without saving its model, and cannot save it now")
    try:
        corpus = read_corpus(config)
        model = LanguageModel(config, corpus.classes, torch.device("cpu"))
    except InputError as error:
        log.warning("this run has finished, and its data cannot be compared: %s", error)
        return result
    # Another model's tokenizer would make all rows look changed.
    if not model.fingerprint.matches(record.model):
        log.warning("%s, so its rows are not compared. The stored result stands.", _OTHER_MODEL)
        return result
    if digest(model.processor.encode(corpus.train)) != record.data:
        raise InputError(f"this run has finished, and {_OTHER_ROWS}")
    digests: dict[str, Any] = {}  # a run of version 1 has only the numbers of rows
    if (run.folder.path / ROWS_FILE).exists():
        digests = run.folder.read_json(ROWS_FILE)["digests"]
    for split in _HELD_OUT:
        rows = corpus.splits[split]
        found = digest(model.processor.encode(rows))
        if len(rows) != getattr(result.rows, split) or digests.get(split, found) != found:
            log.warning(
                "the %s rows have changed since this run finished. Its scores are for the earlier "
                "ones.",
                split,
            )
    return result
