"""A whole run in this process, on the in-memory transport."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dpzv.config import SERVER, Config
from dpzv.runs.directory import Folder
from dpzv.runs.progress import Progress, ignore
from dpzv.transport.memory import exchange
from dpzv.vertical.client import ClientRun
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.open.client import Client
from dpzv.vertical.server import ServerRun


@contextmanager
def open_parties(
    config: Config,
    out: Path,
    resume: bool = False,
    report: Callable[[Progress], None] = ignore,
    supplied: InMemoryInputs | None = None,
) -> Iterator[tuple[ServerRun, list[Client]]]:
    supplied = supplied or InMemoryInputs()
    with ExitStack() as stack:
        folder = stack.enter_context(Folder(out, SERVER, resume))
        server = stack.enter_context(ServerRun(config, folder, supplied, True, report))
        clients = []
        for name in config.client_names:
            folder = stack.enter_context(Folder(out, name, resume))
            clients.append(stack.enter_context(ClientRun(config, folder, supplied, True)).client)
        yield server, clients


def run_locally(
    config: Config,
    out: Path,
    resume: bool,
    report: Callable[[Progress], None],
    supplied: InMemoryInputs | None = None,
) -> dict[str, Any]:
    with open_parties(config, out, resume, report, supplied) as (server, clients):
        exchange(server, clients, server.traffic, server.tick)
        return server.finish()
