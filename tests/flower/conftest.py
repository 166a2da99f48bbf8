import socket
from contextlib import ExitStack

import pytest

from dpzv.transport.certificates import issue


@pytest.fixture
def free_address():
    """Each port stays bound but idle, so that only a server which asks for it can get it."""
    with ExitStack() as held:

        def reserve():
            holder = held.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{holder.getsockname()[1]}"

        yield reserve


@pytest.fixture
def run_config(federation, tmp_path, free_address):
    issue(tmp_path / "certs", ["127.0.0.1"], ["bank", "telecom"])
    return {
        "config": str(federation),
        "out": str(tmp_path / "run"),
        "listen": free_address(),
        "certs": str(tmp_path / "certs" / "server"),
    }


@pytest.fixture
def node_configs(federation, tmp_path, run_config):
    """The bank names only its table. The telecom has a config of its own."""
    sources = {
        "bank": {"dpzv.data": str(federation.parent / "bank.csv")},
        "telecom": {"dpzv.config": str(federation)},
    }
    return {
        name: {
            "dpzv.name": name,
            "dpzv.server": run_config["listen"],
            "dpzv.certs": str(tmp_path / "certs" / name),
            "dpzv.out": str(tmp_path / f"{name}-out"),
            **source,
        }
        for name, source in sources.items()
    }
