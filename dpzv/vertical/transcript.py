"""A party's record of its messages in training, for trying attacks on them.

It is given messages alone, so it holds nothing that did not cross the wire.
"""

import sys
from contextlib import closing
from pathlib import Path

from dpzv import storage
from dpzv.config import SERVER
from dpzv.transport import codec
from dpzv.transport.messages import Conversation, Message


class Transcript:
    """DIR/PARTY.transcript, with a file for each message. A later attempt goes on counting.

    It lies beside the party's folder, since messages come before the run that they set up.
    """

    def __init__(self, out: Path, party: str) -> None:
        self._folder = out / f"{party}.transcript"
        with storage.writing(self._folder):
            self._folder.mkdir(0o700, exist_ok=True)
        stems = (path.stem for path in self._folder.glob("*.safetensors"))
        self._count = max((int(stem) + 1 for stem in stems if stem.isdecimal()), default=0)
        self._unanswered: dict[str, Message] = {}

    def recording(self, conversation: Conversation) -> Conversation:
        """A client's conversation, unchanged."""
        with closing(conversation):
            try:
                request = next(conversation)
                while True:
                    self.sent(SERVER, request)
                    answer = yield request
                    self._write("received", SERVER, answer)
                    request = conversation.send(answer)
            except StopIteration:
                return

    def asked(self, client: str, request: Message) -> None:
        """At the server, which is handed a waiting request again until it answers."""
        if self._unanswered.get(client) is not request:
            self._unanswered[client] = request
            self._write("received", client, request)

    def sent(self, peer: str, message: Message) -> None:
        """As the peer gets it, with the codec's rounding."""
        self._unanswered.pop(peer, None)
        first, *rest = codec.encode(message)
        self._write("sent", peer, codec.decode(first, iter(rest), lambda kind: sys.maxsize))

    def _write(self, way: str, peer: str, message: Message) -> None:
        about = {"way": way, "peer": peer, "kind": message.kind, "step": message.step}
        about |= {"fields": message.fields, "bytes": message.size}
        path = self._folder / f"{self._count:08}.safetensors"
        storage.write_tensors(path, message.tensors, about)
        self._count += 1
