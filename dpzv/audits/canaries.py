"""What the two games share: labels that stand for a coin's sides, and the auditor's own clip."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.watching import StagedRun
from dpzv.models.task import Task
from dpzv.vertical.open.spec import ServerSpec


@dataclass(frozen=True)
class Game:
    """The canaries are the first training rows. `play` never sees their coins."""

    obstacle: Callable[[ServerSpec], str | None]  # why it does not apply to a plan
    canaries: Callable[[ServerSpec], int]  # how many suit a plan
    others: Callable[[int], NDArray[np.bool_]]  # the known sides of so many other rows
    play: Callable[[StagedRun, int], Tensor]  # a score for each of so many canaries; high is heads


def side_labels(task: Task, sides: NDArray[np.bool_]) -> NDArray[Any]:
    """Tails and heads are the first two classes, or the two ends of a regression's range."""
    return np.array(task.label_range or (0, 1))[sides.astype(np.int64)]


def side_targets(task: Task, device: torch.device) -> Tensor:
    """[2]: the loss's targets for tails and heads."""
    return task.targets(torch.from_numpy(side_labels(task, np.array([False, True])))).to(device)


def clip_scales(norms: Tensor, clip: float | None) -> Tensor:
    """What the plan says that clipping does. The auditor must not rely on the code under test."""
    return torch.ones_like(norms) if clip is None else clip / norms.clamp(min=clip)
