"""A whole run in this process, on the in-memory transport."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dpzv.config import Config
from dpzv.runs.directory import Folder
from dpzv.runs.process import simulating
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import VerticalResult
from dpzv.transport.codec import Traffic
from dpzv.transport.memory import exchange
from dpzv.transport.messages import Conversation, Service
from dpzv.vertical.client import Client
from dpzv.vertical.deployment import open_run
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.server import Server


@contextmanager
def open_parties(
    config: Config,
    out: Path,
    resume: bool = False,
    report: Callable[[Progress], None] = ignore,
    supplied: InMemoryInputs | None = None,
) -> Iterator[tuple[Server, list[Client]]]:
    supplied = supplied or InMemoryInputs()
    with ExitStack() as stack:
        run = stack.enter_context(open_run(config, out, resume))
        server = stack.enter_context(Server(config, run, supplied, True, report))
        clients = []
        for name in config.client_names:
            folder = stack.enter_context(Folder(out, name, resume))
            clients.append(stack.enter_context(Client(config, name, folder, supplied, True)))
        yield server, clients


def agree_plan(server: Service, clients: Sequence[Client], traffic: Traffic) -> None:
    """The clients join and the plan is frozen, but nothing about a row is sent or released."""
    exchange(server, [_Joining(client) for client in clients], traffic)


class _Joining:
    def __init__(self, client: Client) -> None:
        self.name, self.limit, self._client = client.name, client.limit, client

    def converse(self) -> Conversation:
        conversation = self._client.converse()
        request = next(conversation)
        while self._client.manifest is None:
            request = conversation.send((yield request))


def run_locally(
    config: Config,
    out: Path,
    resume: bool,
    report: Callable[[Progress], None],
    supplied: InMemoryInputs | None = None,
) -> VerticalResult:
    with simulating(), open_parties(config, out, resume, report, supplied) as (server, clients):
        exchange(server, clients, server.traffic, server.tick)
        return server.finish()
