"""Per-row gradients, held as factors or built in full, and the DP-SGD release from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dpzv.finetuning.gradients.ghost import Dense, Factored, Outer, Term, cross_terms, own_terms
from dpzv.finetuning.gradients.tape import Tape
from dpzv.privacy.mechanisms import GaussianMechanism


class Part(NamedTuple):
    """Weights whose gradient is clipped to a norm of its own, before the whole row's is."""

    weights: Sequence[Tensor]
    clip: float


class GhostRows:
    """Keeps the factors, and builds a weight's per-row gradients only where those are smaller.

    Any `parts` must hold each weight once.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], losses: Tensor, parts: Sequence[Part] = ()
    ) -> None:
        self._weights = weights
        self._losses = losses.detach()
        self._terms: dict[str, list[Term]] = defaultdict(list)
        self._parts = parts
        self._part_of = {id(w): index for index, part in enumerate(parts) for w in part.weights}
        self._part_scales = losses.new_ones(len(parts) or 1, len(losses), dtype=torch.float64)

    def keep(self, name: str, term: Term) -> None:
        self._terms[name].append(term)

    def norms(self) -> Tensor:
        """[rows] float64, and NaN for a row whose loss is not finite."""
        squares = self._part_scales * 0 * self._losses.double()
        for name, terms in self._terms.items():
            uses = [term for term in terms if not isinstance(term, Dense)]
            if len(uses) == len(terms) and not self._is_small(name, uses):
                squares[self._part(name)] += self._squared_norms(uses).to(squares.device)
            else:
                terms[:] = [built := self._built(name, terms)]
                squares[self._part(name)] += built.squared_norms().to(squares.device)
        for index, part in enumerate(self._parts):
            self._part_scales[index] = part.clip / squares[index].sqrt().clamp(min=part.clip)
        return (squares * self._part_scales.square()).sum(0).sqrt()

    def add_to(self, totals: Iterable[Tensor], scales: Tensor) -> Iterator[Tensor]:
        by_part = (scales * self._part_scales).nan_to_num_(0.0)
        for name, total in zip(self._weights, totals, strict=True):
            terms = self._terms.pop(name, [])
            while terms:
                terms.pop().add_to(total, by_part[self._part(name)].to(total.device))
            yield total

    def _part(self, name: str) -> int:
        return self._part_of[id(self._weights[name])] if self._parts else 0

    def _squared_norms(self, uses: list[Factored]) -> Tensor:
        return own_terms(uses) + cross_terms(uses)

    def _is_small(self, name: str, uses: list[Factored]) -> bool:
        """As a LoRA matrix is, beside a long text's factors. It would be built in float64."""
        factors = sum(
            use.right[0].numel() + (use.left[0].numel() if isinstance(use, Outer) else 0)
            for use in uses
        )
        return 2 * self._weights[name].numel() <= factors

    def _built(self, name: str, terms: list[Term]) -> Dense:
        if len(terms) == 1 and isinstance(terms[0], Dense):
            return terms[0]
        weight = self._weights[name]
        gradients = weight.new_zeros(len(self._losses), *weight.shape, dtype=torch.float64)
        for term in terms:
            term.build(gradients)
        return Dense(gradients)


class BuiltRows(GhostRows):
    """Per-sample clipping: every row's whole gradient, built during the backward pass."""

    def keep(self, name: str, term: Term) -> None:
        weight, terms = self._weights[name], self._terms[name]
        if not terms:
            terms.append(Dense(weight.new_zeros(len(self._losses), *weight.shape)))
        assert isinstance(terms[0], Dense)
        term.build(terms[0].values)


class WithoutCrossTerms:
    """Ghost clipping that adds up each use's own norm, as tools made for untied weights do.

    A row can then pass the clip norm, so no ε holds. `tally` is the count of rows, the count of
    those beyond the clip norm, and the sum and the largest of their true norms in units of it.
    """

    def __init__(self, clip: float) -> None:
        self.tally = torch.zeros(4, dtype=torch.float64)
        self._clip = clip

    def __call__(
        self, weights: Mapping[str, Tensor], losses: Tensor, parts: Sequence[Part] = ()
    ) -> GhostRows:
        return _UncrossedRows(weights, losses, self._count)

    def _count(self, believed: Tensor, true: Tensor) -> None:
        ratios = (true / believed.clamp(min=self._clip))[believed > 0].cpu()  # filler has 0
        if len(ratios):
            counts = len(ratios), (ratios > 1 + 1e-9).sum().item(), ratios.sum().item()
            self.tally[:3] += self.tally.new_tensor(counts)
            self.tally[3] = max(self.tally[3], ratios.max())


class _UncrossedRows(GhostRows):
    def __init__(
        self, weights: Mapping[str, Tensor], losses: Tensor, count: Callable[[Tensor, Tensor], None]
    ) -> None:
        super().__init__(weights, losses)
        self._count = count
        self._ignored = torch.zeros_like(self._part_scales[0])

    def norms(self) -> Tensor:
        believed = super().norms()
        self._count(believed, (believed.square() + self._ignored).clamp(min=0).sqrt())
        return believed

    def _squared_norms(self, uses: list[Factored]) -> Tensor:
        self._ignored += cross_terms(uses).to(self._ignored.device)
        return own_terms(uses)

    def _is_small(self, name: str, uses: list[Factored]) -> bool:
        return len(uses) == 1 and super()._is_small(name, uses)


Form = Callable[[Mapping[str, Tensor], Tensor, Sequence[Part]], GhostRows]


class PrivateGradient:
    """Both named kinds of `clipping`, "ghost" and "per-sample", give the same release."""

    _FORMS: ClassVar[Mapping[str, Form]] = {"ghost": GhostRows, "per-sample": BuiltRows}

    def __init__(
        self,
        model: nn.Module,
        clipping: str | Form,
        mechanism: GaussianMechanism,
        parts: Sequence[Part] = (),
    ) -> None:
        self._model = model
        self._form = self._FORMS[clipping] if isinstance(clipping, str) else clipping
        self._parts = parts
        self._mechanism = mechanism
        self._checked: set[str] = set()  # weights after whose layers rows were seen not to mix

    def release(self, micro_batches: Iterable[Callable[[], Tensor]], divisor: float) -> None:
        """Set each trainable `.grad` to (the sum of the rows' clipped gradients + noise) / divisor.

        Each micro-batch runs the model on distinct rows, at least one, and returns their [rows]
        losses. There may be no micro-batch. `divisor` must be public.
        """
        weights = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._model.zero_grad()
        chunks = (partial(self._gradients, weights, losses_of) for losses_of in micro_batches)
        sums = self._mechanism.gradient_sum(chunks, list(weights.values()))
        for weight, total in zip(weights.values(), sums, strict=True):
            weight.grad = total.div_(divisor).to(weight.dtype)

    def _gradients(
        self, weights: Mapping[str, Tensor], losses_of: Callable[[], Tensor]
    ) -> GhostRows:
        tape = Tape(self._model, weights)
        losses = tape.forward(losses_of)
        if len(losses) > 1 and not tape.used <= self._checked:
            tape.check_rows(losses)
            self._checked |= tape.used
        rows = self._form(weights, losses, self._parts)
        tape.backward(losses, rows.keep)
        return rows
