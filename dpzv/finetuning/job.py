"""All that a run needs before it spends anything: the model, the rows and the learner."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus
from dpzv.finetuning.examples import digest
from dpzv.finetuning.first_order import FirstOrder
from dpzv.finetuning.head import CachedHead
from dpzv.finetuning.network import Network
from dpzv.finetuning.probes import probe_rows
from dpzv.finetuning.recipe import Recipe
from dpzv.finetuning.subjects import Subject, WholeModel, cache_folder
from dpzv.finetuning.training import Learner
from dpzv.finetuning.zeroth_order import ZerothOrder
from dpzv.models import metrics
from dpzv.models.devices import select_device
from dpzv.models.prefix import fingerprint, remembered
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.text import cause

log = logging.getLogger("dpzv.finetune")

Figures = dict[str, float | None]


class Job:
    """`report` hears (rows done, all rows) while a frozen model's states are computed."""

    def __init__(
        self,
        config: FinetuneConfig,
        corpus: Corpus,
        report: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.config, self.corpus = config, corpus
        self.network = Network(config, corpus.classes, select_device(config.device, SERVER))
        probes = probe_rows(len(corpus.columns), len(corpus.classes))
        encoder = self.network.encoder
        self.parts = {
            part: encoder.encode(rows) for part, rows in (corpus.parts | {"probes": probes}).items()
        }
        self.network.require_separate_rows(self.parts["probes"])
        for part in corpus.parts:
            if cut := sum(example.cut for example in self.parts[part]):
                log.warning(
                    "%s %s rows are cut to model.max_tokens = %s", cut, part, encoder.max_tokens
                )
        self.identity = f"{fingerprint(self.network.model)} {encoder.label_tokens}"
        self.subject: Subject
        if config.caches_states:
            self.subject = CachedHead(self.network, self.parts, config, self.identity, report)
        else:
            self.subject = WholeModel(self.network, self.parts, config)

    def learner(self, recipe: Recipe, random: SecretRandom) -> Learner:
        """A private one has taken a trial step on made-up rows, and is as it was before."""
        config, mechanism = self.config, GaussianMechanism(recipe.plan.noise, random)
        learner: FirstOrder | ZerothOrder
        try:
            if config.first_order:
                learner = FirstOrder(self.subject, recipe, config.privacy.clipping, mechanism)
            else:
                smoothing, probes = config.train.smoothing, len(self.parts["probes"])
                learner = ZerothOrder(self.subject, recipe, smoothing, mechanism, probes)
            if config.clips:
                learner.rehearse()
        except (MemoryError, RuntimeError) as error:
            raise InputError(
                f"a trial step on made-up rows failed: {cause(error)}. If memory is short, "
                "lower model.max_tokens or train.micro_batch, or tune less with model.tune."
            ) from error
        return learner

    def score(self, part: str, untrained: bool = False) -> Figures:
        """The `untrained` model's outputs may be kept in `model.cache_dir`."""
        examples = self.parts[part]
        if not examples:
            return {}
        folder = cache_folder(self.config) if untrained else None
        key = "outputs", self.identity, digest(examples, labels=False)
        outputs = remembered(folder, key, partial(self.subject.outputs, part)).double()
        if self.corpus.classes:
            labels = np.array([example.label for example in examples])
            return metrics.measure(outputs.softmax(1).numpy(), labels)
        tokens = np.array([len(example.tokens) - 1 for example in examples])
        loss = float(outputs[:, 0].numpy() @ tokens / tokens.sum())
        if not loss < 700:
            return {"log_loss": None, "perplexity": None}
        return {"log_loss": loss, "perplexity": math.exp(loss)}
