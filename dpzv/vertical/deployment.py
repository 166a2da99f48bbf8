"""One party in a process of its own, over gRPC. Simulation's processes run this too."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpzv.config import SERVER, Config
from dpzv.errors import InputError
from dpzv.runs.directory import Folder
from dpzv.runs.process import thread_share
from dpzv.runs.progress import Progress, ignore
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
) -> dict[str, Any]:
    """Run the server to the end, and return `result.json`. `announce` gets the bound address.

    `watch` is called often while clients are awaited, and may end the run by raising.
    """
    require_clients(config)
    with Folder(out, SERVER, resume) as folder:  # first, so that an early crash can be resumed
        from dpzv.vertical import serve as hosting
        from dpzv.vertical.finished import finished_result
        from dpzv.vertical.inputs import InMemoryInputs
        from dpzv.vertical.server import ServerRun

        if (result := finished_result(config, folder, InMemoryInputs())) is not None:
            return result
        set_threads(config, SERVER, endpoint.address.is_loopback)
        names, timeout = config.client_names, config.network.timeout
        with (
            ServerRun(config, folder, InMemoryInputs(), local, report) as run,
            hosting.listening(
                run, names, run.traffic, endpoint.address, endpoint.identity
            ) as listener,
        ):

            def tick() -> None:
                watch()
                run.tick()

            announce(listener.address)
            hosting.wait_for_clients(listener, run.server, timeout, tick, run.server.go_on_without)
            hosting.drain(run.staying, timeout)
            listener.stop()  # how long the refit takes depends on the labels
            return run.finish()


def join(
    config: Config,
    name: str,
    out: Path,
    endpoint: Endpoint | Callable[[], Endpoint],
    resume: bool,
    local: bool = False,
) -> None:
    """Run a client to the end. A callable `endpoint` is asked once the client's data is loaded."""
    require_client(config, name)
    with Folder(out, name, resume) as folder:
        from dpzv.transport.grpc_client import run_client
        from dpzv.vertical.client import ClientRun
        from dpzv.vertical.inputs import InMemoryInputs

        set_threads(config, name, callable(endpoint) or endpoint.address.is_loopback)
        with ClientRun(config, folder, InMemoryInputs(), local) as run:
            if not run.done:
                where, timeout = (
                    endpoint() if callable(endpoint) else endpoint,
                    config.network.timeout,
                )
                run_client(
                    run.client, where.address, where.identity, timeout, resume, lambda: run.done
                )
    logging.getLogger(f"dpzv.{name}").info("finished; the encoder is in %s", folder.path)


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
