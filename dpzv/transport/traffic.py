"""Byte counts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from dpzv.transport import codec
from dpzv.transport.messages import Message

# gRPC puts a flag and a length before each frame. HTTP/2, TLS and TCP add more, uncounted.
_PREFIX = 5


class Traffic:
    """The codec as the server uses it, with the bytes counted by client and kind of message."""

    def __init__(self) -> None:
        self.up: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.down: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def read(
        self, first: bytes, rest: Iterator[bytes], limit: Callable[[str], int]
    ) -> tuple[Message, int]:
        """A request and its size, which `answer` books."""
        sizes = [len(first) + _PREFIX]

        def counted() -> Iterator[bytes]:
            for frame in rest:
                sizes.append(len(frame) + _PREFIX)
                yield frame

        return codec.decode(first, counted(), limit), sum(sizes)

    def answer(self, client: str, request_size: int, message: Message) -> list[bytes]:
        frames = codec.encode(message)
        self.up[client][message.kind] += request_size
        self.down[client][message.kind] += _size(frames)
        return frames


def _size(frames: Iterable[bytes]) -> int:
    return sum(len(frame) + _PREFIX for frame in frames)
