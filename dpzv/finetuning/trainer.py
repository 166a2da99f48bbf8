"""The model with its rows, and the one training loop of all four methods."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus, probe_rows
from dpzv.finetuning.model import LanguageModel
from dpzv.finetuning.optimisers import FirstOrderOptimiser, Optimiser, ZerothOrderOptimiser
from dpzv.finetuning.plan import STEPS, Hyperparameters, SinglePlan
from dpzv.finetuning.tokenisation import digest
from dpzv.finetuning.trainables import CachedHead, Trainable, WholeModel, cache_folder
from dpzv.models import metrics
from dpzv.models.devices import select_device
from dpzv.models.prefix import cached
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.directory import CHECKPOINT_FILE, PartyFiles
from dpzv.runs.progress import CheckpointTimer
from dpzv.runs.results import Metrics
from dpzv.text import cause
from dpzv.zeroth.precision import smoothing_for

log = logging.getLogger("dpzv.finetune")

ABSENT = -1  # in an empty slot


class Trainer:
    """All that a run needs before it spends anything: the model, and the rows as tokens.

    `report` gets (rows done, all rows) while a frozen model's states are computed. `last_layer` is
    what a stored run began with, and otherwise the config decides.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        corpus: Corpus,
        report: Callable[[int, int], None] = lambda done, total: None,
        last_layer: bool | None = None,
    ) -> None:
        self.config, self.corpus = config, corpus
        self.model = LanguageModel(config, corpus.classes, select_device(config.device, SERVER))
        probes = probe_rows(len(corpus.columns), len(corpus.classes))
        processor = self.model.processor
        self.splits = {
            split: processor.encode(rows)
            for split, rows in (corpus.splits | {"probes": probes}).items()
        }
        self.model.require_separate_rows(self.splits["probes"])
        for split in corpus.splits:
            if cut := sum(example.cut for example in self.splits[split]):
                log.warning(
                    "%s %s rows are cut to model.max_tokens = %s", cut, split, processor.max_tokens
                )
        self.trainable: Trainable
        if config.caches_states:
            self.trainable = CachedHead(self.model, self.splits, config, report)
        else:
            beside = config.tunes_last_layer if last_layer is None else last_layer
            self.trainable = WholeModel(self.model, self.splits, config, beside)

    def create_optimiser(self, hyperparameters: Hyperparameters, random: SecretRandom) -> Optimiser:
        """A private one has taken a trial step on made-up rows, and is as it was before."""
        config, mechanism = self.config, GaussianMechanism(hyperparameters.plan.noise, random)
        optimiser: FirstOrderOptimiser | ZerothOrderOptimiser
        try:
            if config.first_order:
                clipping, cross_terms = config.privacy.clipping, config.privacy.cross_terms
                optimiser = FirstOrderOptimiser(
                    self.trainable, hyperparameters, clipping, mechanism, cross_terms
                )
            else:
                precision = config.model.precision
                smoothing = smoothing_for(config.train.smoothing, precision, config.chosen_tune)
                optimiser = ZerothOrderOptimiser(
                    self.trainable, self.splits, hyperparameters, smoothing, mechanism
                )
            if config.clips:
                optimiser.trial_step()
        except (MemoryError, RuntimeError) as error:
            raise InputError(
                f"a trial step on made-up rows failed: {cause(error)}. If memory is short, "
                "lower model.max_tokens or train.micro_batch, or tune less with model.tune."
            ) from error
        return optimiser

    def evaluate(self, split: str, untrained: bool = False) -> Metrics:
        """The `untrained` model's outputs may be kept in `model.cache_dir`."""
        examples = self.splits[split]
        if not examples:
            return {}
        folder = cache_folder(self.config) if untrained else None
        key = "outputs", self.model.fingerprint.value, digest(examples, labels=False)
        outputs = cached(folder, key, partial(self.trainable.outputs, split)).double()
        if self.corpus.classes:
            labels = np.array([example.label for example in examples])
            return metrics.measure(outputs.softmax(1).numpy(), labels)
        tokens = np.array([len(example.tokens) - 1 for example in examples])
        loss = float(outputs[:, 0].numpy() @ tokens / tokens.sum())
        if not loss < 700:
            return {"log_loss": None, "perplexity": None}
        return {"log_loss": loss, "perplexity": math.exp(loss)}


class TrainingLoop:
    """Charges a step, releases it and applies it, going on from the checkpoint if there is one.

    After a crash, a charged step is taken from the log or skipped. It is never redone. However
    the `with` block ends, short of a kill, the last whole step is in the checkpoint.

    With `slots`, the plan samples slots, and slot i holds training row `slots[i]` or is ABSENT.
    An empty one adds nothing, so the sample rate and the divisor do not tell how many there are.
    """

    def __init__(
        self,
        optimiser: Optimiser,
        plan: SinglePlan,
        releases: Releases,
        random: SecretRandom,
        files: PartyFiles,
        slots: NDArray[np.int64] | None = None,
    ) -> None:
        self.step, self.updates, self.seconds = 0, 0, 0.0
        self.optimiser, self._plan, self._releases = optimiser, plan, releases
        self._random, self._files, self._slots = random, files, slots
        self._timer = CheckpointTimer()
        self._consistent = True  # false while the weights are ahead of `step`
        if (files.path / CHECKPOINT_FILE).exists():
            self._restore()
        self._saved = self.step
        logged = optimiser.replays and releases.lost(STEPS) < plan.steps
        if releases.next_index(STEPS) == plan.steps and not (self.updates or logged):
            raise InputError(
                f"all {plan.steps:,} steps of the run in {files.out} are charged, and none of them "
                "is in a checkpoint or a log, so there is no tuned model to save. A charged step "
                "is never taken again: start a new run."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Where the log can rebuild the weights, a finished run needs no copy of them.
        if self.optimiser.replays and self.step == self._plan.steps:
            self._releases.sync()
        elif self._consistent:
            self._save()

    def take_step(self) -> None:
        step, started = self.step, time.monotonic()
        usable = self.optimiser.replays or step >= self._releases.next_index(STEPS)
        released = self._releases.release(STEPS, step, self._release)
        self._consistent = False
        if released is not None and usable:
            self.optimiser.apply(step, released)
            self.updates += 1
        self.step += 1
        self._consistent = True
        self.seconds += time.monotonic() - started
        if self._timer.due:
            self._save()

    def _release(self) -> Tensor:
        rows = self._plan.batch(self.step, self._random)
        if self._slots is not None:
            rows = self._slots[rows]
        return self.optimiser.release(self.step, present(rows))

    def _restore(self) -> None:
        fields = self._files.load_tensors_into(CHECKPOINT_FILE, self.optimiser.state())
        self.step, self.updates, self.seconds = fields["step"], fields["updates"], fields["seconds"]
        self.optimiser.restored(self.updates)
        if self.step > self._releases.next_index(STEPS):
            raise InputError(
                f"{self._files.path / CHECKPOINT_FILE} is at step {self.step}, which the ledger "
                "beside it has not charged: the ledger is an older copy, so this run cannot go on."
            )
        self._releases.require_size(fields.get("log_bytes", 0))

    def _save(self) -> None:
        if self._saved != self.step:
            fields = {"step": self.step, "updates": self.updates, "seconds": self.seconds}
            fields["log_bytes"] = self._releases.size
            with self._timer.saving():
                self._releases.sync()
                self._files.write_tensors(CHECKPOINT_FILE, self.optimiser.state(), fields)
            self._saved = self.step


def present(rows: NDArray[np.int64]) -> list[int]:
    return [row for row in rows.tolist() if row != ABSENT]
