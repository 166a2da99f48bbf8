"""What is predicted, and its per-row loss."""

import torch
from torch import Tensor

from dpzv.record import Record


class Task(Record):
    """Classification over `classes`, or regression within `label_range`. All of it is public."""

    classes: tuple[str, ...] = ()
    label_range: tuple[float, float] | None = None
    class_weights: tuple[float, ...] | None = None

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def targets(self, labels: Tensor) -> Tensor:
        """Class indices stay as they are. Values are scaled to ±1 by the public range."""
        if self.label_range is None:
            return labels.long()
        low, high = self.label_range
        return ((labels.double() - low) / (high - low) * 2 - 1).float().clamp(-1, 1)

    def scores(self, outputs: Tensor) -> Tensor:
        """[rows, outputs] to float64 probabilities, or to [rows, 1] values in the label's units."""
        if self.label_range is None:
            return outputs.double().softmax(1)
        low, high = self.label_range
        return (outputs.double().clamp(-1, 1) + 1) / 2 * (high - low) + low


class Loss:
    """Cross-entropy or half the squared error, row by row, with no normalisation over rows.

    `keep` is the chance that a label is the true one under randomised response. Below 1, the loss
    is the likelihood of the randomised label, whose minimum is still the true class probability.

    Softmax runs transposed: over a short last dimension, torch's is ten times slower on a CPU.
    """

    def __init__(self, task: Task, device: torch.device, keep: float = 1.0) -> None:
        self._classes = len(task.classes)
        self._weights = None
        if weights := task.class_weights:
            # Weights above 1 would only push rows into the clip, which takes them away again.
            self._weights = torch.tensor([weight / max(weights) for weight in weights]).to(device)
        self._other = (1 - keep) / max(self._classes - 1, 1)
        self._gap = keep - self._other

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[..., rows, outputs] and [rows] to [..., rows]."""
        if not self._classes:
            return (outputs[..., 0] - targets).square() / 2
        index = targets[:, None].expand(*outputs.shape[:-1], 1)
        logs = outputs.mT.log_softmax(-2).mT.gather(-1, index)[..., 0]
        if self._other:
            logs = (self._other + self._gap * logs.exp()).log()
        return -logs if self._weights is None else -logs * self._weights[targets]

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[rows, outputs]: the derivative of each row's value by its own outputs."""
        index = targets[:, None]
        if not self._classes:
            return outputs - index
        gradient = outputs.T.softmax(0).T
        chance = gradient.gather(1, index)
        gradient.scatter_(1, index, chance - 1)
        if self._other:
            gradient *= self._gap * chance / (self._other + self._gap * chance)
        return gradient if self._weights is None else gradient * self._weights[index]
