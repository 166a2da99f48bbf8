"""The open protocol's two canary games: against its replies, and against its private head."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.canaries import Game, side_targets
from dpzv.audits.runner import OpenRun
from dpzv.models.custom import user_errors
from dpzv.models.heads import row_gradients
from dpzv.models.task import Loss
from dpzv.privacy.clipping import Factors
from dpzv.privacy.mechanisms import GaussianMechanism, keep_probability
from dpzv.privacy.schedule import fingerprint
from dpzv.transport.messages import FILL, STEP, Message
from dpzv.vertical.open.cache import BOUND
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Method, Upload
from dpzv.vertical.spec import HEAD

_FEWEST_CANARIES, _AMPLE_CANARIES, _MOST_CANARIES = 50, 500, 10_000
_LARGEST_SHARE = 0.8  # of the training rows; the rest teach the head
# Canaries that share a sum blur each other. With this many sums each, hardly a guess is lost.
_SUMS_PER_CANARY = 8
_OVERSHOOT = 1e4  # a canary's difference, in clip norms

# More would drown each other in the few sums that a head releases.
_HEAD_CANARIES, _CANARIES_IN_A_SCALAR = 1000, 200
_AMPLITUDE = 15.0  # of an embedding, so that a gradient is far beyond the clip
_NEWTON_STEPS = 3


class ReplyGame(Game):
    """The auditor plays every client, and speaks only the protocol.

    Canaries are embedded at 0. The other rows, at −1 or +1 by their known labels, teach the head
    a slope there, so that a canary's gradient has one sign for heads and the other for tails. If
    the method takes differences, each canary gets one direction, far beyond the clip, and all
    else is zero.
    """

    @classmethod
    def obstacle(cls, run: OpenRun) -> str | None:
        terms = run.spec.terms
        return None if terms.plan.schedule.steps else f'method "{terms.method}" sends no replies'

    @classmethod
    def default_canaries(cls, run: OpenRun) -> int:
        terms, offers = run.spec.terms, run.spec.offers
        most = min(_MOST_CANARIES, int(_LARGEST_SHARE * terms.counts.train))
        if terms.method_for(*next(iter(offers.items()))).replies_by_row:
            return most
        sums = terms.plan.schedule.steps * len(offers) * terms.directions
        # Where sums are few, some blur costs less than having too few canaries to choose from.
        return min(
            most, max(sums // _SUMS_PER_CANARY, min(sums // 2, _AMPLE_CANARIES), _FEWEST_CANARIES)
        )

    @classmethod
    def other_sides(cls, count: int) -> NDArray[np.bool_]:
        return (np.arange(count) % 2).astype(bool)

    def __init__(self, run: OpenRun, canaries: int) -> None:
        run.agree_plan()
        spec = run.spec
        self._scores = torch.zeros(canaries, dtype=torch.float64)
        self._run, self._plan = run, spec.terms.plan
        self._methods = {n: spec.terms.method_for(n, offer) for n, offer in spec.offers.items()}
        self._random = torch.Generator().manual_seed(self._plan.schedule.seed)
        self._device = run.server_side.cache.values.device
        epsilon, task = self._plan.label_epsilon, spec.task
        keep = 1.0 if epsilon is None else keep_probability(epsilon, task.outputs)
        self._head = row_gradients(run.server_side.head, Loss(task, self._device, keep))
        # Four kinds of row: a canary under tails and under heads, and the two kinds of other.
        self._places = torch.tensor([0.0, 0.0, -1.0, 1.0])
        inputs = self._places[:, None].repeat(1, spec.head_width)
        inputs[:, : spec.own_features] = 0
        self._inputs = inputs.to(self._device)
        self._targets = side_targets(task, self._device).repeat(2)
        others = torch.from_numpy(2 + self.other_sides(self._plan.schedule.rows - canaries))
        self._kinds = torch.cat([others.new_zeros(canaries), others])
        self._latest: tuple[int, Tensor] | None = None

    def play(self) -> Tensor:
        for name in self._methods:
            embeddings = self._embeddings(name, self._kinds)
            self._run.handle(name, Message(FILL, tensors={"embeddings": embeddings}))
        for step in range(self._plan.schedule.steps):
            self._step(step)
        return self._scores

    def _step(self, step: int) -> None:
        batch = self._plan.schedule.batch(step)
        kinds, fields = self._kinds[batch], {"batch": fingerprint(batch)}
        canaries = torch.from_numpy(batch[batch < len(self._scores)])  # they lead the sorted batch
        waiting = [
            (name, Message(STEP, step, fields, self._upload(name, step, kinds, len(canaries))))
            for name in self._methods
        ]
        for name, request in waiting * 2:  # a synchronous server answers once all have asked
            if self._run.server_side.releases.next_index(name) > step:
                continue
            answer = self._run.handle(name, request)
            if answer is not None and len(canaries):
                evidence = self._weigh(name, request, answer, kinds, len(canaries))
                self._scores.index_add_(0, canaries, evidence.nan_to_num_(0, 0, 0))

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
        gradients = self._gradients()[:, self._run.server_side.cache.columns[name]]
        total, sides = answer.tensors["reply"].flatten().double() * len(kinds), []
        upload = leading_rows(Upload(**request.tensors), count)  # the others' differences are zero
        kinds = kinds[: len(upload.embeddings)]
        for its_kinds in kinds, kinds.clamp(min=1):
            terms = _row_terms(method, request.step, gradients[its_kinds], upload).double()
            sides.append(terms * _clip_scales(terms.norm(dim=1, keepdim=True), noise.clip))
        tails, heads = sides
        swing, middle = (heads[:count] - tails[:count]) / 2, (heads + tails) / 2
        if method.replies_by_row:
            surprise = (total.view_as(middle) - middle)[:count]
            return (swing * surprise).sum(1) / (noise.std**2 + swing.square().mean(1))
        return swing @ (total - middle.sum(0)) / (noise.std**2 + swing.square().sum(0).mean())

    def _gradients(self) -> Tensor:
        """[4, inputs], for each kind of row, under the private head as it now stands."""
        version = self._run.server_side.head_training.step
        if self._latest is None or self._latest[0] != version:
            self._latest = version, self._head.by_inputs(self._inputs, self._targets)[0].cpu()
        return self._latest[1]


class HeadGame(Game):
    """The auditor sees the private head's releases, and no reply.

    The accounting holds whatever the cache contains at each step, so the auditor rewrites the
    canaries' embeddings before every one: large, random, and on the border between the two labels,
    where the gradients for heads and tails are opposite. All other rows sit at 0 with one label,
    and fall silent.
    """

    @classmethod
    def obstacle(cls, run: OpenRun) -> str | None:
        terms = run.spec.terms
        if terms.plan.label_epsilon is not None:
            return (
                f'method "{terms.method}" adds no noise to the head: it sees only the randomised '
                "labels, which the audit of the replies tests"
            )
        if terms.plan.replies.multiplier and not terms.plan.head.multiplier:
            return "head.private is false, so nothing is claimed of the head"
        return None

    @classmethod
    def default_canaries(cls, run: OpenRun) -> int:
        scalar = run.server_side.head_training.estimator is not None
        return min(_CANARIES_IN_A_SCALAR if scalar else _HEAD_CANARIES, run.spec.terms.counts.train)

    def __init__(self, run: OpenRun, canaries: int) -> None:
        run.agree_plan()
        spec, self._server = run.spec, run.server_side
        self._plan, self._own = spec.terms.plan, spec.own_features
        self._head, device = self._server.head, self._server.cache.values.device
        self._loss = Loss(spec.task, device)
        self._gradients = row_gradients(self._head, self._loss)
        self._sides = side_targets(spec.task, device)
        seed = self._plan.schedule.seed
        self._random = torch.Generator().manual_seed(seed)
        self._estimator = method_class(spec.terms.method).head_estimator(self._head, seed)
        self._scores = torch.zeros(canaries, dtype=torch.float64, device=device)

    def play(self) -> Tensor:
        for step in range(self._plan.head_steps):
            self._step(step)
        return self._scores.cpu()

    def _step(self, step: int) -> None:
        server, plan = self._server, self._plan
        inputs = self._on_the_border()
        for name, columns in server.cache.columns.items():
            server.cache.store(name, 0, inputs[:, columns])
        tails, heads = (self._clipped(step, inputs, side) for side in self._sides)
        other = self._clipped(step, torch.zeros_like(inputs[:1]), self._sides[1])
        others, rate = plan.schedule.rows - len(inputs), plan.head_sample_rate
        expected = rate * ((_total(tails) + _total(heads)) / 2 + others * _total(other))
        # Unknown coins and the unseen sample add to the mechanism's own noise.
        spread = (_squares(tails).sum() + _squares(heads).sum()) / 2
        spread += others * (1 - rate) * _squares(other).sum()
        variance = plan.head.std**2 + rate * spread / len(expected)

        server.head_training.train_until(step + 1, server.cache.values, server.targets)
        released = server.releases.recall(HEAD, step)
        assert released is not None
        surprise = released.to(inputs.device) - expected
        evidence = (_along(heads, surprise) - _along(tails, surprise)) / variance
        self._scores += evidence.nan_to_num_(0, 0, 0)

    def _on_the_border(self) -> Tensor:
        """[canaries, inputs], where the head is undecided between tails and heads."""
        shape = len(self._scores), self._server.cache.values.shape[1]
        inputs = torch.randn(shape, generator=self._random).to(self._scores.device) * _AMPLITUDE
        inputs[:, : self._own] = 0
        for _ in range(_NEWTON_STEPS):
            with torch.enable_grad():
                outputs = self._head(inputs.requires_grad_())
                lean = outputs[:, 0] - outputs[:, 1] if outputs.shape[1] > 1 else outputs[:, 0]
                (slope,) = torch.autograd.grad(lean.sum(), inputs, materialize_grads=True)
            slope[:, : self._own] = 0
            move = slope * (lean.detach() / slope.square().sum(1))[:, None]
            inputs = (inputs.detach() - move.nan_to_num_(0, 0, 0)).clamp_(-BOUND, BOUND)
        return inputs

    def _clipped(self, step: int, inputs: Tensor, side: Tensor) -> list[Factors]:
        """Each row's share of the release if it is sampled, as factors of outer products."""
        targets = side.expand(len(inputs))
        ones = torch.ones(len(inputs), dtype=torch.bool, device=inputs.device)
        if self._estimator is None:
            chunks = zip(*self._gradients.by_weights(inputs, targets, ones), strict=True)
            joined = (map(torch.cat, zip(*parts, strict=True)) for parts in chunks)
            layers = [(left.float(), right) for left, right in joined]
        else:
            outputs, differences = self._estimator.probe(step, inputs)
            slopes = (differences[:, 0] * self._loss.gradient(outputs, targets)).sum(1)
            layers = [(ones[:, None].float(), slopes[:, None])]
        scales = _clip_scales(_squares(layers).sqrt(), self._plan.head.clip)
        return [(left * scales[:, None], right) for left, right in layers]


def _total(layers: list[Factors]) -> Tensor:
    """[weights]: the sum over rows."""
    return torch.cat([(left.T @ right).flatten() for left, right in layers])


def _along(layers: list[Factors], vector: Tensor) -> Tensor:
    """[rows]: each row's inner product with `vector` [weights]."""
    parts = vector.split([left.shape[1] * right.shape[1] for left, right in layers])
    products = [
        (left @ part.view(left.shape[1], right.shape[1]) * right).sum(1)
        for (left, right), part in zip(layers, parts, strict=True)
    ]
    return torch.stack(products).sum(0)


def _squares(layers: list[Factors]) -> Tensor:
    """[rows]: each row's squared norm."""
    parts = [left.square().sum(1) * right.square().sum(1) for left, right in layers]
    return torch.stack(parts).sum(0)


def _clip_scales(norms: Tensor, clip: float | None) -> Tensor:
    """What the plan says that clipping does. The auditor must not rely on the code under test."""
    return torch.ones_like(norms) if clip is None else clip / norms.clamp(min=clip)


# What a client can work out about a reply, since a method's arithmetic is public.


class _RecordingMechanism(GaussianMechanism):
    """Releases nothing. It keeps the rows that a method would have had clipped and noised."""

    def __init__(self) -> None:
        self.rows = torch.empty(0)

    def sum(self, rows: Tensor) -> Tensor:
        self.rows = rows
        return rows[0]

    each_row = sum

    def outer_sum(self, chunks: Iterable[Sequence[Factors]]) -> Tensor:
        (layers,) = chunks
        products = [(left[:, :, None] * right[:, None]).flatten(1) for left, right in layers]
        return self.sum(torch.cat(products, dim=1))


def _row_terms(method: Method, step: int, gradients: Tensor, upload: Upload) -> Tensor:
    """[rows, n]: each row's term of the reply before clipping, if these were its gradients."""
    recorder = _RecordingMechanism()
    method.answer(step, gradients, upload, recorder)
    return recorder.rows


def leading_rows(upload: Upload, count: int) -> Upload:
    """Enough for the first `count` rows' terms. Without differences, they need the whole batch."""
    embeddings, differences = upload
    return upload if differences is None else Upload(embeddings[:count], differences[:count])


def gradient_estimates(method: Method, step: int, upload: Upload, reply: Tensor) -> Tensor:
    """[rows, width]: what a reply says of each row's gradient, by the transpose of `_row_terms`."""
    rows = len(upload.embeddings)
    if method.replies_by_row:
        return reply.reshape(rows, -1)
    gradients = torch.zeros(rows, method.link.width, requires_grad=True)
    problem = "the audit of labels needs an `answer` that autograd can follow, and it cannot"
    with torch.enable_grad(), user_errors(problem):
        agreement = (_row_terms(method, step, gradients, upload) @ reply).sum()
        return torch.autograd.grad(agreement, gradients)[0]
