"""uvicorn on a thread of its own, with a deadline for every wait."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from dpzv.errors import InputError
from dpzv.serving.access import Access
from dpzv.transport.channel import Address
from dpzv.transport.tls import CHAIN_FILE, KEY_FILE

_MOST_CONNECTIONS = 512  # further ones get a 503
_IDLE_SECONDS = 30
_GRACE_SECONDS = 5


class _Connection(H11Protocol):
    """uvicorn itself would wait for ever for the end of a request's headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(object())

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def _watch(self, earlier: object) -> None:
        if self.cycle is earlier and (self.cycle is None or self.cycle.response_complete):
            self.transport.abort()
        else:
            self._watchdog = self.loop.call_later(_IDLE_SECONDS, self._watch, self.cycle)


@contextmanager
def answering(app: FastAPI, access: Access) -> Iterator[tuple[Address, threading.Thread]]:
    """Yields the bound address and the thread. Requests under way at the end may finish."""
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a caller may put anything in a URL
        server_header=False,
        proxy_headers=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        ssl_certfile=access.certs and access.certs / CHAIN_FILE,
        ssl_keyfile=access.certs and access.certs / KEY_FILE,
        ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
    )
    config.load()
    server = uvicorn.Server(config)
    with _bind(access.address) as listener:
        address = Address(access.address.host, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address, thread
        finally:
            server.should_exit = True
            thread.join(2 * _GRACE_SECONDS)


def _bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {address}: {error.strerror}. Choose another."
        ) from error
    # Connections inherit it. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
