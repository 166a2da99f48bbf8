"""Finding the SuperNode of each client."""

import logging
import time
from collections.abc import Sequence

from flwr.serverapp import Grid

from dpzv.errors import InputError, RunError
from dpzv.flower import messages
from dpzv.flower.messages import NAME_KEY
from dpzv.text import quote

log = logging.getLogger("dpzv.server")

_POLL_SECONDS = 0.5


def find_nodes(grid: Grid, clients: Sequence[str], seconds: float) -> dict[str, int]:
    """Ask every SuperNode for its name, late ones too, until each client has one."""
    log.info("waiting up to %g s for the SuperNodes of %s", seconds, ", ".join(clients))
    deadline = time.monotonic() + seconds
    found: dict[str, int] = {}
    others: dict[int, str] = {}  # why each other SuperNode does not count
    asked: dict[str, int] = {}
    while True:
        for node in set(grid.get_node_ids()) - {*found.values(), *others}:
            others[node] = "has not answered, and may be busy with an earlier run"
            asked |= dict.fromkeys(grid.push_messages([messages.name_query(node)]), node)
        for reply in grid.pull_messages(list(asked)) if asked else ():
            node, name = asked.pop(reply.metadata.reply_to_message_id), messages.read_answer(reply)
            if name in found:
                raise InputError(
                    f"the SuperNodes {found[name]} and {node} are both named {name!r}. "
                    f"Stop one, or change its {NAME_KEY}."
                )
            if name in clients:
                found[name] = node
                del others[node]
                log.info("client %r is SuperNode %s", name, node)
            elif error := messages.flower_error(reply):
                others[node] = f"could not run the app. {error}"
            else:
                others[node] = f"is named {quote(name)}" if name else f"has no {NAME_KEY}"
        if not (missing := [client for client in clients if client not in found]):
            return found
        if time.monotonic() > deadline:
            raise RunError(
                f"no SuperNode has answered as client {', '.join(map(repr, missing))} within "
                f"{seconds:g} s (the run config's wait). Start one with "
                f'{NAME_KEY}="{missing[0]}" in its node config.'
                + "".join(f"\nSuperNode {node} {why}" for node, why in others.items())
            )
        time.sleep(_POLL_SECONDS)
