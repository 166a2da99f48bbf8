"""The sealed protocol's canary games: against randomised labels, encrypted sums and the head."""

from collections.abc import Generator
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.canaries import Game, side_targets
from dpzv.audits.runner import SealedRun
from dpzv.privacy.randomness import SecretRandom
from dpzv.transport.messages import LABELS, SCORES, SUMS, TARGETS, Message
from dpzv.vertical.sealed.packing import TARGET_SCALE
from dpzv.vertical.sealed.queries import quantise_queries
from dpzv.vertical.sealed.spec import SumsHeader
from dpzv.vertical.sealed.sums import EncryptedTargets, unmask
from dpzv.vertical.sealed.targets import integer_targets

_Value = TypeVar("_Value")

_MOST_CANARIES = 10_000
_GUESSED_SHARE = 0.8  # of the canaries whose randomised label is expected to name a side
_CANARIES_IN_A_SUM = 2  # more would blur each other where the noise is small
_OVERSHOOT = 1e4  # a canary's query, in clip norms


class RandomisedLabelGame(Game):
    """The auditor plays every client, and guesses that each label is what the server says.

    It asks twice as each client, so a server that drew the labels anew would give more away.
    """

    @classmethod
    def obstacle(cls, run: SealedRun) -> str | None:
        return None

    @classmethod
    def default_canaries(cls, run: SealedRun) -> int:
        return min(_MOST_CANARIES, run.spec.terms.counts.train)

    @classmethod
    def default_guesses(cls, run: SealedRun, canaries: int) -> int:
        """All labels that name a side are equally sure, and one of any other class says nothing."""
        terms = run.spec.terms
        naming_a_side = terms.keep + (1 - terms.keep) / (terms.label_classes - 1)
        return max(round(_GUESSED_SHARE * naming_a_side * canaries), 1)

    def __init__(self, run: SealedRun, canaries: int) -> None:
        run.agree_plan()
        self._run, self._canaries = run, canaries

    def play(self) -> Tensor:
        scores = torch.zeros(self._canaries)
        for name in [*self._run.clients] * 2:
            labels = _ask(self._run, name, Message(LABELS)).tensors["labels"][: self._canaries]
            scores += (labels == 1).float() - (labels == 0).float()
        return scores


class _SumsGame(Game):
    """In each release every canary has one sum, with a random sign. Other rows' queries are 0."""

    @classmethod
    def default_canaries(cls, run: SealedRun) -> int:
        terms = run.spec.terms
        return min(_CANARIES_IN_A_SUM * terms.most_sums, terms.counts.train)

    def __init__(self, run: SealedRun, canaries: int) -> None:
        run.agree_plan()
        self._run, self._terms, self._server = run, run.spec.terms, run.server_side
        self._sides = side_targets(run.spec.task, torch.device("cpu"))
        self._sums = min(self._terms.most_sums, canaries)
        self._random = torch.Generator().manual_seed(0)
        self._scores = torch.zeros(canaries, dtype=torch.float64)

    def _draw_queries(self) -> Tensor:
        """[canaries, sums], with rows of norm 1."""
        count = len(self._scores)
        places = torch.randperm(count, generator=self._random) % self._sums
        signs = torch.randint(2, (count,), generator=self._random) * 2.0 - 1
        queries = torch.zeros(count, self._sums, dtype=torch.float64)
        return queries.index_put_((torch.arange(count), places), signs.double())

    def _weigh(self, queries: Tensor, released: Tensor, sides: Tensor, std: float) -> None:
        """Add half the log-likelihood ratio of heads, with other canaries taken as noise.

        `released` is [sums, columns], and `sides` [2, columns] are the integer targets of a canary
        under tails and under heads.
        """
        tails, heads = sides.double() / TARGET_SCALE
        swing, middle = (heads - tails) / 2, (heads + tails) / 2
        surprise = (released - queries.sum(0)[:, None] * middle) @ swing
        variance = std**2 + swing.square().sum() * len(queries) / self._sums
        self._scores += queries @ surprise / variance


class EncryptedSumsGame(_SumsGame):
    """The auditor plays every client. It follows the protocol, but chooses its own queries.

    They are far beyond the norm of 1, and pass through the client's own clipping and encryption.
    Every score that it uploads is 0, so the head predicts the same for all rows.
    """

    @classmethod
    def obstacle(cls, run: SealedRun) -> str | None:
        return None

    def play(self) -> Tensor:
        run, terms = self._run, self._terms
        codes = torch.zeros(terms.counts.total, terms.scores, dtype=torch.int32)
        for round_ in range(terms.rounds):
            for name in run.clients:
                queries = self._draw_queries()
                released = self._ask_sums(name, round_, _OVERSHOOT * queries)
                std = terms.sum_noise[round_].std
                self._weigh(queries, released, self._side_residuals(round_), std)
                _ask(run, name, Message(SCORES, round_, tensors=terms.pack(codes)))
        return self._scores

    def _ask_sums(self, name: str, round_: int, queries: Tensor) -> Tensor:
        run, layout = self._run, self._terms.layout(round_, self._sums)
        clipped = quantise_queries(queries.numpy())

        def rows(block: slice) -> NDArray[np.int16]:
            own = clipped[block]
            return np.pad(own, ((0, block.stop - block.start - len(own)), (0, 0)))

        answer = _ask(run, name, Message(TARGETS, round_, SumsHeader(sums=self._sums).model_dump()))
        header = answer.parse(SumsHeader)
        key, words = (answer.tensors[part].numpy() for part in ("key", "targets"))
        targets = EncryptedTargets(layout, self._terms.run, header.key, key, words)
        masks = SecretRandom(run.config.privacy.insecure_noise_seed, f"{name} {round_}")
        request = _returned(targets.request(rows, masks))
        tensors = {"request": torch.from_numpy(request.words)}
        answer = _ask(run, name, Message(SUMS, round_, header.model_dump(), tensors))
        return torch.from_numpy(unmask(answer.tensors["answer"].numpy(), request.masks))

    def _side_residuals(self, round_: int) -> Tensor:
        """[2, columns]. The private head is itself released, so the auditor may use it."""
        spec = self._run.spec
        if not round_:
            return integer_targets(spec.task, self._sides)
        codes = torch.zeros(2, round_ * self._terms.scores, dtype=torch.int32)
        inputs = spec.head_inputs(
            torch.zeros(2, spec.own_features), dict.fromkeys(spec.offers, codes)
        )
        return self._server.head.targets(inputs, self._sides)


class HeadSumsGame(_SumsGame):
    """The auditor chooses the queries of the private head's releases, and sees their noisy sums.

    That is more than a client can do, and within the accounting, which holds for any queries whose
    rows have a norm of at most 1.
    """

    @classmethod
    def obstacle(cls, run: SealedRun) -> str | None:
        if run.spec.terms.labels == "encrypted":
            return None
        return "the head sees only the randomised labels, which the audit of the replies tests"

    def play(self) -> Tensor:
        task, server = self._run.spec.task, self._server
        targets = integer_targets(task, server.targets[: len(self._scores)]).double()
        for round_, noise in enumerate(self._terms.head_noise):
            queries = self._draw_queries()
            released = server.head_release(round_)(queries.T @ targets / TARGET_SCALE)
            assert released is not None
            self._weigh(queries, released, integer_targets(task, self._sides), noise.std)
        return self._scores


def _ask(run: SealedRun, client: str, request: Message) -> Message:
    """The auditor takes its clients' turns in order, so the server never has it wait."""
    answer = run.handle(client, request)
    assert answer is not None
    return answer


def _returned(work: Generator[float, None, _Value]) -> _Value:
    try:
        while True:
            next(work)
    except StopIteration as done:
        value: _Value = done.value
        return value
