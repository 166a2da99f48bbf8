"""Joint prediction: each client embeds the new rows, and only the server gets the scores."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from dpzv.errors import InputError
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
from dpzv.vertical.handshake import Handshake, Hello, greet
from dpzv.vertical.matching import Matching, OverlapError, send_keys, suspicions


class PredictionServer(Handshake):
    def __init__(
        self, run: str, widths: Mapping[str, int], settings: Mapping[str, str], matching: Matching
    ) -> None:
        super().__init__("predict", dict.fromkeys(widths, settings), matching)
        self.run = run
        self.keys: list[str] = []
        self.overlaps = matching.overlaps
        self.embeddings: dict[str, Tensor] = {}
        self._widths = widths
        self._places: list[int] = []

    def awaited(self) -> Sequence[str]:
        return [name for name in self.clients if name not in self.embeddings]

    def _settle(self, matching: Matching) -> Message:
        self.keys = matching.common()
        if not self.keys:
            raise OverlapError(0, 1, suspicions(matching, local=False))
        # The order of the server's file may say something about its rows, so clients get another.
        places = {key: place for place, key in enumerate(sorted(self.keys))}
        self._places = [places[key] for key in self.keys]
        return Message(ROWS, tensors=key_tensors(list(places)))

    def _entries(self, client: str, kind: str) -> int:
        return len(self.keys) * self._widths[client] if kind == PREDICT else 0

    def _serve(self, client: str, message: Message) -> Message:
        if message.kind != PREDICT:
            raise ProtocolError("this server only predicts")
        shape = len(self.keys), self._widths[client]
        self.embeddings[client] = message.floats("embeddings", shape)[self._places]
        return Message(PREDICT)


class PredictionClient:
    """`embed` gives the embeddings of some of `keys`. A broken link does not repeat it."""

    def __init__(
        self,
        name: str,
        hello: Hello,
        keys: Sequence[str],
        private_matching: bool,
        embed: Callable[[list[str]], Tensor],
    ) -> None:
        self.name = name
        self.common: list[str] = []
        self.done = False
        self._hello = hello
        self._keys = keys
        self._private_matching = private_matching
        self._embed = embed
        self._embeddings: Tensor | None = None

    def limit(self, kind: str) -> int:
        return id_answer_limit(kind, self._keys)

    def converse(self) -> Conversation:
        if not (yield from greet(self._hello)).matched:
            yield from send_keys(self._keys, self._private_matching)
        common = (yield Message(ROWS)).keys()
        if not common:
            raise ProtocolError("the server has matched no rows, and still asks for embeddings")
        if not set(self._keys).issuperset(common):
            raise InputError(f"client {self.name!r} lacks rows that the server has matched with it")
        if self._embeddings is None or common != self.common:
            self.common, self._embeddings = common, self._embed(common)
        yield Message(PREDICT, tensors={"embeddings": self._embeddings})
        self.done = True
        yield Message(BYE)
