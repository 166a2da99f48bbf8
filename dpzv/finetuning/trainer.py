"""All that a run needs before it spends anything: the model, the rows and the optimiser."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus, probe_rows
from dpzv.finetuning.hyperparameters import Hyperparameters
from dpzv.finetuning.model import LanguageModel
from dpzv.finetuning.optimisers import FirstOrderOptimiser, Optimiser, ZerothOrderOptimiser
from dpzv.finetuning.tokenisation import digest
from dpzv.finetuning.trainables import CachedHead, Trainable, WholeModel, cache_folder
from dpzv.models import metrics
from dpzv.models.devices import select_device
from dpzv.models.prefix import fingerprint, remembered
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.text import cause

log = logging.getLogger("dpzv.finetune")

Figures = dict[str, float | None]


class Trainer:
    """`report` hears (rows done, all rows) while a frozen model's states are computed."""

    def __init__(
        self,
        config: FinetuneConfig,
        corpus: Corpus,
        report: Callable[[int, int], None] = lambda done, total: None,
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
        self.identity = f"{fingerprint(self.model.module)} {processor.label_tokens}"
        self.trainable: Trainable
        if config.caches_states:
            self.trainable = CachedHead(self.model, self.splits, config, self.identity, report)
        else:
            self.trainable = WholeModel(self.model, self.splits, config)

    def create_optimiser(self, hyperparameters: Hyperparameters, random: SecretRandom) -> Optimiser:
        """A private one has taken a trial step on made-up rows, and is as it was before."""
        config, mechanism = self.config, GaussianMechanism(hyperparameters.plan.noise, random)
        optimiser: FirstOrderOptimiser | ZerothOrderOptimiser
        try:
            if config.first_order:
                optimiser = FirstOrderOptimiser(
                    self.trainable, hyperparameters, config.privacy.clipping, mechanism
                )
            else:
                smoothing, probes = config.train.smoothing, len(self.splits["probes"])
                optimiser = ZerothOrderOptimiser(
                    self.trainable, hyperparameters, smoothing, mechanism, probes
                )
            if config.clips:
                optimiser.trial_step()
        except (MemoryError, RuntimeError) as error:
            raise InputError(
                f"a trial step on made-up rows failed: {cause(error)}. If memory is short, "
                "lower model.max_tokens or train.micro_batch, or tune less with model.tune."
            ) from error
        return optimiser

    def evaluate(self, split: str, untrained: bool = False) -> Figures:
        """The `untrained` model's outputs may be kept in `model.cache_dir`."""
        examples = self.splits[split]
        if not examples:
            return {}
        folder = cache_folder(self.config) if untrained else None
        key = "outputs", self.identity, digest(examples, labels=False)
        outputs = remembered(folder, key, partial(self.trainable.outputs, split)).double()
        if self.corpus.classes:
            labels = np.array([example.label for example in examples])
            return metrics.measure(outputs.softmax(1).numpy(), labels)
        tokens = np.array([len(example.tokens) - 1 for example in examples])
        loss = float(outputs[:, 0].numpy() @ tokens / tokens.sum())
        if not loss < 700:
            return {"log_loss": None, "perplexity": None}
        return {"log_loss": loss, "perplexity": math.exp(loss)}
