"""Bare DP-SGD steps for the clipping benchmark. As a program, it reports a process's memory."""

import dataclasses
import json
import random
import sys
import time
import tomllib
from collections.abc import Callable, Iterable
from typing import ClassVar, Literal

import torch
from torch import Tensor

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig, build_finetune
from dpzv.finetuning.gradients import PrivateGradient
from dpzv.finetuning.gradients.clipping import GhostRows
from dpzv.finetuning.gradients.ghost import Factored, own_terms
from dpzv.finetuning.reading import read_corpus
from dpzv.finetuning.trainer import Trainer
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.usage import measure_usage
from dpzv.zeroth.estimators import trainable

Variant = Literal["ghost", "no cross term", "opacus"]
Release = Callable[[Iterable[Callable[[], Tensor]], float], None]


class _LayerByLayerRows(GhostRows):
    def _squared_norms(self, uses: list[Factored]) -> Tensor:
        return own_terms(uses)


class _WithoutCrossTerm(PrivateGradient):
    """Not private where weights are shared. It exists to be timed."""

    _FORMS: ClassVar = {"ghost": _LayerByLayerRows}


class Steps:
    """A model of its own, and `count` batches that depend on the config's seed alone."""

    def __init__(
        self, config: FinetuneConfig, variant: Variant, count: int, multiplier: float = 1.0
    ) -> None:
        assert config.train.batch_size
        self._size, corpus = config.train.batch_size, read_corpus(config)
        rows = random.Random(config.seed).choices(corpus.train, k=count * self._size)
        trainer = Trainer(config, dataclasses.replace(corpus, train=rows, validation=[], test=[]))
        self._trainable, self.device = trainer.trainable, trainer.model.device
        self.model = model = trainer.trainable.module
        noise = Noise(clip=config.privacy.clip or 1.0, multiplier=multiplier)
        self._release: Release
        if variant == "opacus":
            from dpzv.benchmarks.clipping_opacus import OpacusGradient

            self._release = OpacusGradient(model, noise, self._size).release
        else:
            kind = PrivateGradient if variant == "ghost" else _WithoutCrossTerm
            mechanism = GaussianMechanism(noise, SecretRandom())
            self._release = kind(model, config.privacy.clipping, mechanism).release
        rate = config.train.learning_rate or 1e-4
        self._adam = torch.optim.Adam(trainable(model).values(), rate, fused=True)

    def release(self, index: int) -> None:
        rows = range(index * self._size, (index + 1) * self._size)
        self._release(self._trainable.passes("train", rows), self._size)

    def timed(self, index: int) -> float:
        """Take a step on batch `index`, and return its seconds."""
        started = time.perf_counter()
        self.release(index)
        self._adam.step()
        self._adam.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - started


def _main() -> None:
    """Standard input holds the config. Adam's moments exist only from the second step on."""
    try:
        steps = Steps(build_finetune(tomllib.load(sys.stdin.buffer)), "ghost", 2)
        seconds = [steps.timed(index) for index in range(2)][-1]
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    print(json.dumps(measure_usage(steps.device).model_dump() | {"seconds": seconds}))


if __name__ == "__main__":
    _main()
