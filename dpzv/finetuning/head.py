"""Tuning the classes' rows of the last layer alone, on states that are computed once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.examples import digest
from dpzv.finetuning.layout import FILLER, Layout, arrange, in_row_order, position_key
from dpzv.finetuning.loading import untie
from dpzv.finetuning.network import Network
from dpzv.finetuning.subjects import Losses, Parts, cache_folder
from dpzv.models.prefix import remembered

# The size of the states' common part, beside a spread of 1. It plays the part of a bias.
_COMMON = 0.3
_BLOCK_ROWS = 128  # cached rows in one product


class Offset(nn.Module):
    """What is added to the pretrained logits. Its input rows are [features, logits, label]."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.utils.skip_init(nn.Linear, width, classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        self._sizes = [width, classes, 1]

    def logits(self, rows: Tensor) -> Tensor:
        features, pretrained, _ = rows.split(self._sizes, dim=1)
        return torch.add(pretrained, self.linear(features))

    def forward(self, rows: Tensor) -> Tensor:
        """The losses [rows]."""
        logits = self.logits(rows)
        return logits.logsumexp(1) - logits.gather(1, rows[:, -1:].long())[:, 0]

    @torch.no_grad()
    def slopes(self, rows: Tensor, signs: Tensor, smoothing: float) -> Tensor:
        """[rows, K]: (loss₊ − loss₋) / 2λ along `signs` [K, classes, width].

        The logits are linear in the weights, so one product serves both sides of all directions.
        """
        features, _, labels = rows.split(self._sizes, dim=1)
        shifts, centre = signs.flatten(0, 1) @ features.T, self.logits(rows).T
        shifts = shifts.view(len(signs), -1, len(rows))
        plus, minus = (torch.add(centre, shifts, alpha=side * smoothing) for side in (1, -1))
        own = shifts.gather(1, labels.T.long().expand(len(signs), -1, -1))[:, 0]
        return ((plus.logsumexp(1) - minus.logsumexp(1)) / (2 * smoothing) - own).T


class CachedHead:
    """A model's states share one large common part, which would use up the clip norm.

    So they are shrunk along it. The direction and the scale come from public rows and cost no ε,
    and since the map is linear, it folds into the last layer.
    """

    def __init__(
        self,
        network: Network,
        parts: Parts,
        config: FinetuneConfig,
        identity: str,
        report: Callable[[int, int], None],
    ) -> None:
        self._network, self._parts, self._config = network, parts, config
        classes, done = len(network.label_rows), 0
        layout = Layout(network, config, parts["probes"][-1])
        layouts = {"train": layout} if config.clips else {}
        self._keys = {part: list(map(position_key, rows)) for part, rows in parts.items()}

        def count(rows: int) -> None:
            nonlocal done
            done += rows
            report(done, sum(map(len, parts.values())))

        passed = {
            part: remembered(
                cache_folder(config),
                ("states", identity, digest(examples, labels=False), str(layouts.get(part))),
                partial(self._pass, part, layouts.get(part), count),
            )
            for part, examples in parts.items()
            if examples
        }
        logits, states = passed["probes"][:, :classes], passed["probes"][:, classes:]
        self._require_linear(logits, states)
        centre = states.mean(0)
        self._spread = (states - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
        self._common = nn.functional.normalize(centre, dim=0)
        self._removed = (1 - _COMMON * self._spread / centre.norm()).clamp(min=0)
        self._rows = {}
        for part, values in passed.items():
            labels = torch.tensor([[example.label] for example in parts[part]])
            groups = arrange(self._keys[part], _BLOCK_ROWS)
            shrunk = torch.cat([self._shrunk(values[group, classes:]) for group in groups])
            pieces = in_row_order(shrunk, groups), values[:, :classes], labels
            self._rows[part] = torch.cat(pieces, dim=1).to(network.device)
        self.module = Offset(states.shape[1], classes).to(network.device)

    def blocks(self, part: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """The module's inputs for `rows`, as in `Layout.batches`. Filler is all zeros."""
        keys, device = self._keys[part], self._network.device
        numbers = torch.tensor(rows, dtype=torch.long, device=device)
        for group in arrange([keys[row] for row in rows], _BLOCK_ROWS):
            held = torch.tensor(group, device=device)
            yield group, self._rows[part][numbers[held]].masked_fill_(held[:, None] == FILLER, 0)

    def passes(self, part: str, rows: Sequence[int]) -> Iterator[Losses]:
        if rows:
            yield partial(self.module, self._rows[part][list(rows)])

    def fixed_passes(self, part: str, rows: Sequence[int]) -> Iterator[tuple[list[int], Losses]]:
        for held, block in self.blocks(part, rows):
            yield held, partial(self._losses, block, block.new_tensor(held) != FILLER)

    def trial_pass(self) -> Losses:
        return next(self.fixed_passes("probes", range(len(self._parts["probes"]))))[1]

    @torch.no_grad()
    def outputs(self, part: str) -> Tensor:
        return self.module.logits(self._rows[part]).cpu()

    @torch.no_grad()
    def settle(self) -> None:
        network, offset = self._network, self.module.linear.weight.cpu()
        if network.task == "prompt":
            untie(network.model)
        network.last.weight.data = network.last.weight.data.float()
        # What all classes share is noise, and would move the label words against the other words.
        change = self._shrunk(offset - offset.mean(0)).to(network.device)
        network.last.weight.index_add_(0, network.label_rows, change)

    def _losses(self, block: Tensor, real: Tensor) -> Tensor:
        return torch.mul(self.module(block), real)

    def _shrunk(self, vectors: Tensor) -> Tensor:
        """The map is symmetric, so it serves both states and weights [n, width]."""
        along = (vectors @ self._common)[:, None] * self._common
        return torch.div(vectors - self._removed * along, self._spread)

    @torch.no_grad()
    def _pass(self, part: str, layout: Layout | None, count: Callable[[int], None]) -> Tensor:
        """[rows, classes + width]: the pretrained logits, and the states."""
        network, examples, size = self._network, self._parts[part], self._config.micro_batch
        packed = (
            (group, network.batch([examples[row] for row in group]))
            for group in network.encoder.groups(examples, range(len(examples)), size, True)
        )
        groups, values = [], []
        for group, batch in layout.batches(examples) if layout else packed:
            groups.append(group)
            values.append(torch.cat(network.classify(batch), dim=1))
            count(len(group) - group.count(FILLER))
        return in_row_order(torch.cat(values), groups)

    def _require_linear(self, logits: Tensor, states: Tensor) -> None:
        last, rows = self._network.last, self._network.label_rows
        linear = states @ last.weight[rows].float().cpu().T
        if last.bias is not None:
            linear += last.bias[rows].cpu()
        if not torch.allclose(logits, linear, rtol=1e-3, atol=1e-2):
            raise InputError(
                f"{type(self._network.model).__name__} rescales its logits after the last layer, "
                'so model.tune cannot be "head"'
            )
