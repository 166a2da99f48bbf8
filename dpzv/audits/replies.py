"""The game against the replies. The auditor plays every client, and speaks only the protocol.

Canaries are embedded at 0. The other rows, at −1 or +1 by their known labels, teach the head a
slope there, so that a canary's gradient has one sign for heads and the other for tails. Where the
method takes differences, each canary gets one direction, far beyond the clip, and all else is zero.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.canaries import Game, clip_scales, side_targets
from dpzv.audits.shares import row_shares
from dpzv.audits.watching import StagedRun
from dpzv.models.heads import row_gradients
from dpzv.models.task import Loss
from dpzv.privacy.mechanisms import keep_probability
from dpzv.privacy.schedule import fingerprint
from dpzv.transport.messages import FILL, STEP, Message
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.spec import ServerSpec

_FEWEST_CANARIES, _AMPLE_CANARIES, _MOST_CANARIES = 50, 500, 10_000
_LARGEST_SHARE = 0.8  # of the training rows; the rest teach the head
# Canaries that share a sum blur each other. With this many sums each, hardly a guess is lost.
_SUMS_PER_CANARY = 8
_OVERSHOOT = 1e4  # a canary's difference, in clip norms


def _obstacle(setup: ServerSpec) -> str | None:
    if setup.terms.plan.schedule.steps:
        return None
    return f'method "{setup.terms.method}" sends no replies'


def _canaries(setup: ServerSpec) -> int:
    terms, schedule = setup.terms, setup.terms.plan.schedule
    most = min(_MOST_CANARIES, int(_LARGEST_SHARE * schedule.rows))
    if method_class(terms.method).replies_by_row:
        return most
    sums = schedule.steps * len(setup.offers) * terms.directions
    # Where sums are few, some blur costs less than having too few canaries to choose from.
    return min(
        most, max(sums // _SUMS_PER_CANARY, min(sums // 2, _AMPLE_CANARIES), _FEWEST_CANARIES)
    )


def _others(count: int) -> NDArray[np.bool_]:
    return (np.arange(count) % 2).astype(bool)


class _Auditor:
    def __init__(self, run: StagedRun, canaries: int) -> None:
        setup = run.setup
        self.scores = torch.zeros(canaries, dtype=torch.float64)
        self._run, self._plan = run, setup.terms.plan
        self._methods = {n: setup.terms.method_for(n, offer) for n, offer in setup.offers.items()}
        self._random = torch.Generator().manual_seed(self._plan.schedule.seed)
        self._device = run.trainer.cache.values.device
        epsilon, task = self._plan.label_epsilon, setup.task
        keep = 1.0 if epsilon is None else keep_probability(epsilon, task.outputs)
        self._head = row_gradients(run.trainer.head, Loss(task, self._device, keep))
        # Four kinds of row: a canary under tails and under heads, and the two kinds of other.
        self._places = torch.tensor([0.0, 0.0, -1.0, 1.0])
        inputs = self._places[:, None].repeat(1, setup.head_inputs)
        inputs[:, : setup.own_features] = 0
        self._inputs = inputs.to(self._device)
        self._targets = side_targets(task, self._device).repeat(2)
        others = torch.from_numpy(2 + _others(self._plan.schedule.rows - canaries))
        self._kinds = torch.cat([others.new_zeros(canaries), others])
        self._latest: tuple[int, Tensor] | None = None

    def fill(self) -> None:
        for name in self._methods:
            embeddings = self._embeddings(name, self._kinds)
            self._run.handle(name, Message(FILL, tensors={"embeddings": embeddings}))

    def step(self, step: int) -> None:
        batch = self._plan.schedule.batch(step)
        kinds, fields = self._kinds[batch], {"batch": fingerprint(batch)}
        canaries = torch.from_numpy(batch[batch < len(self.scores)])  # they lead the sorted batch
        waiting = [
            (name, Message(STEP, step, fields, self._upload(name, step, kinds, len(canaries))))
            for name in self._methods
        ]
        for name, request in waiting * 2:  # a synchronous server answers once all have asked
            if self._run.trainer.releases.next_index(name) > step:
                continue
            answer = self._run.handle(name, request)
            if answer is not None and len(canaries):
                evidence = self._weigh(name, request, answer, kinds, len(canaries))
                self.scores.index_add_(0, canaries, evidence.nan_to_num_(0, 0, 0))

    def _embeddings(self, name: str, kinds: Tensor) -> Tensor:
        return self._places[kinds, None].expand(-1, self._methods[name].link.width)

    def _upload(self, name: str, step: int, kinds: Tensor, count: int) -> dict[str, Tensor]:
        tensors = {"embeddings": self._embeddings(name, kinds)}
        shape = self._methods[name].differences_shape(len(kinds))
        if shape is None:
            return tensors
        # Fresh signs and partners at each step let canaries that share a direction average out.
        signs = torch.randint(2, (count, 1), generator=self._random) * 2 - 1
        directions = torch.randperm(max(count, shape[1]), generator=self._random)[:count] % shape[1]
        differences = torch.zeros(*shape[:2], math.prod(shape[2:]))
        differences[torch.arange(count), directions] = (
            signs * _OVERSHOOT * (self._plan.replies.clip or 1.0)
        )
        return tensors | {"differences": differences.view(shape)}

    def _weigh(
        self, name: str, request: Message, answer: Message, kinds: Tensor, count: int
    ) -> Tensor:
        """[count]: half the log-likelihood ratio of heads, with other canaries taken as noise."""
        method, noise = self._methods[name], self._plan.replies
        gradients = self._gradients()[:, self._run.trainer.cache.columns[name]]
        sides = []
        for its_kinds in kinds, kinds.clamp(min=1):
            differences = request.tensors.get("differences")
            terms = row_shares(method, request.step, gradients[its_kinds], differences).double()
            sides.append(terms * clip_scales(terms.norm(dim=1, keepdim=True), noise.clip))
        tails, heads = sides
        swing, middle = (heads[:count] - tails[:count]) / 2, (heads + tails) / 2
        total = answer.tensors["reply"].double() * len(kinds)
        if method.replies_by_row:
            surprise = (total.view_as(middle) - middle)[:count]
            return (swing * surprise).sum(1) / (noise.std**2 + swing.square().mean(1))
        return swing @ (total - middle.sum(0)) / (noise.std**2 + swing.square().sum(0).mean())

    def _gradients(self) -> Tensor:
        """[4, inputs], for each kind of row, under the private head as it now stands."""
        version = self._run.trainer.head_training.step
        if self._latest is None or self._latest[0] != version:
            self._latest = version, self._head.by_inputs(self._inputs, self._targets)[0].cpu()
        return self._latest[1]


def _play(run: StagedRun, canaries: int) -> Tensor:
    auditor = _Auditor(run, canaries)
    auditor.fill()
    for step in range(run.setup.terms.plan.schedule.steps):
        auditor.step(step)
    return auditor.scores


GAME = Game(_obstacle, _canaries, _others, _play)
