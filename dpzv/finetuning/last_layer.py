"""A classifier's last layer, tuned apart from the model as an offset to the classes' logits."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dpzv.finetuning.batching import FILLER, arrange, in_row_order
from dpzv.finetuning.model import LanguageModel, untie
from dpzv.zeroth.directions import Directions

# The size of the states' common part, beside a spread of 1. It plays the part of a bias.
_COMMON = 0.3
BLOCK_ROWS = 128  # in one product
_MOST_SIGNS = 2**22  # that are drawn at once


class Offset(nn.Module):
    """What is added to the model's logits. Its input rows are [features, logits, label].

    A model's states share one large common part, which would use up the clip norm. So features
    are states shrunk along it. The direction and the scale come from `public` states [rows, width]
    and cost no ε, and since the map is linear, it folds into the last layer.
    """

    common: Tensor
    removed: Tensor
    spread: Tensor

    def __init__(self, public: Tensor, classes: int) -> None:
        super().__init__()
        self.linear = nn.utils.skip_init(nn.Linear, public.shape[1], classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        self._sizes = [public.shape[1], classes, 1]
        centre = public.mean(0)
        spread = (public - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
        self.register_buffer("spread", spread)
        self.register_buffer("common", nn.functional.normalize(centre, dim=0))
        self.register_buffer("removed", (1 - _COMMON * spread / centre.norm()).clamp(min=0))

    def shrunk(self, vectors: Tensor) -> Tensor:
        """The map is symmetric, so it serves both states and weights [..., width]."""
        along = (vectors @ self.common)[..., None] * self.common
        return torch.div(vectors - self.removed * along, self.spread)

    def of_states(self, states: Tensor) -> Tensor:
        """[..., classes], as `merge_into` will leave it."""
        offsets: Tensor = self.linear(self.shrunk(states))
        return offsets - offsets.mean(-1, keepdim=True)

    def rows(self, states: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Input rows, from `logits` [rows, classes] that hold the offset already."""
        features = self.shrunk(states)
        return torch.cat([features, logits - self.linear(features), labels], dim=1)

    def logits(self, rows: Tensor) -> Tensor:
        features, pretrained, _ = rows.split(self._sizes, dim=1)
        return torch.add(pretrained, self.linear(features))

    def forward(self, rows: Tensor) -> Tensor:
        """The losses [rows]."""
        logits = self.logits(rows)
        return logits.logsumexp(1) - logits.gather(1, rows[:, -1:].long())[:, 0]

    def slopes(
        self,
        rows: Tensor,
        keys: Sequence[int],
        directions: Directions,
        step: int,
        count: int,
        smoothing: float,
    ) -> Tensor:
        """[rows, count] on the CPU: (loss₊ − loss₋) / 2λ, along `DenseEstimator`'s directions."""
        weight = self.linear.weight
        groups, inputs = zip(*self.blocks(rows, keys), strict=True)
        chunk, columns = max(_MOST_SIGNS // weight.numel(), 1), []
        for first in range(0, count, chunk):
            some = min(chunk, count - first)
            signs = directions.signs(
                "linear.weight", step, first, some, weight.numel(), weight.device
            ).reshape(some, *weight.shape)
            slopes = [self._slopes(block, signs, smoothing) for block in inputs]
            columns.append(in_row_order(torch.cat(slopes), groups))
        return torch.cat(columns, dim=1)

    def blocks(self, rows: Tensor, keys: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """`rows` at the positions of their `keys`, as in `FixedShapeBatcher`. Filler is zeros."""
        for group in arrange(keys, BLOCK_ROWS):
            held = torch.tensor(group, device=rows.device)
            block = rows[held].masked_fill_(held[:, None] == FILLER, 0)
            yield group, block.to(self.linear.weight.device)

    @torch.no_grad()
    def merge_into(self, model: LanguageModel) -> None:
        if model.task == "prompt":
            untie(model.module)
        model.output_layer.weight.data = model.output_layer.weight.data.float()
        # What all classes share is noise, and would move the label words against the other words.
        change = self.shrunk(self.linear.weight - self.linear.weight.mean(0))
        model.output_layer.weight.index_add_(0, model.label_rows, change)

    @torch.no_grad()
    def _slopes(self, rows: Tensor, signs: Tensor, smoothing: float) -> Tensor:
        """[rows, K], along `signs` [K, classes, width].

        The logits are linear in the weights, so one product serves both sides of all directions.
        """
        features, _, labels = rows.split(self._sizes, dim=1)
        shifts, centre = signs.flatten(0, 1) @ features.T, self.logits(rows).T
        shifts = shifts.view(len(signs), -1, len(rows))
        plus, minus = (torch.add(centre, shifts, alpha=side * smoothing) for side in (1, -1))
        own = shifts.gather(1, labels.T.long().expand(len(signs), -1, -1))[:, 0]
        slopes: Tensor = ((plus.logsumexp(1) - minus.logsumexp(1)) / (2 * smoothing) - own).T
        return slopes
