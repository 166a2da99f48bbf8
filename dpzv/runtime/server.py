"""The server with its folder: the ledger, checkpoints, metrics and resuming."""

import dataclasses
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TextIO

import torch

from dpzv import storage
from dpzv.config import SERVER, Config
from dpzv.config.loading import to_toml
from dpzv.errors import InputError
from dpzv.models.refit import apply_in_chunks
from dpzv.parties import metrics
from dpzv.parties.head import build_head
from dpzv.parties.messages import BYE, FILL, FINAL, Message
from dpzv.parties.server import Aligned, Alignment, Server, align
from dpzv.parties.terms import Setup
from dpzv.parties.trainer import Seat, Trainer
from dpzv.privacy import accounting
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.runtime import result
from dpzv.runtime.budget import lifetime_budget, require_room
from dpzv.runtime.cadence import Cadence
from dpzv.runtime.folder import CHECKPOINT_FILE, CONFIG_FILE, METRICS_FILE, RESULT_FILE, Folder
from dpzv.runtime.progress import Progress
from dpzv.runtime.sources import Supplied, open_server
from dpzv.runtime.usage import party_device
from dpzv.transport.traffic import Traffic

log = logging.getLogger("dpzv.server")

_PROGRESS_SECONDS = 0.5
_LIVE_COARSENESS = 10.0  # the running ε is an upper bound that takes milliseconds


class _Begun(NamedTuple):
    setup: Setup
    aligned: Aligned
    trainer: Trainer
    metrics: TextIO


class ServerRun:
    """Leaving its `with` block, for whatever reason, writes a last checkpoint."""

    def __init__(
        self,
        config: Config,
        folder: Folder,
        supplied: Supplied,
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
        self._cadence = Cadence()
        stored = folder.stored(config)
        if stored is None:
            require_room(config)
        self._device = party_device(config, SERVER)
        self._holding, self._labels, task = open_server(config, supplied)
        self.server = Server(config, self._holding, self._labels, task, local, self._begin)
        if stored is not None:
            self._resume(*stored)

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
        if self._cadence.due:
            self._checkpoint()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._progress("training")

    def finish(self) -> dict[str, Any]:
        """Once no client is awaited. Nothing from here on reaches a client."""
        assert self._begun is not None
        setup, aligned, trainer, _ = self._begun
        trainer.finish_head()
        seconds = time.monotonic() - self._started
        self._progress("refitting")
        outcome = result.conclude(self._folder.path, setup, aligned, trainer, self._config.seed)
        self._write_metric(kind="evaluation", step=trainer.plan.schedule.steps, seconds=seconds)
        self._begun.metrics.flush()
        summary = result.describe(
            setup, aligned.alignment, trainer, self.traffic, self._labels.classes_stated
        )
        notices = self._holding.notices + aligned.alignment.notices
        document = {"train_seconds": seconds, **summary, **outcome, "notices": notices}
        storage.write_json(self._folder.out / RESULT_FILE, document, 0o644)
        return storage.read_json(self._folder.out / RESULT_FILE)

    def _begin(self, setup: Setup, aligned: Aligned) -> Trainer:
        head = build_head(setup, self._supplied.head(self._config))
        plan, run = setup.terms.plan, setup.terms.run
        if budget := lifetime_budget(self._config):
            budget.reserve(run, plan.epsilon, plan.delta)
        record = {
            "setup": setup.model_dump(),
            "alignment": aligned.alignment.model_dump(),
            "digest": aligned.digest,
            "own_module": self._supplied.head(self._config) is not None,
        }
        with self._folder.beginning(self._config, record, aligned.keys):
            releases = Releases(self._folder.path, run, plan.limits, create=True)
        return self._open(setup, aligned, head, releases)

    def _resume(self, record: dict[str, Any], keys: list[str]) -> None:
        setup = Setup.model_validate(record["setup"])
        alignment = Alignment.model_validate(record["alignment"])
        aligned = align(self._holding, self._labels, keys, alignment)
        if aligned.digest != record["digest"]:
            raise InputError(
                "the server's data is not what this run began with: its labels, features or IDs "
                "differ. Restore the file, or start a new run."
            )
        if budget := lifetime_budget(self._config):
            budget.require_reserved(setup.terms.run)
        head = build_head(setup, self._supplied.head(self._config))
        releases = Releases(
            self._folder.path, setup.terms.run, setup.terms.plan.limits, create=False
        )
        trainer = self._open(setup, aligned, head, releases)
        self.server.resume(setup, aligned, trainer)
        if (self._folder.path / CHECKPOINT_FILE).exists():
            self._restore(trainer)
        log.info("resuming with the clients at steps %s", trainer.progress())

    def _open(
        self, setup: Setup, aligned: Aligned, head: torch.nn.Module, releases: Releases
    ) -> Trainer:
        self._files.callback(releases.close)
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
        path = self._folder.path / METRICS_FILE
        with storage.writing(path):
            torn = path.exists() and not path.read_bytes().endswith(b"\n")
            file = self._files.enter_context(path.open("a"))
            start = {"kind": "start", "format_version": storage.FORMAT_VERSION}
            file.write("\n" * torn + json.dumps(start) + "\n")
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
        with storage.writing(self._folder.path / METRICS_FILE):
            file.write(json.dumps(row) + "\n")

    def _progress(self, phase: str) -> None:
        assert self._begun is not None
        trainer = self._begun.trainer
        plan, releases = trainer.plan, trainer.releases
        done = sum(releases.next_index(client) for client in plan.clients)
        epsilon = accounting.spent(plan, releases.charged, _LIVE_COARSENESS)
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
        }
        path = self._folder.path / CHECKPOINT_FILE
        with self._cadence.saving():
            storage.write_tensors(path, {"cache": trainer.cache.values}, fields)

    def _restore(self, trainer: Trainer) -> None:
        tensors, fields = storage.read_tensors(self._folder.path / CHECKPOINT_FILE)
        trainer.cache.values.copy_(tensors["cache"])
        for name, seat in fields["seats"].items():
            staleness = Counter({int(lag): count for lag, count in seat["staleness"].items()})
            trainer.seats[name] = dataclasses.replace(Seat(**seat), arrived=0, staleness=staleness)
        for counts, stored in (self.traffic.up, fields["up"]), (self.traffic.down, fields["down"]):
            counts.update({name: Counter(kinds) for name, kinds in stored.items()})
        self.server.left.update(fields["left"])
        self._started -= fields["seconds"]
