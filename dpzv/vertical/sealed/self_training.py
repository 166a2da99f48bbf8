"""Self-training: a network learns the private head's predictions, averaged over nearby rows.

Labels enter through those predictions alone, so this is post-processing, and costs no ε.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dpzv.models.refit import Refit, apply_in_chunks, fit_refit
from dpzv.models.task import Task

_NEAREST = 10
_MOST_ROWS = 60_000  # the search takes the square of this
_CHUNK = 512


def self_train(logits: Callable[[Tensor], Tensor], inputs: Tensor, task: Task, seed: int) -> Refit:
    """`logits` is the private head before class weights, and `inputs` are the training rows."""
    inputs = inputs[:: math.ceil(len(inputs) / _MOST_ROWS)]
    chances, count = apply_in_chunks(logits, inputs).softmax(1), min(_NEAREST, len(inputs))
    nearest = torch.cat(
        [torch.cdist(part, inputs).topk(count, largest=False)[1] for part in inputs.split(_CHUNK)]
    )
    return fit_refit(inputs, chances[nearest].mean(1).argmax(1), task, 0, seed)[0]
