"""Finding the rows that all parties have, by private set intersection or in the clear.

The server learns its overlap with each client. Each client learns the overlap of all parties.
Nothing that a client is sent depends on the order of the server's file, which may follow labels.
"""

import hashlib
import re
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError

from dpzv.data.dataset import key_id
from dpzv.errors import InputError
from dpzv.text import quote
from dpzv.transport.messages import BLIND, IDS, Message, ProtocolError, as_octets, key_tensors

# The library's messages in its exact mode: a header, then curve points of 33 bytes. Anything else
# stays unparsed, since empty entries swell in memory and a filter can claim to hold every ID.
_LAYOUTS = {
    "request": re.compile(rb"\x08\x01(?:\x12\x21.{33})*+", re.DOTALL),
    "response": re.compile(rb"(?:\x0a\x21.{33})*+", re.DOTALL),
    "setup": re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f](?:\x0a\x21.{33})*+", re.DOTALL),
}


def psi_library() -> Any:
    try:
        import private_set_intersection.python as psi
    except ImportError as error:
        raise InputError(
            'private ID matching needs the "psi" extra: run `pip install ".[psi]"` in the clone. '
            'Or set data.matching = "plain" at every party, which shows the server all IDs.'
        ) from error
    return psi


def send_keys(keys: Sequence[str], private: bool) -> Generator[Message, Message, None]:
    """The client's side."""
    if not private:
        yield Message(IDS, tensors=key_tensors(sorted(keys)))
        return
    psi = psi_library()
    request = psi.Request()
    answer = yield Message(BLIND)
    side = psi.server.CreateWithNewKey(True)
    try:
        request.ParseFromString(_points(answer, "request"))
        response = side.ProcessRequest(request)
    except (DecodeError, RuntimeError):
        raise ProtocolError("the server's blinded IDs are malformed") from None
    # RAW sends every blinded ID, sorted, in place of a filter, so there are no false matches.
    setup = side.CreateSetupMessage(0.0, 0, list(keys), psi.DataStructure.RAW)
    parts = {"setup": setup, "response": response}
    yield Message(
        IDS, tensors={name: as_octets(p.SerializeToString()) for name, p in parts.items()}
    )


class Matching:
    """The server's side."""

    def __init__(self, keys: Sequence[str], private: bool) -> None:
        self.keys = keys
        self.overlaps: dict[str, set[str]] = {}
        self.sizes: dict[str, int] = {}
        self.unmatched: dict[str, list[str]] = {}  # the clients' own; plain matching only
        self._side = psi_library().client.CreateWithNewKey(True) if private else None

    @cached_property
    def _asked(self) -> list[str]:
        """The keys in the order of their hashes.

        A client that spoils part of its response learns which IDs stood in the other part.
        """
        return sorted(self.keys, key=lambda key: hashlib.sha256(key.encode()).digest())

    @cached_property
    def blinded(self) -> Message:
        if self._side is None:
            raise ProtocolError("this server matches IDs in the clear")
        request = self._side.CreateRequest(self._asked).SerializeToString()
        return Message(BLIND, tensors={"request": as_octets(request)})

    def receive(self, client: str, message: Message) -> None:
        if self._side is None:
            theirs = message.keys()
            overlap = set(self.keys).intersection(theirs)
            self.sizes[client] = len(theirs)
            self.unmatched[client] = [key for key in theirs if key not in overlap]
        else:
            psi = psi_library()
            setup, response = psi.ServerSetup(), psi.Response()
            try:
                setup.ParseFromString(_points(message, "setup"))
                response.ParseFromString(_points(message, "response"))
                points = response.encrypted_elements
                if len(points) != len(self.keys) or len(set(points)) < len(points):
                    raise ProtocolError(
                        f"the response must answer each of the {len(self.keys)} blinded IDs once"
                    )
                overlap = {self._asked[row] for row in self._side.GetIntersection(setup, response)}
            except (DecodeError, RuntimeError, IndexError):
                raise ProtocolError("the client's blinded IDs are malformed") from None
            self.sizes[client] = len(setup.raw.encrypted_elements)
        self.overlaps[client] = overlap

    def common(self) -> list[str]:
        """In the order of the server's keys."""
        shared = set.intersection(*self.overlaps.values())
        return [key for key in self.keys if key in shared]


def _points(message: Message, name: str) -> bytes:
    content = message.octets(name)
    if not _LAYOUTS[name].fullmatch(content):
        raise ProtocolError(f"the blinded IDs in {name!r} are malformed")
    return content


class OverlapError(InputError):
    """`public` is the part that clients may be told: it holds a count, and no ID."""

    def __init__(self, common: int, fewest: int, details: Sequence[str]) -> None:
        self.public = (
            f"the parties have only {common} IDs in common, and at least {fewest} are needed. "
            "IDs are compared as text, so check that all parties write them the same way"
        )
        super().__init__(" ".join([self.public + ".", *details]))


def examples(keys: Sequence[str], count: int = 3) -> str:
    shown = ", ".join(quote(key_id(key)) for key in keys[:count])
    return shown + (", ..." if len(keys) > count else "")


def suspicions(matching: Matching, local: bool) -> list[str]:
    """A sentence for each client whose overlap with the server looks like a mistake.

    A client's unmatched IDs are shown only where `local` says that one user holds all the files.
    """
    found = []
    for client, overlap in matching.overlaps.items():
        ours = [key for key in matching.keys if key not in overlap]
        theirs = matching.unmatched.get(client, [])
        hint = ""
        if local and ours and theirs:
            from dpzv.data.tables import id_mismatch_hint

            hint = id_mismatch_hint([key_id(k) for k in ours], [key_id(k) for k in theirs])
        if hint or len(overlap) < 0.1 * min(len(matching.keys), matching.sizes[client]):
            text = (
                f"Only {len(overlap):,} of the server's {len(matching.keys):,} IDs match those of "
                f"client {client!r}. Unmatched at the server: {examples(ours)}."
            )
            if local and theirs:
                text += f" Unmatched at {client!r}: {examples(theirs)}."
            found.append(f"{text} {hint}".strip())
    return found
