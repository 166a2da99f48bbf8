"""The server of the open protocol. `OpenServer._step` is the one place where replies are made."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dpzv.config import SERVER, Config
from dpzv.errors import RunError
from dpzv.models.custom import ModuleSource
from dpzv.models.task import Loss
from dpzv.privacy.mechanisms import GaussianMechanism, keep_probability, randomised_labels
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.privacy.schedule import fingerprint
from dpzv.runs import results
from dpzv.runs.directory import PartyFiles
from dpzv.runs.process import keep_freed_memory
from dpzv.runs.progress import Progress
from dpzv.runs.usage import Usage, party_device
from dpzv.transport.messages import EVALUATE, FILL, FINAL, HOLDOUT, STEP, Message, ProtocolError
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.open import hyperparameters
from dpzv.vertical.open.cache import Cache
from dpzv.vertical.open.encoder import load_weights
from dpzv.vertical.open.head import HeadTraining, build_head, head_steps_due
from dpzv.vertical.open.methods import load_method, method_class
from dpzv.vertical.open.methods.base import Upload
from dpzv.vertical.open.spec import OpenServerSpec
from dpzv.vertical.protocol import HEAD_FILE, ClientState, ServerSide
from dpzv.vertical.spec import HEAD, LABELS, AlignedRows


@dataclass
class OpenClientState(ClientState):
    filled: bool = False  # the cache has all its training rows
    arrived: int = 0  # steps whose upload has reached the cache
    evaluated: int = -1  # the step of its latest held-out upload
    staleness: Counter[int] = field(default_factory=Counter)


class OpenServer(ServerSide):
    spec_type = OpenServerSpec
    read_offer = staticmethod(hyperparameters.read_offer)
    derive_plan = staticmethod(hyperparameters.derive_plan)
    new_head = staticmethod(build_head)

    clients: dict[str, OpenClientState]

    @staticmethod
    def require_support(config: Config) -> None:
        load_method(config.method)

    @staticmethod
    def device(config: Config) -> torch.device:
        return party_device(config, SERVER)

    @staticmethod
    def load_head(
        spec: OpenServerSpec, source: ModuleSource | None, files: PartyFiles
    ) -> nn.Module:
        return load_weights(build_head(spec, source), files, HEAD_FILE)

    def __init__(
        self,
        config: Config,
        spec: OpenServerSpec,
        rows: AlignedRows,
        head: nn.Module,
        releases: Releases,
    ) -> None:
        keep_freed_memory()
        device, random = self.device(config), SecretRandom(config.privacy.insecure_noise_seed)
        self.terms = terms = spec.terms
        self.plan = plan = terms.plan
        self.head = head.to(device)
        self.releases = releases
        self.metrics = []
        self.clients = {name: OpenClientState() for name in plan.clients}
        self.cache = Cache(torch.from_numpy(rows.features).to(device), spec.widths)
        self._methods = {name: terms.method_for(name, offer) for name, offer in spec.offers.items()}
        self._codecs = {n: terms.codec_for(o, config.train.codec) for n, o in spec.offers.items()}
        self._mechanism = GaussianMechanism(plan.replies, random)
        self._pacing = method_class(terms.method).pacing(config.train.max_staleness)
        labels, keep = torch.from_numpy(rows.labels[: terms.counts.train]), 1.0
        self.targets = spec.task.targets(labels).to(device)
        if plan.label_epsilon is not None:
            keep = keep_probability(plan.label_epsilon, spec.task.outputs)
            self.targets = self._randomised(plan.label_epsilon, spec.task.outputs, random)
        self._loss = Loss(spec.task, device, keep)
        self.head_training = HeadTraining(self.head, self._loss, spec, releases, random)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The head is not in it: the log of releases rebuilds the head."""
        states = {name: vars(state) for name, state in self.clients.items()}
        return {"cache": self.cache.values}, {"seats": states}

    def restore(self, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
        self.cache.values.copy_(tensors["cache"])
        for name, state in fields["seats"].items():
            staleness = Counter({int(lag): count for lag, count in state["staleness"].items()})
            self.clients[name] = replace(OpenClientState(**state), arrived=0, staleness=staleness)

    def welcome(self, client: str) -> Welcome:
        state, step = self.clients[client], self.releases.next_index(client)
        return Welcome(matched=True, filled=state.filled, next_step=step, finished=state.finished)

    def limit(self, client: str, kind: str) -> int:
        method = self._methods[client]
        if kind != STEP:
            return self._span(kind)[1] * method.link.width
        return method.upload_entries(self.plan.schedule.largest_batch)

    def handle(self, client: str, message: Message) -> Message | None:
        if message.kind == STEP:
            return self._step(client, message)
        if message.kind not in (FILL, EVALUATE, HOLDOUT, FINAL):
            raise ProtocolError("unknown kind of message")
        return self._store(client, message)

    def can_spare(self, client: str) -> bool:
        return self.clients[client].filled and self.clients[client].evaluated >= 0

    def progress(self) -> Progress:
        done = sum(map(self.releases.next_index, self.clients))
        return Progress("training", done, self.plan.schedule.steps * len(self.clients), None)

    def finish(self) -> None:
        self.head_training.train_until(self.plan.head_steps, self.cache.values, self.targets)

    @property
    def inputs(self) -> Tensor:
        return self.cache.values

    def steps(self, party: str) -> tuple[int, int]:
        stream = HEAD if party == SERVER else party
        lost = self.releases.lost(stream)
        return self.releases.next_index(stream) - lost, lost

    def describe(self) -> dict[str, Any]:
        lags: Counter[int] = sum((state.staleness for state in self.clients.values()), Counter())
        bound = self._pacing.max_staleness
        plan = self.plan.model_dump(exclude={"epsilon", "epsilon_claimed", "clients"})
        return {
            "plan": results.OpenPlan(
                **plan,
                directions=self.terms.directions,
                rate=self.terms.learning_rate,
                shared_directions=self.terms.shared_directions,
            ),
            "staleness": results.Staleness(
                bound=bound if math.isfinite(bound) else None,
                max=max(lags, default=0),
                mean=sum(lag * count for lag, count in lags.items()) / max(lags.total(), 1),
                counts={str(lag): lags[lag] for lag in sorted(lags)},
            ),
        }

    def _step(self, client: str, message: Message) -> Message | None:
        step, state, method = message.step, self.clients[client], self._methods[client]
        due = self.releases.next_index(client)
        if step < due:  # a retry: whatever it holds, it gets the logged reply or none
            return self._reply(client, step, self.releases.recall(client, step))
        if step > due or step >= self.plan.schedule.steps or not state.filled or state.finished:
            raise ProtocolError(f"step {step} is outside the schedule")
        batch = self.plan.schedule.batch(step)
        if message.fields.get("batch") != fingerprint(batch):
            raise ProtocolError(f"the batch of step {step} is not the one in the schedule")
        embeddings = message.floats("embeddings", (len(batch), method.link.width))
        shape = method.differences_shape(len(batch))
        differences = None if shape is None else message.floats("differences", shape)
        answered = self._answered()
        staleness = step - min(answered.values())
        if staleness > self._pacing.max_staleness or not self._all_filled():
            return None

        device = self.targets.device
        rows = torch.from_numpy(batch).to(device)
        inputs, finite = self.cache.refresh(client, rows, embeddings)
        state.arrived = step + 1
        arrived = (max(self.clients[name].arrived, count) for name, count in answered.items())
        if not self._pacing.may_answer(step, arrived):
            return None
        # The head keeps step with the replies, so when it trains depends on public counts only.
        end = head_steps_due(self.plan, self._pacing.clock(answered.values()))
        self.head_training.train_until(end, self.cache.values, self.targets)
        targets = self.targets.index_select(0, rows)
        gradients, outputs = self.head_training.gradients.by_inputs(
            inputs, targets, self.cache.columns[client]
        )
        gradients = torch.where(finite, gradients, 0.0)
        upload = Upload(
            embeddings.to(device), None if differences is None else differences.to(device)
        )
        reply = self.releases.release(
            client, step, lambda: method.answer(step, gradients, upload, self._mechanism)
        )
        state.staleness[staleness] += 1
        loss = self._loss.values(outputs, targets).mean()
        self.metrics.append(
            {"kind": "step", "client": client, "step": step, "staleness": staleness, "loss": loss}
        )
        return self._reply(client, step, reply)

    def _reply(self, client: str, step: int, value: Tensor | None) -> Message:
        """No tensor means that a crash lost this step, and the client skips it."""
        if value is None:
            return Message(STEP, step)
        method, codec = self._methods[client], self._codecs[client]
        value = value.view(codec.reply_shape(method, len(self.plan.schedule.batch(step))))
        return Message(STEP, step, {}, {"reply": value}, codec.reply_precision(method))

    def _store(self, client: str, message: Message) -> Message | None:
        kind, step, state = message.kind, message.step, self.clients[client]
        steps = self.plan.schedule.steps
        first, rows = self._span(kind)
        embeddings = message.floats("embeddings", (rows, self._methods[client].link.width))
        usage = message.parse(Usage) if kind == FINAL else None
        allowed = {FILL: (0,), EVALUATE: self.terms.evaluations}.get(kind, (steps,))
        early = step > self.releases.next_index(client) or (
            kind == FINAL and state.evaluated < step
        )
        if early or step not in allowed:
            raise ProtocolError(f"a {kind!r} message at step {step} is outside the schedule")
        if state.finished or (kind == FILL and state.filled):
            return Message(kind, step)
        if kind == FINAL and not self._pacing.may_answer(steps - 1, self._answered().values()):
            return None
        self.cache.store(client, first, embeddings)
        if kind == FILL:
            state.filled = True
            self.unsaved = self._all_filled()
        elif usage is not None:
            state.filled, state.usage, self.unsaved = True, usage.model_dump(), True
        else:
            before = self._evaluated()
            state.evaluated = max(state.evaluated, step)
            if before < self._evaluated() < steps:
                self.metrics.append({"kind": "evaluation", "step": self._evaluated()})
        return Message(kind, step)

    def _span(self, kind: str) -> tuple[int, int]:
        """The first row and the number of rows in an upload of this kind."""
        counts = self.terms.counts
        if kind in (FILL, FINAL):
            return 0, counts.train
        held_out = {EVALUATE: self.terms.evaluated_rows, HOLDOUT: counts.validation + counts.test}
        return counts.train, held_out.get(kind, 0)

    def _answered(self) -> dict[str, int]:
        """How many steps each client that is still there has behind it."""
        return {
            n: self.releases.next_index(n) for n, state in self.clients.items() if not state.lost
        }

    def _evaluated(self) -> int:
        return min(state.evaluated for state in self.clients.values() if not state.lost)

    def _all_filled(self) -> bool:
        return all(state.filled for state in self.clients.values())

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


SERVER_SIDE = OpenServer
