"""The server while it trains. `Trainer._step` is the one place where replies are made."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpzv.errors import RunError
from dpzv.models.task import Loss
from dpzv.privacy.mechanisms import GaussianMechanism, keep_probability, randomised_labels
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.privacy.schedule import fingerprint
from dpzv.runs.usage import Usage
from dpzv.transport.messages import EVALUATE, FILL, FINAL, HOLDOUT, STEP, Message, ProtocolError
from dpzv.vertical.open.cache import Cache
from dpzv.vertical.open.head import HeadTraining
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.spec import LABELS, OpenPlan, ServerSpec

# The shares of the head's steps taken before the first reply, and after the last upload.
_HEAD_BEFORE, _HEAD_AFTER = 0.05, 0.3


def head_steps_due(plan: OpenPlan, client_steps: float) -> int:
    share = _HEAD_BEFORE + (1 - _HEAD_BEFORE - _HEAD_AFTER) * client_steps / plan.schedule.steps
    return int(share * plan.head_steps)


@dataclass
class ClientState:
    """Where one client stands."""

    filled: bool = False
    arrived: int = 0  # steps whose upload has reached the cache
    evaluated: int = -1  # the step of its latest held-out upload
    usage: dict[str, Any] | None = None  # set by its last upload
    lost: bool = False
    staleness: Counter[int] = field(default_factory=Counter)

    @property
    def finished(self) -> bool:
        return self.usage is not None


class Trainer:
    """`own` [rows, features] and `targets` [rows] are on the server's device, in split order.

    `observe` gets metrics as keyword arguments. They depend on labels, so they stay here.
    """

    def __init__(
        self,
        setup: ServerSpec,
        own: Tensor,
        targets: Tensor,
        head: nn.Module,
        releases: Releases,
        random: SecretRandom,
        max_staleness: float,
        observe: Callable[..., None],
    ) -> None:
        self.terms = terms = setup.terms
        self.plan = plan = terms.plan
        self.head = head
        self.releases = releases
        self.seats = {name: ClientState() for name in plan.clients}
        self.cache = Cache(own, {name: offer.width for name, offer in setup.offers.items()})
        self._methods = {
            name: terms.method_for(name, offer) for name, offer in setup.offers.items()
        }
        self._mechanism = GaussianMechanism(plan.replies, random)
        self._observe = observe
        method = method_class(terms.method)
        self._synchronous = method.synchronous
        self.max_staleness = 0 if method.synchronous else max_staleness
        self.targets, keep = targets[: terms.counts.train], 1.0
        if plan.label_epsilon is not None:
            keep = keep_probability(plan.label_epsilon, setup.task.outputs)
            self.targets = self._randomised(plan.label_epsilon, setup.task.outputs, random)
        self._loss = Loss(setup.task, own.device, keep)
        self.head_training = HeadTraining(
            head, self._loss, plan, setup.head_rate, method.zeroth_order_head, releases, random
        )

    def progress(self) -> list[int]:
        """How many steps each client that is still there has behind it."""
        return [self.releases.next_index(n) for n, seat in self.seats.items() if not seat.lost]

    def entries(self, client: str, kind: str) -> int:
        """The most tensor entries that the plan allows in such a message."""
        method = self._methods[client]
        if kind != STEP:
            return self._span(kind)[1] * method.link.width
        rows = self.plan.schedule.largest_batch
        shape = method.differences_shape(rows)
        return rows * method.link.width + (torch.Size(shape).numel() if shape else 0)

    def handle(self, client: str, message: Message) -> Message | None:
        if message.kind == STEP:
            return self._step(client, message)
        if message.kind not in (FILL, EVALUATE, HOLDOUT, FINAL):
            raise ProtocolError("unknown kind of message")
        return self._store(client, message)

    def finish_head(self) -> None:
        self.head_training.train_until(self.plan.head_steps, self.cache.values, self.targets)

    def _step(self, client: str, message: Message) -> Message | None:
        step, seat, method = message.step, self.seats[client], self._methods[client]
        due = self.releases.next_index(client)
        if step < due:  # a retry: whatever it holds, it gets the logged reply or none
            return _reply(step, self.releases.recall(client, step))
        if step > due or step >= self.plan.schedule.steps or not seat.filled or seat.finished:
            raise ProtocolError(f"step {step} is outside the schedule")
        batch = self.plan.schedule.batch(step)
        if message.fields.get("batch") != fingerprint(batch):
            raise ProtocolError(f"the batch of step {step} is not the one in the schedule")
        embeddings = message.floats("embeddings", (len(batch), method.link.width))
        shape = method.differences_shape(len(batch))
        differences = None if shape is None else message.floats("differences", shape)
        staleness = step - min(self.progress())
        if staleness > self.max_staleness or not all(s.filled for s in self.seats.values()):
            return None

        device = self.targets.device
        rows = torch.from_numpy(batch).to(device)
        inputs, finite = self.cache.refresh(client, rows, embeddings)
        seat.arrived = step + 1
        if self._synchronous and not self._all_arrived(step):
            return None
        self._pace_head()
        targets = self.targets.index_select(0, rows)
        gradients, outputs = self.head_training.gradients.by_inputs(inputs, targets)
        gradients = torch.where(finite, gradients[:, self.cache.columns[client]], 0.0)
        slopes = None if differences is None else differences.to(device)
        reply = self.releases.release(
            client, step, lambda: method.answer(step, gradients, slopes, self._mechanism)
        )
        seat.staleness[staleness] += 1
        loss = self._loss.values(outputs, targets).mean()
        self._observe(kind="step", client=client, step=step, staleness=staleness, loss=loss)
        return _reply(step, reply)

    def _store(self, client: str, message: Message) -> Message | None:
        kind, step, seat = message.kind, message.step, self.seats[client]
        steps = self.plan.schedule.steps
        first, rows = self._span(kind)
        embeddings = message.floats("embeddings", (rows, self._methods[client].link.width))
        usage = message.parse(Usage) if kind == FINAL else None
        allowed = {FILL: (0,), EVALUATE: self.terms.evaluations}.get(kind, (steps,))
        early = step > self.releases.next_index(client) or (kind == FINAL and seat.evaluated < step)
        if early or step not in allowed:
            raise ProtocolError(f"a {kind!r} message at step {step} is outside the schedule")
        if seat.finished or (kind == FILL and seat.filled):
            return Message(kind, step)
        if kind == FINAL and self._synchronous and min(self.progress()) < steps:
            return None
        self.cache.store(client, first, embeddings)
        if kind == FILL:
            seat.filled = True
        elif usage is not None:
            seat.filled, seat.usage = True, usage.model_dump()
        else:
            before = self._evaluated()
            seat.evaluated = max(seat.evaluated, step)
            if before < self._evaluated() < steps:
                self._observe(kind="evaluation", step=self._evaluated())
        return Message(kind, step)

    def _span(self, kind: str) -> tuple[int, int]:
        """The first row and the number of rows in an upload of this kind."""
        counts = self.terms.counts
        if kind in (FILL, FINAL):
            return 0, counts.train
        held_out = {EVALUATE: self.terms.evaluated_rows, HOLDOUT: counts.validation + counts.test}
        return counts.train, held_out.get(kind, 0)

    def _evaluated(self) -> int:
        return min(seat.evaluated for seat in self.seats.values() if not seat.lost)

    def _all_arrived(self, step: int) -> bool:
        return all(
            seat.lost or max(seat.arrived, self.releases.next_index(name)) > step
            for name, seat in self.seats.items()
        )

    def _pace_head(self) -> None:
        """The head keeps step with the replies, so when it trains depends on public counts only."""
        progress = self.progress()
        done = min(progress) if self._synchronous else sum(progress) / len(progress)
        end = head_steps_due(self.plan, done)
        self.head_training.train_until(end, self.cache.values, self.targets)

    def _randomised(self, epsilon: float, classes: int, random: SecretRandom) -> Tensor:
        true = self.targets
        labels = self.releases.release(
            LABELS, 0, lambda: randomised_labels(true, classes, epsilon, random)
        )
        if labels is None:
            raise RunError(
                "the randomised labels were lost in a crash, and drawing them again would spend "
                "ε twice. This run cannot go on."
            )
        self.releases.sync()
        return labels.long().to(true.device)


def _reply(step: int, value: Tensor | None) -> Message:
    """No tensor means that a crash lost this step, and the client skips it."""
    return Message(STEP, step, tensors={} if value is None else {"reply": value})
