"""The server with its folder: the ledger, checkpoints, metrics and resuming."""

import dataclasses
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch

from dpzv import storage
from dpzv.config import SERVER, Config
from dpzv.config.loading import to_toml
from dpzv.data.dataset import Labels, PartyDataset
from dpzv.errors import InputError
from dpzv.models import metrics
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy import accounting
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runs.budget import lifetime_account, require_apart, require_room
from dpzv.runs.directory import CHECKPOINT_FILE, CONFIG_FILE, METRICS_FILE, Folder
from dpzv.runs.progress import CheckpointTimer, Progress
from dpzv.runs.usage import party_device
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import BYE, FILL, FINAL, Message
from dpzv.vertical import result
from dpzv.vertical.inputs import InMemoryInputs, open_server
from dpzv.vertical.open.head import build_head
from dpzv.vertical.open.server import ClientState, Trainer
from dpzv.vertical.open.spec import ServerSpec
from dpzv.vertical.planning import Aligned, Alignment, Server, align

log = logging.getLogger("dpzv.server")

_PROGRESS_SECONDS = 0.5
_LIVE_COARSENESS = 10.0  # the running ε is an upper bound that takes milliseconds


class _Begun(NamedTuple):
    setup: ServerSpec
    aligned: Aligned
    trainer: Trainer
    metrics: storage.Lines


def realign(
    dataset: PartyDataset, labels: Labels, record: dict[str, Any], keys: list[str]
) -> Aligned:
    """The server's data as a stored run had it. Any other data is refused."""
    aligned = align(dataset, labels, keys, Alignment.model_validate(record["alignment"]))
    if aligned.digest != record["digest"]:
        raise InputError(
            "the server's data is not what this run began with: its labels, features or IDs "
            "differ. Restore the file, or start a new run."
        )
    return aligned


class ServerRun:
    """Leaving its `with` block, for whatever reason, writes a last checkpoint."""

    def __init__(
        self,
        config: Config,
        folder: Folder,
        supplied: InMemoryInputs,
        local: bool,
        report: Callable[[Progress], None],
    ) -> None:
        self.traffic = Traffic()
        self._config = config
        self._folder = folder
        self._supplied = supplied
        self._report = report
        self._files = ExitStack()
        self._begun: _Begun | None = None
        self._started = self._reported = time.monotonic()
        self._timer = CheckpointTimer()
        stored = folder.stored(config)
        if stored is None:
            require_room(config)
        require_apart(config, folder.out)
        self._device = party_device(config, SERVER)
        self._dataset, self._labels, task = open_server(config, supplied)
        self.server = Server(config, self._dataset, self._labels, task, local, self._begin)
        if stored is not None:
            with self._files:  # a refusal must leave no file locked
                self._resume(*stored)
                self._files = self._files.pop_all()

    def __enter__(self) -> "ServerRun":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._files:
            if failure is not None:
                self._checkpoint()

    def limit(self, client: str, kind: str) -> int:
        return self.server.limit(client, kind)

    def handle(self, client: str, message: Message) -> Message | None:
        answer = self.server.handle(client, message)
        if answer is not None and self._begun is not None and message.kind in (FILL, FINAL, BYE):
            # A client that has made its last upload leaves, so that upload must be on disk first.
            seats = self._begun.trainer.seats
            complete = {FILL: all(s.filled for s in seats.values()), BYE: not self.staying()}
            if complete.get(message.kind, True):
                self._checkpoint()
        return answer

    def staying(self) -> Sequence[str]:
        """The clients that may still need to hear that their work is done."""
        seats = self._begun.trainer.seats if self._begun else {}
        return [name for name, s in seats.items() if not s.lost and name not in self.server.left]

    def tick(self) -> None:
        if self._begun is None:
            return
        if self._timer.due:
            self._checkpoint()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._progress("training")

    def finish(self) -> dict[str, Any]:
        """Once no client is awaited. Nothing from here on reaches a client."""
        assert self._begun is not None
        setup, aligned, trainer, _ = self._begun
        trainer.finish_head()
        self._checkpoint()
        seconds = time.monotonic() - self._started
        self._progress("refitting")
        outcome = result.conclude(self._folder, setup, aligned, trainer, self._config.seed)
        self._write_metric(kind="evaluation", step=trainer.plan.schedule.steps, seconds=seconds)
        summary = result.describe(
            setup, aligned.alignment, trainer, self.traffic, self._labels.classes_stated
        )
        losses = result.loss_notices(trainer.releases, trainer.plan.privacy.limits)
        for notice in losses:
            log.warning("%s", notice)
        notices = self._dataset.notices + aligned.alignment.notices + losses
        document = {"train_seconds": seconds, **summary, **outcome, "notices": notices}
        return self._folder.write_result(document)

    def _begin(self, setup: ServerSpec, aligned: Aligned) -> Trainer:
        head = build_head(setup, self._supplied.head(self._config))
        record = {
            "setup": setup.model_dump(),
            "alignment": aligned.alignment.model_dump(),
            "digest": aligned.digest,
            "own_module": self._supplied.head(self._config) is not None,
        }
        with self._folder.beginning(self._config, record, aligned.keys):
            releases = self._releases(setup, create=True)
        return self._open(setup, aligned, head, releases)

    def _resume(self, record: dict[str, Any], keys: list[str]) -> None:
        setup = ServerSpec.model_validate(record["setup"])
        aligned = realign(self._dataset, self._labels, record, keys)
        head = build_head(setup, self._supplied.head(self._config))
        releases, checkpoint = self._releases(setup, create=False), None
        if (self._folder.path / CHECKPOINT_FILE).exists():
            checkpoint = self._folder.read_tensors(CHECKPOINT_FILE)
            releases.require_size(checkpoint[1].get("log_size", 0))
        trainer = self._open(setup, aligned, head, releases)
        self.server.resume(setup, aligned, trainer)
        if checkpoint is not None:
            self._restore(trainer, *checkpoint)
        log.info("resuming with the clients at steps %s", trainer.progress())

    def _releases(self, setup: ServerSpec, create: bool) -> Releases:
        run, plan = setup.terms.run, setup.terms.plan
        account = lifetime_account(self._config, run, plan.epsilon, plan.delta)
        if create:
            Releases.create(self._folder.path, run, plan.privacy.limits)
        releases = Releases(self._folder.path, run, plan.privacy.limits, account)
        return self._files.enter_context(closing(releases))

    def _open(
        self, setup: ServerSpec, aligned: Aligned, head: torch.nn.Module, releases: Releases
    ) -> Trainer:
        if not (self._folder.out / CONFIG_FILE).exists():
            storage.write_bytes(
                self._folder.out / CONFIG_FILE, to_toml(self._config).encode(), 0o644
            )
        trainer = Trainer(
            setup,
            torch.from_numpy(aligned.features).to(self._device),
            setup.task.targets(torch.from_numpy(aligned.labels)).to(self._device),
            head.to(self._device),
            releases,
            SecretRandom(self._config.privacy.insecure_noise_seed),
            self._config.train.max_staleness,
            self._write_metric,
        )
        file = self._files.enter_context(closing(storage.Lines(self._folder.path / METRICS_FILE)))
        file.write(json.dumps({"kind": "start", "format_version": storage.FORMAT_VERSION}))
        self._begun, self._started = _Begun(setup, aligned, trainer, file), time.monotonic()
        return trainer

    def _write_metric(self, **row: Any) -> None:
        assert self._begun is not None
        setup, aligned, trainer, file = self._begun
        row.setdefault("seconds", round(time.monotonic() - self._started, 4))
        if row["kind"] == "step":
            loss = float(row["loss"])
            row["loss"] = round(loss, 6) if math.isfinite(loss) else None
        else:
            counts = setup.terms.counts
            rows = slice(counts.train, counts.train + counts.validation)
            scores = setup.task.scores(apply_in_chunks(trainer.head, trainer.cache.values[rows]))
            row["validation"] = metrics.measure(scores.cpu().numpy(), aligned.labels[rows])
            row["bytes"] = result.training_bytes(self.traffic)
        file.write(json.dumps(row))

    def _progress(self, phase: str) -> None:
        assert self._begun is not None
        trainer = self._begun.trainer
        plan, releases = trainer.plan, trainer.releases
        done = sum(releases.next_index(client) for client in plan.clients)
        epsilon = accounting.spent(plan.privacy, releases.charged, _LIVE_COARSENESS)
        self._report(Progress(phase, done, plan.schedule.steps * len(plan.clients), epsilon))
        self._reported = time.monotonic()

    def _checkpoint(self) -> None:
        """The head is not in it: the log of releases rebuilds the head."""
        if self._begun is None:
            return
        trainer = self._begun.trainer
        trainer.releases.sync()
        fields = {
            "seats": {name: vars(seat) for name, seat in trainer.seats.items()},
            "left": sorted(self.server.left),
            "up": self.traffic.up,
            "down": self.traffic.down,
            "seconds": time.monotonic() - self._started,
            "log_size": trainer.releases.size,
        }
        with self._timer.saving():
            self._folder.write_tensors(CHECKPOINT_FILE, {"cache": trainer.cache.values}, fields)

    def _restore(
        self, trainer: Trainer, tensors: dict[str, torch.Tensor], fields: dict[str, Any]
    ) -> None:
        trainer.cache.values.copy_(tensors["cache"])
        for name, seat in fields["seats"].items():
            staleness = Counter({int(lag): count for lag, count in seat["staleness"].items()})
            trainer.seats[name] = dataclasses.replace(
                ClientState(**seat), arrived=0, staleness=staleness
            )
        for counts, stored in (self.traffic.up, fields["up"]), (self.traffic.down, fields["down"]):
            counts.update({name: Counter(kinds) for name, kinds in stored.items()})
        self.server.left.update(fields["left"])
        self._started -= fields["seconds"]
