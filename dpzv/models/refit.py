"""The refit head: the best model that the server can fit on the true labels, without privacy.

It blends linear models and early-stopped networks. Every choice is made on held-out folds of the
training rows. Nothing here may ever reach a client, or be loaded back into training.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from dpzv.models.custom import seeded
from dpzv.models.task import Loss, Task

_PENALTIES = (0.3, 3.0, 30.0, 300.0)  # on the sum of the rows' losses
_LINEAR_ROWS = 30_000
_HELD_OUT_ROWS = 20_000
_CHUNK = 16_384
_PATIENCE = 8


class Member(nn.Module):
    """One network per fold, run together, on the first `sizes[0]` input columns."""

    def __init__(self, folds: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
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

    def __init__(self, mean: Tensor, scale: Tensor, members: Sequence[Member], shares: Tensor):
        super().__init__()
        self.members = nn.ModuleList(members)
        self.layout = [[len(member.weights[0]), member.sizes] for member in members]
        for name, tensor in {"mean": mean, "scale": scale, "shares": shares}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def restore(
        cls, layout: Sequence[tuple[int, Sequence[int]]], state: Mapping[str, Tensor]
    ) -> "Refit":
        with seeded(0):
            members = [Member(folds, sizes) for folds, sizes in layout]
        refit = cls(state["mean"], state["scale"], members, state["shares"])
        refit.load_state_dict(state)
        return refit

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
) -> tuple[Refit, Refit | None]:
    """The joint model, and the model of the first `own_columns` inputs alone, if there are any.

    The second one's members are in the first one's blend, so clients that add nothing do no harm.
    Only the ratios of the rows' `weights` count. Each run of `copies` rows stays in one fold.
    """
    with seeded(seed), torch.enable_grad():
        mean, scale = inputs.mean(0), inputs.std(0)
        # Columns far below the usual spread are mostly noise, so they are not blown up to it.
        scale = scale.clamp(min=max(0.5 * float(scale.median()), 1e-6))
        weights = inputs.new_ones(len(inputs)) if weights is None else weights / weights.mean()
        folds = _Folds((inputs - mean) / scale, targets, task, weights.to(inputs), copies)
        alone = folds.members(own_columns) if own_columns else []
        joint = alone + folds.members(inputs.shape[1])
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

    def members(self, columns: int) -> list[Member]:
        penalties = _PENALTIES if self.count > 1 else _PENALTIES[1:2]  # many rows need no search
        linear = min((self._linear(columns, penalty) for penalty in penalties), key=self._score)
        return [linear, self._network(columns)]

    def blend(self, members: Sequence[Member]) -> Tensor:
        """Shares that sum to 1, by exponentiated gradient steps on the held-out loss."""
        outputs = torch.stack([self._held_out(member) for member in members])
        logits = outputs.new_zeros(len(members), requires_grad=True)
        optimiser = torch.optim.Adam([logits], lr=0.1)
        for _ in range(60):
            optimiser.zero_grad()
            blended = torch.tensordot(logits.softmax(0), outputs, dims=1)
            self._held_out_loss(blended).backward()
            optimiser.step()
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

    def _training_loss(self, member: Member, rows: Tensor | slice) -> Tensor:
        values: Tensor = self.loss.values(member(self.inputs[rows]), self.targets[rows])
        return (values * self.trains[:, rows]).mean(1).sum()

    def _linear(self, columns: int, penalty: float) -> Member:
        member = Member(self.count, [columns, self.outputs]).to(self.inputs.device)
        rows = min(self.rows, _LINEAR_ROWS)
        optimiser = torch.optim.LBFGS(
            member.parameters(), max_iter=40, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> float:
            optimiser.zero_grad()
            value = self._training_loss(member, slice(-rows, None))
            value = value + penalty / (2 * rows) * member.weights[0].square().sum()
            value.backward()
            return float(value.detach())

        optimiser.step(objective)
        return member

    def _network(self, columns: int) -> Member:
        rate, rounds = (1e-2, 20) if self.count == 1 else (3e-3, 40)
        sizes = [columns, *_hidden_sizes(self.count), self.outputs]
        member = Member(self.count, sizes).to(self.inputs.device)
        optimiser = torch.optim.AdamW(member.parameters(), lr=rate, weight_decay=0.05, fused=True)
        batch = min(max(self.rows // 50, 64), 256)
        period = min(max(self.rows // (2 * batch), 10), 200)
        average = AveragedModel(member, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / period))
        best, kept, waited = math.inf, member.state_dict(), 0
        for _ in range(rounds):
            for rows in torch.randint(self.rows, (period, batch)).to(self.inputs.device):
                optimiser.zero_grad()
                self._training_loss(member, rows).backward()
                optimiser.step()
                average.update_parameters(member)
            score, waited = self._score(average), waited + 1
            if score < best:
                best, waited = score, 0
                kept = {name: value.clone() for name, value in average.module.state_dict().items()}
            if waited == _PATIENCE:
                break
        member.load_state_dict(kept)
        return member
