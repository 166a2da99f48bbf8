"""What each column and each party adds to a prediction. It needs nothing that was not yet sent."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dpzv.config import SERVER
from dpzv.data import encoding
from dpzv.data.dataset import Preprocessing
from dpzv.models.attribution import Function, Shapley, shuffled_change
from dpzv.models.task import Task
from dpzv.runs import results
from dpzv.runs.directory import PartyFiles

IMPORTANCE_FILE = "importance.json"

# How many rows a model is given for an importance, over all passes: it must not delay a run.
_PARTY_PASSES, _COLUMN_PASSES = 16_384, 8_192
_FEWEST_ROWS, _MOST_ROWS = 32, 2048
_TEXT = "(text)"


def column_inputs(preprocessing: Preprocessing, start: int = 0) -> dict[str, Tensor]:
    """The positions of each column's features, if the first column's begin at `start`."""
    found = {}
    for code in preprocessing.columns:
        if width := encoding.width(code):
            found[code.name], start = torch.arange(start, start + width), start + width
    return found


def contributions(
    shapley: Shapley, model: Function, inputs: Tensor, outputs: Tensor, task: Task
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's logit [rows], baseline [rows] and contributions [rows, groups].

    With two classes the logit is the log-odds of the second. With more it is the likeliest class's
    logit less the mean of all. In a regression it is the value, before it is held to its range.
    """
    outputs, offset = outputs.double().cpu(), 0.0
    if task.label_range:
        low, high = task.label_range
        reading, offset = torch.full_like(outputs, (high - low) / 2), low / 2 + high / 2
    elif task.outputs == 2:
        reading = outputs.new_tensor([-1, 1]).expand_as(outputs)
    else:
        reading = torch.eye(task.outputs, dtype=outputs.dtype)[outputs.argmax(1)] - 1 / task.outputs
    baseline, values = shapley(model, inputs, reading)
    return (outputs * reading).sum(1) + offset, baseline + offset, values


@torch.no_grad()
def party_importance(
    model: Function,
    reference: Tensor,
    inputs: Tensor,
    weights: Tensor,
    task: Task,
    own_features: int,
    clients: Mapping[str, Tensor],
) -> dict[str, results.Importance]:
    """On the first rows of `inputs`, which are in random order."""
    groups = {**clients, **({SERVER: torch.arange(own_features)} if own_features else {})}
    shapley = Shapley(list(groups.values()), reference)
    rows = slice(_rows_within(_PARTY_PASSES, shapley.passes))
    values = contributions(shapley, model, inputs[rows], model(inputs[rows]), task)[2]
    sizes = np.average(values.abs().nan_to_num().numpy(), 0, weights[rows].numpy()).tolist()
    return {
        party: results.Importance(contribution=size, share=share)
        for party, size, share in zip(groups, sizes, _shares(sizes), strict=True)
    }


def column_importance(
    model: Function,
    matrix: Tensor,
    preprocessing: Preprocessing,
    outputs: Literal["logits", "embeddings"],
) -> results.OwnImportance:
    """A client's own, from its model and its encoded training rows. Any text's features lead."""
    dense = matrix.shape[1] - sum(map(encoding.width, preprocessing.columns))
    groups = ({_TEXT: torch.arange(dense)} if dense else {}) | column_inputs(preprocessing, dense)
    rows = matrix[: _rows_within(_COLUMN_PASSES, len(groups) + 1)]
    changes = shuffled_change(model, rows, list(groups.values()))
    columns = [
        results.ColumnImportance(name=name, change=change, share=share)
        for name, change, share in zip(groups, changes, _shares(changes), strict=True)
    ]
    columns.sort(key=lambda column: -column.change)
    return results.OwnImportance(outputs=outputs, rows=len(rows), columns=columns)


def read_column_importance(files: PartyFiles) -> results.OwnImportance | None:
    """Of a finished client, after `files.read_record()`. None if its run stored none."""
    if not (files.path / IMPORTANCE_FILE).exists():
        return None
    stored = files.read_json(IMPORTANCE_FILE)
    return results.OwnImportance.parse(stored["importance"], files.path / IMPORTANCE_FILE)


def _rows_within(budget: int, passes: int) -> int:
    return min(max(budget // passes, _FEWEST_ROWS), _MOST_ROWS)


def _shares(sizes: Sequence[float]) -> list[float]:
    return [size / (sum(sizes) or 1) for size in sizes]
