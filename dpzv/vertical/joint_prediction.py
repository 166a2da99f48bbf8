"""Prediction over gRPC: each client describes the new rows, and only the server gets the scores."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from dpzv.config import SERVER, Config
from dpzv.config.settings import matching_setting
from dpzv.errors import InputError
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_client import run_client
from dpzv.transport.messages import (
    BYE,
    PREDICT,
    ROWS,
    Conversation,
    Message,
    ProtocolError,
    id_answer_limit,
    key_tensors,
)
from dpzv.vertical import serve
from dpzv.vertical.deployment import Endpoint, require_client
from dpzv.vertical.handshake import Handshake, Hello, greet
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.matching import Matching, OverlapError, examples, send_keys, suspicions
from dpzv.vertical.prediction import (
    NAMED_IDS,
    FinishedClient,
    FinishedServer,
    Options,
    Scored,
    read_new_rows,
    sort_rows,
)
from dpzv.vertical.spec import ServerSpec
from dpzv.vertical.traffic_log import TrafficLog


def predict_as_server(
    config: Config, out: Path, file: Path, options: Options, endpoint: Endpoint
) -> Scored:
    finished = FinishedServer(config, out, options.head, InMemoryInputs())
    finished.require(options)
    if options.fallback:  # who lacks what is not known until clients are waiting
        finished.prepare()
    table = read_new_rows(SERVER, config.server, file)
    own = finished.own_features(table, table.keys)  # before a client spends a round on them
    matching = Matching(table.keys, config.matches_privately(False))
    settings = matching_setting(config, False)
    server = PredictionServer(finished.spec, settings, matching, options.fallback)
    names, timeout = server.clients, config.network.timeout
    with serve.listening(server, names, Traffic(), endpoint.address, endpoint.identity) as link:
        serve.wait_for_clients(link, server, timeout)
        serve.drain(lambda: [name for name in names if name not in server.left], timeout)
    keys, unscored, _ = sort_rows(table.keys, matching.overlaps, options)
    places = {key: row for row, key in enumerate(keys)}
    held = {name: [places[key] for key in theirs] for name, theirs in server.asked.items()}
    found = finished.predict(own[table.locate(keys)], server.uploads, held, options.explain)
    return finished.tabulate([table], keys, found, unscored, options)


def predict_as_client(config: Config, name: str, out: Path, file: Path, endpoint: Endpoint) -> None:
    require_client(config, name)
    table = read_new_rows(name, config.client(name), file)
    with ExitStack() as stack:
        finished = FinishedClient(config, out, table, InMemoryInputs(), stack)
        client, timeout = PredictionClient(config, finished, table.keys), config.network.timeout
        stack.callback(client.traffic.close)
        run_client(client, endpoint.address, endpoint.identity, timeout, False, lambda: client.done)
    common, log = set(client.common), logging.getLogger(f"dpzv.{name}")
    log.info("%s rows were scored; only the server has the scores", len(common))
    if unscored := [key for key in table.keys if key not in common]:
        named = examples(unscored, NAMED_IDS)
        log.warning(
            "%s rows were not scored, as another party lacks them: %s", len(unscored), named
        )


class PredictionServer(Handshake):
    """Each client is asked about the rows that all have. With a `fallback`, about all it has."""

    def __init__(
        self,
        spec: ServerSpec,
        settings: Mapping[str, str],
        matching: Matching,
        fallback: bool = False,
    ) -> None:
        super().__init__("predict", dict.fromkeys(spec.offers, settings), matching)
        self.run = spec.terms.run
        # Sorted, since the order of the server's file may say something about its rows.
        self.asked: dict[str, list[str]] = {}
        self.uploads: dict[str, Tensor] = {}
        self._spec, self._fallback = spec, fallback
        self._answered: set[str] = set()  # clients that have heard which rows they are asked about

    def awaited(self) -> Sequence[str]:
        idle = {name for name in self._answered if not self.asked[name]}
        return [name for name in self.clients if name not in self.uploads and name not in idle]

    def handle(self, client: str, message: Message) -> Message | None:
        answer = super().handle(client, message)
        if message.kind != ROWS or answer is None:
            return answer
        self._answered.add(client)
        fields = {} if self.asked[client] else {"none": True}
        return Message(ROWS, fields=fields, tensors=key_tensors(self.asked[client]))

    def _settle(self, matching: Matching) -> Message:
        common = matching.common()
        if not common and not self._fallback:
            raise OverlapError(0, 1, suspicions(matching, local=False))
        for name, overlap in matching.overlaps.items():
            self.asked[name] = sorted(overlap if self._fallback else common)
        return Message(ROWS)

    def _entries(self, client: str, kind: str) -> int:
        rows = len(self.asked.get(client, ()))
        return self._spec.upload_limit(client, rows) if kind == PREDICT else 0

    def _serve(self, client: str, message: Message) -> Message:
        if message.kind != PREDICT:
            raise ProtocolError("this server only predicts")
        self.uploads[client] = self._spec.unpack(client, message, len(self.asked[client]))
        return Message(PREDICT)


class PredictionClient:
    """A broken link does not make it release its rows again."""

    def __init__(self, config: Config, finished: FinishedClient, keys: Sequence[str]) -> None:
        self.name = finished.name
        self.common: list[str] = []
        self.done = False
        self._config, self._finished, self._keys = config, finished, keys
        self._upload: Tensor | None = None
        self.traffic = TrafficLog(self.name, finished.files.path)

    def limit(self, kind: str) -> int:
        return id_answer_limit(kind, self._keys)

    def converse(self) -> Conversation:
        return self.traffic.counting(self._converse(), lambda: len(self.common))

    def _converse(self) -> Conversation:
        finished, terms = self._finished, self._finished.manifest.terms
        settings = matching_setting(self._config, False)
        welcome = yield from greet(Hello(purpose="predict", settings=settings, run=terms.run))
        if not welcome.matched:
            yield from send_keys(self._keys, self._config.matches_privately(False))
        answer = yield Message(ROWS)
        common = answer.keys()
        if not common and answer.fields.get("none"):  # the server scores its rows without this one
            self.done = True
            yield Message(BYE)
            return
        if not common:
            raise ProtocolError("the server has matched no rows, and still asks about them")
        if not set(self._keys).issuperset(common):
            raise InputError(f"client {self.name!r} lacks rows that the server has matched with it")
        if self._upload is None or common != self.common:
            self.common, self._upload = common, finished.release(finished.compute(common))
        yield Message(PREDICT, tensors=terms.pack(self._upload))
        self.done = True
        yield Message(BYE)
