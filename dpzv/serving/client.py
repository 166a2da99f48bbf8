"""A serving client. One thread answers the server, while the caller's watches the file."""

import logging
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import torch

from dpzv.config import Config
from dpzv.data.tables.words import count_of
from dpzv.errors import InputError, RunError
from dpzv.runs.directory import RUN_FILE, PartyFiles
from dpzv.serving.ledger import ServingLedger
from dpzv.serving.questions import MOST_QUESTION_BYTES, Reply, Status, unpack_question
from dpzv.serving.uploads import WatchedFile
from dpzv.transport.channel import DEAD_LINK_SECONDS
from dpzv.transport.grpc_client import LinkLost, NameInUse, ServerStopped, Stream
from dpzv.transport.messages import HELLO, SERVE, Message, ProtocolError
from dpzv.transport.tls import diagnose
from dpzv.vertical.deployment import Endpoint, require_client, set_threads
from dpzv.vertical.handshake import Hello

_WATCH_SECONDS = 0.5
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 1.0
_UNKNOWN_PURPOSE = "the fields of a 'hello' message are malformed"  # all that such a server says


def serve_rows(
    config: Config, name: str, out: Path, file: Path, endpoint: Endpoint, stop: threading.Event
) -> None:
    """Answer the server from `file` until `stop` is set, or the process is interrupted."""
    require_client(config, name)
    files, cap = PartyFiles(out, name), config.serve.max_ids_per_day
    _require_no_upload_noise(config, files)
    set_threads(config, name, endpoint.address.is_loopback)
    watched = WatchedFile(config, name, out, file)
    logging.getLogger(f"dpzv.{name}").info(
        "serving %s from %s, for %s a day (serve.max_ids_per_day)",
        count_of(len(watched.uploads.rows), "row"),
        file,
        "any number of IDs" if cap is None else f"at most {count_of(cap, 'ID')}",
    )
    with (
        closing(ServingLedger(files.path, cap)) as ledger,
        ThreadPoolExecutor(1) as thread,
        closing(_Link(name, endpoint, Responder(name, watched, ledger))) as link,
    ):
        answering = thread.submit(link.keep_up)
        while not stop.wait(_WATCH_SECONDS):
            if answering.done():
                return answering.result()
            with suppress(RunError):  # a disk that fails shows in the next charge
                ledger.sync()
            watched.refresh()


def _require_no_upload_noise(config: Config, files: PartyFiles) -> None:
    trained_with_it = (files.path / RUN_FILE).exists() and files.read_record().get("upload")
    if trained_with_it or math.isfinite(config.upload.epsilon):
        raise InputError(
            f"client {files.party!r} has upload.epsilon, so it cannot --serve: that budget covers "
            "a fixed number of predictions, and a server may ask without end. Use --predict."
        )


class Responder:
    """Nothing leaves that the ledger has not counted."""

    def __init__(self, name: str, watched: WatchedFile, ledger: ServingLedger) -> None:
        self._watched, self._ledger = watched, ledger
        self._log = logging.getLogger(f"dpzv.{name}")
        self._warned: tuple[str, str] | None = None
        self.terms = watched.uploads.terms

    def reply(self, keys: list[str]) -> Reply:
        uploads = self._watched.uploads
        rows = [uploads.rows.get(key) for key in keys]
        allowed = self._charge(keys, [None if r is None else uploads.version(r) for r in rows])
        statuses, sent = bytearray(), []
        for row, may in zip(rows, allowed, strict=True):
            if may and row is not None:
                statuses.append(Status.HELD)
                sent.append(row)
            else:
                statuses.append(Status.LACKED if may else Status.DECLINED)
        return Reply(bytes(statuses), torch.from_numpy(uploads.values[sent]))

    def _charge(self, keys: list[str], versions: list[bytes | None]) -> list[bool]:
        try:
            allowed = self._ledger.charge(keys, versions)
        except RunError as error:
            self._warn_daily(f"{error}. IDs are declined for as long as they cannot be counted.")
            return [False] * len(keys)
        if not all(allowed):
            self._warn_daily(
                f"the server has asked about {self._ledger.cap} IDs today (serve.max_ids_per_day). "
                "Further ones are declined until midnight UTC."
            )
        return allowed

    def _warn_daily(self, text: str) -> None:
        if self._warned != (warning := (self._ledger.today(), text)):
            self._warned = warning
            self._log.warning("%s", text)


class _Link:
    """It redials through any outage, and ends only on a fault that somebody must mend."""

    def __init__(self, name: str, endpoint: Endpoint, responder: Responder) -> None:
        self._name, self._endpoint, self._responder = name, endpoint, responder
        self._log = logging.getLogger(f"dpzv.{name}")
        self._closed = threading.Event()
        self._stream: Stream | None = None

    def keep_up(self) -> None:
        address, identity = self._endpoint.address, self._endpoint.identity
        tls_fault: str | None = None
        backoff, told = _FIRST_BACKOFF, None
        while not self._closed.is_set():
            self._stream = stream = Stream(address, self._name, identity, DEAD_LINK_SECONDS)
            try:
                self._greet(stream)
                self._log.info("connected to the server at %s", address)
                backoff, told, tls_fault = _FIRST_BACKOFF, None, None
                self._answer(stream)
            except (LinkLost, NameInUse, ServerStopped) as error:
                if self._closed.is_set():
                    return
                # A server that is just dying can mimic a TLS fault once, so it must show twice.
                earlier, tls_fault = tls_fault, diagnose(address, identity)
                if tls_fault is not None and tls_fault == earlier:
                    raise InputError(f"client {self._name!r}: {tls_fault}") from None
                if told is not type(error):
                    told = type(error)
                    self._log.warning("no link to the server at %s; redialling: %s", address, error)
            finally:
                stream.close()
            self._closed.wait(backoff * random.uniform(0.5, 1.0))
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    def close(self) -> None:
        self._closed.set()
        if self._stream is not None:
            self._stream.close()

    def _greet(self, stream: Stream) -> None:
        if self._closed.is_set():  # too early for `close` to see this stream
            raise LinkLost("this client is stopping")
        hello = Hello(purpose="serve", settings={}, run=self._responder.terms.run)
        try:
            stream.ask(Message(HELLO, fields=hello.model_dump()), lambda kind: 0)
        except ProtocolError as error:
            if _UNKNOWN_PURPOSE not in str(error):
                raise
            raise InputError(
                f"the server at {self._endpoint.address} runs a release of dpzv without --serve. "
                "Upgrade it, and start it with --serve."
            ) from None

    def _answer(self, stream: Stream) -> None:
        message, responder = Message(SERVE), self._responder
        while not self._closed.is_set():
            keys = unpack_question(stream.ask(message, lambda kind: MOST_QUESTION_BYTES))
            message = responder.reply(keys).pack(responder.terms) if keys else Message(SERVE)
