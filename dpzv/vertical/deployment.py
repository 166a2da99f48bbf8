"""One party in a process of its own, over gRPC. Simulation's processes run this too."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dpzv.config import SERVER, Config
from dpzv.config.settings import lasting_settings
from dpzv.errors import InputError
from dpzv.runs.directory import Folder
from dpzv.runs.lifecycle import Run
from dpzv.runs.process import importing, thread_share
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import VerticalResult
from dpzv.transport.channel import Address
from dpzv.transport.tls import Identity


@dataclass(frozen=True)
class Endpoint:
    """The server's address, and this party's identity: None for plain text."""

    address: Address
    identity: Identity | None


def serve(
    config: Config,
    out: Path,
    endpoint: Endpoint,
    resume: bool,
    local: bool = False,
    report: Callable[[Progress], None] = ignore,
    announce: Callable[[Address], None] = lambda address: None,
    watch: Callable[[], None] = lambda: None,
) -> VerticalResult:
    """Run the server to the end, and return `result.json`. `announce` gets the bound address.

    `watch` is called often while clients are awaited, and may end the run by raising.
    """
    require_clients(config)
    with open_run(config, out, resume) as run:  # first, so that an early crash can be resumed
        with importing():
            from dpzv.vertical.inputs import InMemoryInputs
            from dpzv.vertical.serve import drain, listening, wait_for_clients
            from dpzv.vertical.server import Server, finished_result

        if (result := finished_result(config, run, InMemoryInputs())) is not None:
            return result
        set_threads(config, SERVER, endpoint.address.is_loopback)
        names, timeout = config.client_names, config.network.timeout
        with (
            Server(config, run, InMemoryInputs(), local, report) as server,
            listening(server, names, server.traffic, endpoint.address, endpoint.identity) as link,
        ):

            def tick() -> None:
                watch()
                server.tick()

            announce(link.address)
            wait_for_clients(link, server, timeout, tick, server.go_on_without)
            drain(server.staying, timeout)
            link.stop()  # how long the refit takes depends on the labels
            return server.finish()


def join(
    config: Config,
    name: str,
    out: Path,
    endpoint: Endpoint | Callable[[], Endpoint],
    resume: bool,
    local: bool = False,
    report: Callable[[Progress], None] = ignore,
) -> None:
    """Run a client to the end. A callable `endpoint` is asked once the client's data is loaded."""
    require_client(config, name)
    with Folder(out, name, resume) as folder:
        with importing():
            from dpzv.transport.grpc_client import run_client
            from dpzv.vertical.backbones import import_libraries
            from dpzv.vertical.client import Client
            from dpzv.vertical.inputs import InMemoryInputs

        set_threads(config, name, callable(endpoint) or endpoint.address.is_loopback)
        import_libraries(config, name)
        with Client(config, name, folder, InMemoryInputs(), local, report) as client:
            if not client.done:
                where = endpoint() if callable(endpoint) else endpoint
                timeout = config.network.timeout
                run_client(
                    client, where.address, where.identity, timeout, resume, lambda: client.done
                )
    logging.getLogger(f"dpzv.{name}").info("finished; the encoder is in %s", folder.path)


def open_run(config: Config, out: Path, resume: bool) -> Run:
    return Run(config, lasting_settings(config, SERVER), out, resume)


def require_clients(config: Config) -> None:
    if not config.client_names:
        raise InputError("the config names no client. Add a [clients.NAME] section for each.")


def require_client(config: Config, name: str) -> None:
    if name not in config.client_names:
        known = ", ".join(config.client_names) or "none"
        raise InputError(f"{name!r} is an unknown client name: the config's clients are {known}")


def set_threads(config: Config, party: str, shared: bool) -> None:
    """Parties that meet on loopback share one machine's cores."""
    import torch

    share = thread_share(len(config.client_names) + 1 if shared else 1)
    torch.set_num_threads(config.party(party).threads or min(share, torch.get_num_threads()))
