"""The server of a training run under any protocol: its ledger, checkpoints, metrics and result."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import nn

from dpzv.config import SERVER, Config
from dpzv.data.dataset import Labels, PartyDataset
from dpzv.errors import InputError
from dpzv.models import metrics
from dpzv.models.refit import apply_in_chunks
from dpzv.privacy import accounting
from dpzv.privacy.releases import Releases
from dpzv.runs.budget import require_room
from dpzv.runs.directory import RESULT_FILE, ROWS_FILE, CheckpointStore, Folder, PartyFiles
from dpzv.runs.lifecycle import Run
from dpzv.runs.process import return_free_memory
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import VerticalResult
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import BYE, OFFER, Message, Refusal
from dpzv.vertical import result
from dpzv.vertical.caller_types import label_values
from dpzv.vertical.client import require_intact
from dpzv.vertical.handshake import Hello, Welcome
from dpzv.vertical.inputs import InMemoryInputs, open_server
from dpzv.vertical.planning import Planner
from dpzv.vertical.protocol import HEAD_FILE, REFIT_FILE, ServerSide, server_side
from dpzv.vertical.refitting import (
    REFIT_ROWS_FILE,
    RefitRows,
    aligned_weights,
    split_samples,
    unmatched_rows,
)
from dpzv.vertical.spec import AlignedRows, Alignment, ServerSpec, protocol_of
from dpzv.vertical.transcript import Transcript

log = logging.getLogger("dpzv.server")

_PROGRESS_SECONDS = 0.5
_LIVE_COARSENESS = 10.0  # the running ε is an upper bound that takes milliseconds
_LIVE_SHARE = 0.02  # of the server's time, since clients wait meanwhile


class Server(Planner):
    """Leaving its `with` block on a failure writes a last checkpoint."""

    releases: Releases  # once `side` is set

    def __init__(
        self,
        config: Config,
        run: Run,
        supplied: InMemoryInputs,
        local: bool,
        report: Callable[[Progress], None] = ignore,
    ) -> None:
        if run.record is None:
            require_room(config)
        super().__init__(config, supplied, local, "train")
        self.traffic = Traffic()
        self.side: ServerSide | None = None  # once the plan is frozen
        self._run, self._report = run, report
        self._store = CheckpointStore(run.folder)
        self._transcript = Transcript(run.folder.out, SERVER) if config.server.transcript else None
        self._started = self._reported = self._spent_due = time.monotonic()
        self._spent: float | None = None
        if run.record is not None:
            self._resume(run.record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self._checkpoint()

    def handle(self, client: str, message: Message) -> Message | None:
        if self._transcript:
            self._transcript.asked(client, message)
        answer = super().handle(client, message)
        if self._transcript and answer is not None:
            self._transcript.sent(client, answer)
        if self.side is not None:
            while self.side.metrics:
                self._log_metrics(self.side.metrics.pop(0))
            if self.side.unsaved or (message.kind == BYE and not self.staying()):
                self._checkpoint()
        return answer

    def awaited(self) -> Sequence[str]:
        if self.side is None:
            return self.clients
        return [name for name, c in self.side.clients.items() if not (c.finished or c.lost)]

    def staying(self) -> Sequence[str]:
        """The clients that may still need to hear that their work is done."""
        states = self.side.clients if self.side else {}
        return [name for name, c in states.items() if not c.lost and name not in self.left]

    def go_on_without(self, client: str) -> bool:
        """Give up on a client, if the config allows it and the run can spare it."""
        if self._config.network.on_lost == "stop" or self.side is None:
            return False
        states = self.side.clients
        others = any(not state.lost for name, state in states.items() if name != client)
        states[client].lost = others and self.side.can_spare(client)
        return states[client].lost

    def tick(self) -> None:
        """Called often between messages."""
        if self.side is None:
            return
        if self._store.due:
            self._checkpoint()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._show(self.side.progress())

    def finish(self) -> VerticalResult:
        """Once no client is awaited. Nothing from here on reaches a client."""
        side, spec, rows = self.side, self.spec, self.aligned
        assert side is not None
        assert spec is not None
        assert rows is not None
        side.finish()
        self._checkpoint()
        seconds, progress = time.monotonic() - self._started, side.progress()
        self._show(progress._replace(phase="refitting"))
        self._run.folder.write_tensors(HEAD_FILE, side.head.state_dict())
        scores = result.evaluate(
            self._run.folder, self._config, spec, rows, self._weights, self._unmatched, side
        )
        last = max(sum(side.steps(client)) for client in self.clients)
        self._log_metrics({"kind": "evaluation", "step": last, "seconds": seconds})
        notices = result.loss_notices(side) + result.decision_notices(scores.get("decision"))
        for notice in notices:
            log.warning("%s", notice)
        return self._run.finish(
            VerticalResult(
                train_seconds=seconds,
                **result.describe(spec, rows.alignment, side, self.traffic, self.labels),
                **scores,
                **result.provenance(self._config, self.dataset, self.labels, rows),
                notices=self._notices + rows.alignment.notices + notices,
            )
        )

    def _welcome(self, client: str, hello: Hello) -> Welcome:
        if self.side is None:
            return super()._welcome(client, hello)
        welcome, state = self.side.welcome(client), self.side.clients[client]
        if hello.run is None and (welcome.filled or welcome.next_step):
            raise Refusal(
                f"client {client!r} has already begun this run. Start it with --resume and the "
                "same --out folder, which holds its secrets."
            )
        if state.lost and not self.awaited():
            raise Refusal(f"the run has ended without client {client!r}")
        state.lost = False
        return welcome

    def _entries(self, client: str, kind: str) -> int:
        return self.side.limit(client, kind) if self.side else 0

    def _serve(self, client: str, message: Message) -> Message | None:
        if message.kind == OFFER or self.side is None or self.side.clients[client].lost:
            return super()._serve(client, message)
        return self.side.handle(client, message)

    def _begin(self, spec: ServerSpec, rows: AlignedRows, head: nn.Module) -> None:
        record = {
            "setup": spec.model_dump(),
            "alignment": rows.alignment.model_dump(),
            "digest": rows.digest,
            "own_module": self._supplied.head(self._config) is not None,
            "label_values": label_values(self._config, self._supplied.tables, spec.task.classes),
        }
        terms = spec.terms
        self._run.begin(record, terms.run, terms.privacy, {ROWS_FILE: {"keys": rows.keys}})
        self._open(spec, rows, head)

    def _open(self, spec: ServerSpec, rows: AlignedRows, head: nn.Module) -> ServerSide:
        self._notices = self.dataset.notices  # about the common rows, which were encoded last
        self._weights = aligned_weights(self.dataset, self.labels, rows)
        self._unmatched = unmatched_rows(self.dataset, self.labels, rows, self._config.data.rows)
        self.dataset.release()
        return_free_memory()
        self.run, self._started = spec.terms.run, time.monotonic()
        self.releases = self._run.open(self.run, spec.terms.privacy)
        self.side = self._side_type(self._config, spec, rows, head, self.releases)
        return self.side

    def _resume(self, record: Mapping[str, Any]) -> None:
        self.spec = read_spec(record)
        rows = _stored_rows(self._run.folder, record, self.dataset, self.labels)
        self.adopt(rows)
        side = self._open(self.spec, rows, self._new_head(self.spec))
        if self._store.exists:
            tensors, fields = self._store.read()
            self.releases.require_size(fields.get("log_size", 0))
            side.restore(tensors, fields)
            for counts, name in (self.traffic.up, "up"), (self.traffic.down, "down"):
                counts.update({client: Counter(kinds) for client, kinds in fields[name].items()})
            self.left.update(fields["left"])
            self._started -= fields["seconds"]
        steps = [side.welcome(client).next_step for client in self.clients]
        log.info("resuming with the clients at steps %s", steps)

    def _checkpoint(self) -> None:
        if self.side is None:
            return
        self.releases.sync()
        tensors, fields = self.side.state()
        fields |= {
            "left": sorted(self.left),
            "up": self.traffic.up,
            "down": self.traffic.down,
            "seconds": time.monotonic() - self._started,
            "log_size": self.releases.size,
        }
        self._store.save(tensors, fields)
        self.side.unsaved = False

    def _log_metrics(self, row: dict[str, Any]) -> None:
        """They depend on labels, so they stay in the server's folder."""
        row.setdefault("seconds", round(time.monotonic() - self._started, 4))
        if row["kind"] == "step":
            loss = float(row["loss"])
            row["loss"] = round(loss, 6) if math.isfinite(loss) else None
        elif self.side and self.spec and self.aligned:
            counts = self.spec.terms.counts
            held = slice(counts.train, counts.train + counts.validation)
            outputs = apply_in_chunks(self.side.head, self.side.inputs[held])
            scores = self.spec.task.scores(outputs).cpu().numpy()
            weights = None if self._weights is None else self._weights[held]
            row["validation"] = metrics.measure(scores, self.aligned.labels[held], weights)
            row["bytes"] = result.training_bytes(self.traffic)
        self._run.log(row)
        if self._supplied.observer:
            self._supplied.observer(row)

    def _show(self, progress: Progress) -> None:
        assert self.spec is not None
        plan, started = self.spec.terms.privacy, time.monotonic()
        if started >= self._spent_due or progress.phase == "refitting":
            self._spent = accounting.spent(plan, self.releases.charged, _LIVE_COARSENESS)
            self._spent_due = started + (time.monotonic() - started) / _LIVE_SHARE
        self._report(progress._replace(epsilon=self._spent))
        self._reported = time.monotonic()


def read_spec(record: Mapping[str, Any]) -> ServerSpec:
    """From the server's `run.json`."""
    stored = record["setup"]
    return server_side(protocol_of(stored["terms"]["method"])).spec_type.model_validate(stored)


def finished_result(
    config: Config, run: Run, supplied: InMemoryInputs, clients: Sequence[str] = ()
) -> VerticalResult | None:
    """The result, if the run has one and its data and files are what they were.

    Nothing is trained or charged. `clients` are those whose folders and data are here too.
    """
    folder = run.folder
    if run.record is None or not run.finished:
        return None
    for name in HEAD_FILE, REFIT_FILE:
        if (folder.path / name).exists():
            folder.tensor_fields(name)
        elif (folder.out / RESULT_FILE).exists():
            raise InputError(
                f"this run has finished, but {folder.path / name} is missing. Restore it. Or move "
                f"{folder.out / RESULT_FILE} away, and --resume rebuilds the heads at no cost."
            )
        else:
            return None
    _stored_rows(folder, run.record, *open_server(config, supplied)[:2])
    terms = read_spec(run.record).terms
    found = run.result(VerticalResult, terms.run, terms.privacy)
    for name in clients:
        if not (name in found.parties and found.parties[name].lost):
            with Folder(folder.out, name, resume=True) as theirs:
                require_intact(config, theirs, supplied, terms.run)
    return found


def refit_rows(
    config: Config, files: PartyFiles, record: Mapping[str, Any], spec: ServerSpec
) -> RefitRows:
    """Of a finished run. If it stored none, they are in its checkpoint and the server's file."""
    if (files.path / REFIT_ROWS_FILE).exists():
        return RefitRows.read(files)
    try:
        dataset, labels, _ = open_server(config, InMemoryInputs())
        rows = _stored_rows(files, record, dataset, labels)
        inputs = spec.stored_inputs(rows.features, CheckpointStore(files).read()[0])
    except InputError as error:
        raise InputError(
            f"fallback models and a chosen threshold need {files.path / REFIT_ROWS_FILE}, or else "
            "the run's checkpoint and the server's training table. Name that table's file in the "
            f"setting server.data, which costs no privacy. As it is: {error}"
        ) from error
    train, validation, _ = split_samples(rows, inputs, aligned_weights(dataset, labels, rows))
    return RefitRows(train, validation, unmatched_rows(dataset, labels, rows, config.data.rows))


def _stored_rows(
    folder: PartyFiles, record: Mapping[str, Any], dataset: PartyDataset, labels: Labels
) -> AlignedRows:
    """The server's data as a stored run had it. Any other data is refused."""
    keys, alignment = folder.read_json(ROWS_FILE)["keys"], Alignment(**record["alignment"])
    rows = AlignedRows.of(dataset, labels, keys, alignment)
    if rows.digest != record["digest"]:
        raise InputError(
            "the server's data is not what this run began with: its labels, features, weights or "
            "IDs differ. Restore the file, or start a new run."
        )
    return rows
