"""The targets t whose weighted sums Qᵀt are released, and how far one label can move them.

A target is a label less a prediction. For two classes the label is 0 or 1, for more it is one-hot,
and for a regression it runs from 0 to 1 over the public range.
"""

import math

import torch
from torch import Tensor

from dpzv.models.task import Task
from dpzv.vertical.sealed.packing import TARGET_SCALE


def target_columns(task: Task) -> int:
    return task.outputs if task.outputs > 2 else 1


def sensitivity(task: Task) -> float:
    """D: how far replacing a label moves its target, and so the sums, in units of the label."""
    return math.sqrt(2) if task.outputs > 2 else 1.0


def unit_labels(task: Task, labels: Tensor) -> Tensor:
    """[rows] labels as `Task.targets` gives them, to [rows, target columns] from 0 to 1."""
    if task.outputs > 2:
        return (labels[:, None] == torch.arange(task.outputs)).float()
    return _unit((labels if task.classes else (labels + 1) / 2)[:, None].float())


def integer_targets(task: Task, labels: Tensor, predictions: Tensor | None = None) -> Tensor:
    """[rows, target columns] int64, within ±`TARGET_SCALE`, which stands for 1.

    Without `predictions`, which have that shape and run from 0 to 1, the labels are centred on a
    public constant. Each side is rounded by itself, so a label moves only its own term.
    """
    if predictions is None:
        predictions = torch.tensor(1 / max(task.outputs, 2))
    return _on_grid(unit_labels(task, labels)) - _on_grid(_unit(predictions))


def _unit(values: Tensor) -> Tensor:
    return values.nan_to_num(0.5).clamp(0, 1)


def _on_grid(values: Tensor) -> Tensor:
    return (values * TARGET_SCALE).round().long()
