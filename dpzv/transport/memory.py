"""A transport within one process, in which the clients take turns in a fixed order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from dpzv.errors import RunError
from dpzv.transport import codec
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import Caller, Service


def exchange(
    service: Service,
    callers: Sequence[Caller],
    traffic: Traffic,
    tick: Callable[[], None] = lambda: None,
    greedy: bool = False,
) -> None:
    """Run every conversation to its end. Messages pass through the codec, as on a socket.

    A turn is one exchange. If `greedy`, it lasts until the server makes that client wait.
    """
    links = [_turns(service, caller, traffic) for caller in callers]
    while links:
        moved = False
        for link in list(links):
            outcome = next(link, None)
            moved |= outcome is not False
            while greedy and outcome:
                outcome = next(link, None)
            if outcome is None:
                links.remove(link)
        if not moved:
            raise RunError("every client is waiting for another")
        tick()


def _turns(service: Service, caller: Caller, traffic: Traffic) -> Iterator[bool]:
    """Yields whether a turn made progress. Making a request counts, as it may free another."""
    conversation = caller.converse()
    try:
        request = next(conversation)
        while True:
            first, *rest = codec.encode(request)
            message, size = traffic.read(first, iter(rest), partial(service.limit, caller.name))
            fresh = True
            while (answer := service.handle(caller.name, message)) is None:
                yield fresh
                fresh = False
            first, *rest = traffic.answer(caller.name, size, answer)
            yield True
            request = conversation.send(codec.decode(first, iter(rest), caller.limit))
    except StopIteration:
        return
