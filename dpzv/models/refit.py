"""The refit head: the best model that the server can fit on the true labels, without privacy.

It blends linear models, early-stopped networks and boosted trees. Every choice is made on held-out
folds of the training rows. What is fitted on true labels may never reach a client, or be loaded
back into training.
"""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dpzv.models.adamw import AdamW
from dpzv.models.custom import seeded
from dpzv.models.task import Loss, Task
from dpzv.models.trees import Trees, fit_trees

_PENALTIES = (0.3, 3.0, 30.0, 300.0)  # on the sum of the rows' losses
_LINEAR_ROWS = 30_000
_HELD_OUT_ROWS = 20_000
_CHUNK = 16_384
_PATIENCE = 8
_WIDE = 4096
_FEWEST_TREE_ROWS, _MOST_TREE_ROWS, _MOST_TREE_COLUMNS = 5_000, 60_000, 512


class Member(nn.Module):
    """One network per fold, run together, on the first `sizes[0]` input columns."""

    def __init__(self, folds: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.layout = [folds, self.sizes]
        shapes = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(
            torch.randn(folds, rows, columns) / math.sqrt(rows) for rows, columns in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(folds, 1, columns) for _, columns in shapes)
        nn.init.zeros_(self.weights[-1])

    def forward(self, inputs: Tensor) -> Tensor:
        """[rows, width] to [folds, rows, outputs]."""
        values = inputs[:, : self.sizes[0]]
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (torch.relu(values) if layer else values) @ weight + bias
        return values


class Refit(nn.Module):
    mean: Tensor
    scale: Tensor
    shares: Tensor

    def __init__(
        self, mean: Tensor, scale: Tensor, members: Sequence[Member | Trees], shares: Tensor
    ):
        super().__init__()
        self.members = nn.ModuleList(members)
        self.layout = [member.layout for member in members]
        for name, tensor in {"mean": mean, "scale": scale, "shares": shares}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def restore(cls, layout: Sequence[Any], state: Mapping[str, Tensor]) -> "Refit":
        with seeded(0):
            members = [Trees(**its) if isinstance(its, dict) else Member(*its) for its in layout]
        refit = cls(state["mean"], state["scale"], members, state["shares"])
        refit.load_state_dict(state)
        return refit

    @classmethod
    def of_networks(cls, state: Mapping[str, Tensor]) -> "Refit":
        """Without trees, the weights' shapes tell the layout."""
        layout = []
        for member in range(len(state["shares"])):
            start = f"members.{member}.weights."
            shapes = [state[name].shape for name in sorted(state) if name.startswith(start)]
            layout.append([shapes[0][0], [shapes[0][1], *(shape[2] for shape in shapes)]])
        return cls.restore(layout, state)

    def forward(self, inputs: Tensor) -> Tensor:
        """[rows, width] to [rows, outputs]. Columns beyond those that it knows are not read."""
        standard = (inputs[:, : len(self.mean)] - self.mean) / self.scale
        outputs = torch.stack([member(standard).mean(0) for member in self.members])
        return (self.shares[:, None, None] * outputs).sum(0)


def fit_refit(
    inputs: Tensor,
    targets: Tensor,
    task: Task,
    own_columns: int,
    seed: int,
    weights: Tensor | None = None,
    copies: int = 1,
    trees: bool = False,
) -> tuple[Refit, Refit | None]:
    """The joint model, and the model of the first `own_columns` inputs alone, if there are any.

    The second one's members are in the first one's blend, so clients that add nothing do no harm.
    Only the ratios of the rows' `weights` count. Each run of `copies` rows stays in one fold.
    `trees` adds boosted trees where they pay, which is for inputs that are a table's own columns.
    """
    with seeded(seed), torch.enable_grad():
        mean, scale = inputs.mean(0), inputs.std(0)
        # Columns far below the usual spread are mostly noise, so they are not blown up to it.
        scale = scale.clamp(min=max(0.5 * float(scale.median()), 1e-6))
        weights = inputs.new_ones(len(inputs)) if weights is None else weights / weights.mean()
        folds = _Folds((inputs - mean) / scale, targets, task, weights.to(inputs), copies)
        alone = folds.members(own_columns, trees) if own_columns else []
        joint = alone + folds.members(inputs.shape[1], trees)
        own = slice(own_columns)
        return (
            Refit(mean, scale, joint, folds.blend(joint)),
            Refit(mean[own], scale[own], alone, folds.blend(alone)) if alone else None,
        )


def refit_bytes(rows: int, width: int, outputs: int) -> int:
    """About the peak of `fit_refit` on [rows, width], at least."""
    folds = _fold_count(rows)
    # A weight has its gradient, two moments, an average and the best so far; or L-BFGS's history.
    weights = folds * width * max(6 * _hidden_sizes(folds)[0], 24 * outputs)
    return 4 * (rows * width + max(rows * width, weights))


def _fold_count(rows: int) -> int:
    return 5 if rows < 10_000 else 3 if rows < 40_000 else 1


def _hidden_sizes(folds: int) -> list[int]:
    return [256, 64] if folds == 1 else [64, 64]


@torch.no_grad()
def apply_in_chunks(module: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """A module's outputs for many rows, in bounded memory."""
    return torch.cat([module(chunk) for chunk in inputs.split(_CHUNK)])


class _Folds:
    """The training rows, shuffled. Fold f holds out the f-th run of `held` rows."""

    def __init__(
        self, inputs: Tensor, targets: Tensor, task: Task, weights: Tensor, copies: int
    ) -> None:
        self.rows = rows = len(inputs)
        order = torch.arange(rows).view(-1, copies)[torch.randperm(rows // copies)].flatten()
        order = order.to(inputs.device)
        self.inputs, self.targets, self.weights = inputs[order], targets[order], weights[order]
        self.loss = Loss(task, inputs.device)
        self.outputs = task.outputs
        self.count = _fold_count(rows)
        self.held = max(1, rows // 5 if self.count == 5 else min(rows // 10, _HELD_OUT_ROWS))
        position = torch.arange(rows, device=inputs.device) // self.held
        folds = torch.arange(self.count, device=inputs.device)[:, None]
        self.trains = (position != folds) * self.weights  # [folds, rows]

    def members(self, columns: int, trees: bool) -> list[Member | Trees]:
        penalties = _PENALTIES if self.count > 1 else _PENALTIES[1:2]  # many rows need no search
        linear = min((self._linear(columns, penalty) for penalty in penalties), key=self._score)
        if columns > max(self.rows, _WIDE):  # a network would take minutes, and only overfit
            return [linear]
        members: list[Member | Trees] = [linear, self._network(columns)]
        suited = self.rows >= _FEWEST_TREE_ROWS and columns <= _MOST_TREE_COLUMNS
        if trees and suited and self.outputs <= 2:
            rows = slice(-_MOST_TREE_ROWS, None)
            sample = self.inputs[rows, :columns], self.targets[rows], self.trains[:, rows]
            members.append(fit_trees(*sample, self.loss, self.outputs))
        return members

    def blend(self, members: Sequence[nn.Module]) -> Tensor:
        """Shares that sum to 1, by exponentiated gradient steps on the held-out loss."""
        outputs = torch.stack([self._held_out(member) for member in members])
        logits = outputs.new_zeros(len(members), requires_grad=True)
        optimiser = AdamW([logits], decay=0.0)
        for _ in range(60):
            blended = torch.tensordot(logits.softmax(0), outputs, dims=1)
            optimiser.step(torch.autograd.grad(self._held_out_loss(blended), logits), 0.1)
        return logits.detach().softmax(0)

    @torch.no_grad()
    def _held_out(self, member: nn.Module) -> Tensor:
        parts = self.inputs[: self.count * self.held].split(self.held)
        return torch.cat([member(part)[fold] for fold, part in enumerate(parts)])

    def _score(self, member: nn.Module) -> float:
        return float(self._held_out_loss(self._held_out(member)))

    def _held_out_loss(self, outputs: Tensor) -> Tensor:
        held = slice(len(outputs))
        return (self.loss.values(outputs, self.targets[held]) * self.weights[held]).mean()

    def _gradient(self, member: "_Flat", rows: Tensor | slice) -> Tensor:
        """Sets that of the folds' mean losses on `rows`. Returns the outputs [folds, rows, n]."""
        shares = self.trains[:, rows]
        outputs = member.forward(self.inputs[rows])
        slopes = self.loss.gradient(outputs.flatten(0, 1), self.targets[rows].repeat(self.count))
        member.backward(slopes.view(outputs.shape).mul_((shares / shares.shape[1])[:, :, None]))
        return outputs

    def _linear(self, columns: int, penalty: float) -> Member:
        from scipy.optimize import minimize

        member = Member(self.count, [columns, self.outputs]).to(self.inputs.device)
        flat, count = _Flat(member), min(self.rows, _LINEAR_ROWS)
        rows, weight, decay = slice(-count, None), flat.weights[0], penalty / count

        def objective(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            flat.values.copy_(torch.from_numpy(values))
            losses = self.loss.values(self._gradient(flat, rows), self.targets[rows])
            flat.weight_gradients[0].add_(weight, alpha=decay)
            value = (losses * self.trains[:, rows]).double().mean(1).sum()
            value += decay / 2 * weight.square().sum()
            return float(value), flat.gradient.double().cpu().numpy()

        start = flat.values.double().cpu().numpy()
        found = minimize(objective, start, method="L-BFGS-B", jac=True, options={"maxiter": 40})
        flat.values.copy_(torch.from_numpy(found.x))
        return member

    def _network(self, columns: int) -> Member:
        rate, rounds = (1e-2, 20) if self.count == 1 else (3e-3, 40)
        sizes = [columns, *_hidden_sizes(self.count), self.outputs]
        member = Member(self.count, sizes).to(self.inputs.device)
        # `member` holds the running average of the weights that `live` trains.
        live, average = _Flat(copy.deepcopy(member)), _Flat(member).values
        optimiser = AdamW([live.values], decay=0.05)
        batch = min(max(self.rows // 50, 64), 256)
        period = min(max(self.rows // (2 * batch), 10), 200)
        best, kept, waited = math.inf, live.values, 0
        for _ in range(rounds):
            for rows in torch.randint(self.rows, (period, batch)).to(self.inputs.device):
                self._gradient(live, rows)
                optimiser.step([live.gradient], rate)
                average.lerp_(live.values, 1 / period if optimiser.count > 1 else 1.0)
            score, waited = self._score(member), waited + 1
            if score < best:
                best, kept, waited = score, average.clone(), 0
            if waited == _PATIENCE:
                break
        average.copy_(kept)
        return member


class _Flat:
    """Makes a member's weights views of one vector, and backpropagates through it by hand.

    On networks this small, autograd and an update for each tensor cost more than the arithmetic.
    """

    def __init__(self, member: Member) -> None:
        tensors, layers = [*member.weights, *member.biases], len(member.weights)
        self.values = nn.utils.parameters_to_vector(tensors).detach()
        self.gradient = torch.zeros_like(self.values)
        nn.utils.vector_to_parameters(self.values, tensors)
        parts = self.gradient.split([tensor.numel() for tensor in tensors])
        gradients = [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]
        self.weights = [weight.detach() for weight in member.weights]
        self._biases = [bias.detach() for bias in member.biases]
        self.weight_gradients, self._bias_gradients = gradients[:layers], gradients[layers:]
        self._inputs: list[Tensor] = []  # of each layer, in the latest pass

    def forward(self, inputs: Tensor) -> Tensor:
        folds, columns, _ = self.weights[0].shape
        values, self._inputs = inputs[:, :columns].expand(folds, -1, -1), []
        for layer, (weight, bias) in enumerate(zip(self.weights, self._biases, strict=True)):
            self._inputs.append(values.relu_() if layer else values)
            values = torch.bmm(values, weight).add_(bias)
        return values

    def backward(self, slopes: Tensor) -> None:
        """From the derivatives by the outputs of the latest pass."""
        for layer, inputs in reversed(list(enumerate(self._inputs))):
            gradient = self.weight_gradients[layer]
            if len(self._inputs) == 1:  # the folds share their inputs, so one product serves all
                gradient.copy_((slopes.mT.contiguous() @ inputs[0]).mT)
            else:
                torch.bmm(inputs.mT, slopes, out=gradient)
            torch.sum(slopes, 1, keepdim=True, out=self._bias_gradients[layer])
            if layer:
                slopes = torch.bmm(slopes, self.weights[layer].mT).mul_(inputs.sign_())
