"""A run of the real server and clients, which an auditor watches or joins."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpzv.runs.progress import Progress
from dpzv.transport.memory import exchange
from dpzv.transport.messages import FILL, HOLDOUT, OFFER, STEP, Conversation, Message
from dpzv.vertical.open.client import Client
from dpzv.vertical.open.server import Trainer
from dpzv.vertical.open.spec import ServerSpec
from dpzv.vertical.planning import Aligned
from dpzv.vertical.server import ServerRun

Watcher = Callable[[str, Message, Message], None]  # a client, its request and the answer

_MADE_UP = "made up by an audit"


class StagedRun:
    """Stands between the real server and whoever talks to it."""

    def __init__(
        self,
        run: ServerRun,
        clients: list[Client],
        made_up: NDArray[Any] | None,
        report: Callable[[Progress], None],
    ) -> None:
        self.clients = {client.name: client for client in clients}
        self.limit = run.limit
        self._run = run
        self._made_up = made_up
        self._report = report
        self._watch: Watcher | None = None

    @property
    def setup(self) -> ServerSpec:
        assert self._run.server.setup is not None
        return self._run.server.setup

    @property
    def aligned(self) -> Aligned:
        assert self._run.server.aligned is not None
        return self._run.server.aligned

    @property
    def trainer(self) -> Trainer:
        assert self._run.server.trainer is not None
        return self._run.server.trainer

    def enrol(self) -> None:
        """The real clients join and settle the plan, and stop before their first upload."""
        exchange(self, [_Enrolling(client) for client in self.clients.values()], self._run.traffic)

    def train(self, watch: Watcher) -> None:
        """The real clients go all the way."""
        self._watch = watch
        exchange(self, list(self.clients.values()), self._run.traffic)

    def handle(self, client: str, message: Message) -> Message | None:
        if message.kind == OFFER and self._made_up is not None and self.aligned.digest != _MADE_UP:
            self._replace_table(self._made_up)
        answer = self._run.handle(client, message)
        if answer is not None and self._watch is not None:
            self._watch(client, message, answer)
        if answer is not None and message.kind == STEP:
            plan = self.trainer.plan
            spent = plan.epsilon if self._made_up is None else 0.0
            self._report(Progress("auditing", message.step, plan.schedule.steps, spent))
        return answer

    def _replace_table(self, labels: NDArray[Any]) -> None:
        """The digest matches no real table, so a folder left by a crash cannot be resumed."""
        real = self.aligned
        self._run.server.aligned = dataclasses.replace(
            real,
            labels=np.resize(labels, real.labels.shape).astype(real.labels.dtype),
            features=np.zeros_like(real.features),
            digest=_MADE_UP,
        )


class _Enrolling:
    def __init__(self, client: Client) -> None:
        self.name, self.limit = client.name, client.limit
        self._client = client

    def converse(self) -> Conversation:
        conversation = self._client.converse()
        request = next(conversation)
        while request.kind not in (FILL, HOLDOUT):
            request = conversation.send((yield request))
