"""The kernel's own count of a run's bytes, to check ours against."""

import os
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dpzv.config import Config
from dpzv.transport.channel import Address
from dpzv.transport.grpc_client import run_client
from dpzv.transport.messages import Caller, Conversation
from dpzv.vertical import serve
from dpzv.vertical.in_memory import open_parties

_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


class _Staying:
    """A client that keeps its socket open at the end, until all have been read."""

    def __init__(self, caller: Caller, barrier: threading.Barrier) -> None:
        self.name, self.limit = caller.name, caller.limit
        self._caller = caller
        self._barrier = barrier

    def converse(self) -> Conversation:
        yield from self._caller.converse()
        self._barrier.wait()


def count_on_sockets(config: Config, out: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """(up, down) by our count, and by the kernel's. Every party is a thread of this process."""
    names, timeout, kernel = config.client_names, config.network.timeout, []
    with (
        open_parties(config, out) as (run, clients),
        ThreadPoolExecutor(len(names)) as pool,
        serve.listening(run, names, run.traffic, Address("127.0.0.1", 0), None) as listener,
    ):
        port = listener.address.port
        barrier = threading.Barrier(len(names), lambda: kernel.append(_received(port)), timeout)
        dialling = [
            pool.submit(
                run_client,
                _Staying(client, barrier),
                listener.address,
                None,
                5,
                False,
                lambda: False,
            )
            for client in clients
        ]
        serve.wait_for_clients(listener, run.server, timeout)
        for client in dialling:
            client.result(timeout)
    up, down = (
        sum(c.total() for c in side.values()) for side in (run.traffic.up, run.traffic.down)
    )
    return (up, down), kernel[0]


def _received(port: int) -> tuple[int, int]:
    """What this process's sockets have received at the server's port, and from it."""
    totals = [0, 0]
    if sys.platform == "linux":
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with (
                suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as s,
            ):
                info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                ports = s.getsockname()[1], s.getpeername()[1]
                if port in ports:
                    totals[ports.index(port)] += _BYTES_RECEIVED.unpack(info)[0]
    return totals[0], totals[1]
