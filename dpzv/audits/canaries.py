"""Canary games: some rows' labels are coin flips, which an auditor guesses from one run."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.bound import default_guesses, flip_coins, lower_bound
from dpzv.audits.options import Options
from dpzv.audits.runner import AnyRun, AuditRunner, side_labels
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.runs.audit_results import Bound


class Game(ABC):
    """The canaries are the first training rows. A game never sees their coins.

    The class sizes a game from a run that has only agreed its plan, and an instance plays one.
    """

    @classmethod
    @abstractmethod
    def obstacle(cls, run: AnyRun) -> str | None:
        """Why it does not apply."""

    @classmethod
    @abstractmethod
    def default_canaries(cls, run: AnyRun) -> int: ...

    @classmethod
    def default_guesses(cls, run: AnyRun, canaries: int) -> int:
        return default_guesses(canaries)

    @classmethod
    def other_sides(cls, count: int) -> NDArray[np.bool_]:
        """Heads or tails for the rows that are no canaries. The auditor knows them."""
        return np.ones(count, bool)

    @abstractmethod
    def __init__(self, run: AnyRun, canaries: int) -> None:
        """Nobody has talked to the server of `run` yet."""

    @abstractmethod
    def play(self) -> Tensor:
        """[canaries] scores. High is heads."""


class CanaryBudget(NamedTuple):
    canaries: int
    guesses: int


def canary_budget(game: type[Game], run: AnyRun, options: Options) -> CanaryBudget:
    """From the plan and the options alone, before the game's own run."""
    rows = run.spec.terms.counts.train
    for key, count in ("canaries", options.canaries), ("guesses", options.guesses):
        if count and count > rows:
            raise InputError(
                f"audit.{key} is {count:,}, but there are only {rows:,} training rows. Lower it."
            )
    canaries = options.canaries or max(game.default_canaries(run), options.guesses or 0)
    return CanaryBudget(canaries, options.guesses or game.default_guesses(run, canaries))


def play(
    game: type[Game],
    runner: AuditRunner,
    planned: AnyRun,
    budget: CanaryBudget,
    confidence: float,
) -> Bound:
    """One run under the same plan as `planned`, with every label made up."""
    config, spec = planned.config, planned.spec
    coins = flip_coins(budget.canaries, config.privacy.insecure_noise_seed)
    sides = np.concatenate([coins, game.other_sides(spec.terms.counts.train - len(coins))])
    with runner.open(config, sides) as run:
        scores = game(run, len(coins)).play()
    return lower_bound(scores.numpy(), coins, budget.guesses, confidence, config.privacy.delta)


def side_targets(task: Task, device: torch.device) -> Tensor:
    """[2]: the loss's targets for tails and heads."""
    return task.targets(torch.from_numpy(side_labels(task, np.array([False, True])))).to(device)
