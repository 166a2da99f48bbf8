"""The arithmetic of a run as one plain loop: no messages, codec, ledger, checks or logs."""

import time
from pathlib import Path

import torch

from dpzv.config import Config
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.transport.memory import exchange
from dpzv.transport.messages import FILL, HOLDOUT, Message, Service
from dpzv.vertical.in_memory import open_parties
from dpzv.vertical.open.client import Training
from dpzv.vertical.open.server import Trainer, head_steps_due


class _Ready(Exception):
    pass


class _UntilTraining:
    def __init__(self, service: Service, clients: int) -> None:
        self.limit, self._service, self._clients = service.limit, service, clients
        self._ready: set[str] = set()

    def handle(self, client: str, message: Message) -> Message | None:
        if message.kind not in (FILL, HOLDOUT):
            return self._service.handle(client, message)
        self._ready.add(client)
        if len(self._ready) == self._clients:
            raise _Ready
        return None


def untrained_parties(config: Config, out: Path) -> tuple[Trainer, dict[str, Training]]:
    """The server's and the clients' state once the plan is frozen, with nothing released yet."""
    with open_parties(config, out) as (run, clients):
        try:
            exchange(_UntilTraining(run, len(clients)), clients, run.traffic)
        except _Ready:
            assert run.server.trainer is not None
            return run.server.trainer, {c.name: c.training for c in clients if c.training}
    raise AssertionError("a run always begins with an upload")


def plain_loop_seconds(trainer: Trainer, clients: dict[str, Training]) -> float:
    """It calls the kernels that a run calls, so a run's extra time is its overhead alone."""
    plan, cache, head = trainer.plan, trainer.cache, trainer.head_training
    mechanism, targets = GaussianMechanism(plan.replies, SecretRandom()), trainer.targets

    def refresh() -> None:
        for name, client in clients.items():
            cache.values[:, cache.columns[name]] = apply_in_chunks(client.encoder, client.features)

    def train_head(end: int) -> None:
        while head.step < end:
            head.advance(head.noisy_sum(cache.values, targets).float())

    started = time.perf_counter()
    refresh()
    for step in range(plan.schedule.steps):
        rows = torch.from_numpy(plan.schedule.batch(step)).to(targets.device)
        for turn, (name, client) in enumerate(clients.items()):
            inputs, columns = client.inputs(), cache.columns[name]
            embeddings, differences = client.learner.upload(step, inputs)
            block = cache.values.index_select(0, rows)
            block[:, columns] = embeddings
            cache.values.index_copy_(0, rows, block)
            train_head(head_steps_due(plan, step + turn / len(clients)))
            gradients = head.gradients.by_inputs(block, targets[rows])[0][:, columns]
            reply = client.method.answer(step, gradients, differences, mechanism)
            client.advance(inputs, reply.float().flatten())
    refresh()
    train_head(plan.head_steps)
    cache.values.sum().item()  # waits for a GPU
    return time.perf_counter() - started
