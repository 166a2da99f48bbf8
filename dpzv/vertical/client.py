"""A client under any protocol: it greets, matches its IDs, agrees the plan, and keeps its files."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from dpzv.config import Config
from dpzv.config.settings import lasting_settings, shared_settings
from dpzv.data.dataset import PartyDataset, Rows
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.devices import explaining_memory
from dpzv.runs.directory import DONE_FILE, ROWS_FILE, CheckpointStore, Folder, PartyFiles
from dpzv.runs.process import return_free_memory
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.usage import party_device
from dpzv.transport import messages
from dpzv.transport.messages import Conversation, Message, ProtocolError
from dpzv.vertical.explanation import IMPORTANCE_FILE
from dpzv.vertical.handshake import Hello, Welcome, greet
from dpzv.vertical.inputs import InMemoryInputs, open_client
from dpzv.vertical.matching import send_keys
from dpzv.vertical.protocol import ENCODER_FILE, client_side
from dpzv.vertical.spec import ClientManifest, protocol_of
from dpzv.vertical.traffic_log import TrafficLog
from dpzv.vertical.transcript import Transcript


class Client:
    """Without a `folder` it only checks, and stops once the terms are known.

    Leaving its `with` block, for whatever reason, writes a last checkpoint.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        folder: Folder | None,
        supplied: InMemoryInputs,
        local: bool,
        report: Callable[[Progress], None] = ignore,
        dataset: PartyDataset | None = None,
    ) -> None:
        self.name = name
        self.manifest: ClientManifest | None = None
        self.done = folder is not None and (folder.path / DONE_FILE).exists()
        self._config, self._folder, self._local = config, folder, local
        self._log = logging.getLogger(f"dpzv.{name}")
        record = folder and folder.record(lasting_settings(config, name))
        self._traffic = TrafficLog(name, folder.path if folder and record else None)
        recorded = config.client(name).transcript
        self._transcript = Transcript(folder.out, name) if folder and recorded else None
        party_device(config, name)  # a missing GPU shows before the data is read
        self._shared = dataset is not None  # then the caller may read it again
        with explaining_client_memory(name):
            self.dataset = dataset or open_client(config, name, supplied, dry=folder is None)
            self.side = client_side(config.protocol)(config, self.dataset, supplied, local, report)
            if folder and record:
                self._resume(folder, record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._traffic.close()
        self.side.close(self.done)

    def limit(self, kind: str) -> int:
        if kind in messages.ID_KINDS:
            return messages.id_answer_limit(kind, self.dataset.keys)
        return self.side.limit(kind) if self.manifest and self._folder else 0

    def converse(self) -> Conversation:
        """From the greeting on. After a lost link it is called anew."""
        conversation = self._traffic.counting(self._converse())
        return self._transcript.recording(conversation) if self._transcript else conversation

    def _converse(self) -> Conversation:
        hello = Hello(
            purpose="train" if self._folder else "check",
            settings=shared_settings(self._config, self.name, self._local),
            run=self.manifest.terms.run if self.manifest and self._folder else None,
        )
        welcome = yield from greet(hello)
        with explaining_client_memory(self.name):
            if hello.run is None:
                yield from self._join(welcome)
            if self._folder is not None:
                yield from self.side.converse(welcome)
                self._store_importance(self._folder)
                self._folder.write_json(DONE_FILE, {})
        self.done = True
        yield Message(messages.BYE)

    def _join(self, welcome: Welcome) -> Conversation:
        dataset = self.dataset
        if not welcome.matched:
            yield from send_keys(dataset.keys, self._config.matches_privately(self._local))
        answer = yield Message(messages.ROWS)
        keys, counts = answer.keys(), answer.parse(Counts)
        if len(keys) != counts.total or not counts.train:
            raise ProtocolError("the server's counts of rows do not fit the IDs that it sent")
        rows = dataset.locate(keys)
        if (rows < 0).any():
            raise InputError(
                f"client {self.name!r} lacks rows that the server has matched with it. If its file "
                "changed, restore it, or start the server anew."
            )
        self._log.info("%s of its %s rows are common to all", len(rows), len(dataset.keys))

        dataset.expect(rows)
        preprocessing = dataset.fit(rows[: counts.train])
        matrix = dataset.encode(preprocessing, rows)
        for notice in dataset.notices:
            self._log.warning("%s", notice)
        if not matrix.shape[1]:
            raise InputError(f"client {self.name!r} has no usable column besides its ID")

        offer = self.side.make_offer(matrix, preprocessing, counts)
        answer = yield Message(
            messages.OFFER, fields=offer.model_dump(), extensions=self.side.extensions
        )
        if protocol_of(str(answer.fields.get("method"))) != self._config.protocol:
            raise InputError(
                f"the server's terms are not for the {self._config.protocol} protocol, which the "
                f"config of client {self.name!r} names. Nothing about any row was sent."
            )
        manifest = ClientManifest(
            terms=self.side.accept(answer, counts),
            offer=offer,
            preprocessing=preprocessing,
            digest=dataset.digest(preprocessing, rows),
        )
        if self._folder is not None:
            record = self.side.new_record(manifest, matrix)
            self._release()
            with self._folder.starting(lasting_settings(self._config, self.name), record):
                self._folder.write_json(ROWS_FILE, {"keys": keys})
                self._traffic.begin(self._folder.path)
                self.side.open(record, matrix, CheckpointStore(self._folder), new=True)
        self.manifest = manifest

    def _resume(self, folder: Folder, record: Mapping[str, Any]) -> None:
        manifest = read_manifest(record)
        matrix = self.dataset.encode(manifest.preprocessing, _rows(folder, manifest, self.dataset))
        self._release()
        self.side.open(record, matrix, CheckpointStore(folder), new=False)
        self.manifest = manifest
        if self.done:
            _require_encoder(folder)

    def _store_importance(self, folder: Folder) -> None:
        assert self.manifest is not None
        preprocessing = self.manifest.preprocessing
        if (
            preprocessing.columns
            and not self.done
            and (found := self.side.importance(preprocessing))
        ):
            folder.write_json(IMPORTANCE_FILE, {"importance": found.as_dict()})

    def _release(self) -> None:
        """The rows are encoded, and the file's cells take more memory than they do."""
        if not self._shared:
            self.dataset.release()
            return_free_memory()


def explaining_client_memory(name: str) -> AbstractContextManager[None]:
    remedy = (
        "A method that backpropagates uses micro-batches only with train.recompute, and an encoder "
        "without a backbone needs a lower train.batch_size."
    )
    return explaining_memory(f"client {name!r}", remedy)


def read_manifest(record: Mapping[str, Any]) -> ClientManifest:
    """From a client's `run.json`."""
    stored = record["enrolment"]
    return client_side(protocol_of(stored["terms"]["method"])).manifest_type.model_validate(stored)


def require_same_run(files: PartyFiles, manifest: ClientManifest, run: str) -> None:
    if manifest.terms.run != run:
        raise InputError(
            f"{files.path} belongs to another run than the server's folder beside it. Restore "
            "this run's own folder."
        )


def require_intact(config: Config, folder: Folder, supplied: InMemoryInputs, run: str) -> None:
    """A finished client's files and data must be what they were in the server's `run`."""
    if (record := folder.record(lasting_settings(config, folder.party))) is None:
        raise InputError(f"this run has finished, but the files in {folder.path} are missing")
    manifest = read_manifest(record)
    require_same_run(folder, manifest, run)
    _require_encoder(folder)
    _rows(folder, manifest, open_client(config, folder.party, supplied, dry=True))


def _rows(files: PartyFiles, manifest: ClientManifest, dataset: PartyDataset) -> Rows:
    """Where a stored run's rows are in `dataset`. Any other data than the run's is refused."""
    rows = dataset.locate(files.read_json(ROWS_FILE)["keys"])
    if (rows < 0).any() or dataset.digest(manifest.preprocessing, rows) != manifest.digest:
        raise InputError(
            f"the data of client {files.party!r} is not what this run began with. Restore the "
            "file, or start a new run."
        )
    return rows


def _require_encoder(files: PartyFiles) -> None:
    if not (files.path / ENCODER_FILE).exists():
        raise InputError(
            f"client {files.party!r} has finished, but {files.path / ENCODER_FILE} is missing. "
            "Restore it."
        )
    files.tensor_fields(ENCODER_FILE)
