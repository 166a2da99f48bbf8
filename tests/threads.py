"""Deployed parties as threads of the test process, and a TCP relay between them."""

import socket
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress

from dpzv.cli import app
from dpzv.config import SERVER, load_config
from dpzv.runs.process import Interrupted
from dpzv.transport.channel import Address
from dpzv.vertical import deployment
from dpzv.vertical.deployment import Endpoint
from dpzv.vertical.open.client import OpenClient
from simulations.federation import LOOPBACK, free_port

DEADLINE = 120


def background(work, *arguments, **options):
    """A daemon thread, so that a party left waiting by a failed test cannot hang the suite."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def finish(*futures):
    """The first one's result, once all have ended well."""
    ended, running = wait(futures, DEADLINE, FIRST_EXCEPTION)
    for future in ended:
        future.result()
    assert not running, "a party is still running"
    return futures[0].result()


def die_after(monkeypatch, client, steps):
    """End a client's thread as SIGTERM would, once, when it has applied that many steps."""
    exchange, doomed = OpenClient._exchange, [(client, steps)]

    def die_before_the_next(side, *arguments):
        if (side.name, side.training.step) in doomed:
            doomed.clear()
            raise Interrupted("SIGTERM")
        return exchange(side, *arguments)

    monkeypatch.setattr(OpenClient, "_exchange", die_before_the_next)


class Threads:
    """Each party has its own run directory. Without certificates, so that a relay can read."""

    def __init__(self, config, folder, settings=None):
        self.path, self.folder = config, folder
        self.settings = {"network.timeout": DEADLINE, "data.matching": "plain"} | (settings or {})
        self.endpoint = Endpoint(Address(LOOPBACK, free_port()), None)

    def config(self, settings=None):
        return load_config(self.path, self.settings | (settings or {}))

    def out(self, party):
        return self.folder / party

    def files(self, party):
        return self.out(party) / party

    def serve(self, settings=None, resume=False):
        config, out = self.config(settings), self.out(SERVER)
        return background(lambda: deployment.serve(config, out, self.endpoint, resume).as_dict())

    def join(self, name, settings=None, resume=False, endpoint=None):
        config, out = self.config(settings), self.out(name)
        return background(deployment.join, config, name, out, endpoint or self.endpoint, resume)

    def command(self, party, *more):
        """`dpzv server` or `dpzv client`, with `more` options."""
        role = (
            ["server", "--listen"] if party == SERVER else ["client", "--name", party, "--server"]
        )
        words = [*role, self.endpoint.address, self.path, "--insecure", *more]
        words += [f"--set={key}={value}" for key, value in self.settings.items()]
        return background(app, list(map(str, words)), standalone_mode=False)

    def run(self, resume=False):
        clients = [self.join(name, resume=resume) for name in self.config().client_names]
        return finish(self.serve(resume=resume), *clients)


class Relay:
    """Passes bytes to and from a server on loopback, and keeps a copy of both directions."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server((LOOPBACK, 0))
        self._links = []
        self.endpoint = Endpoint(Address(*self._listener.getsockname()), None)
        self.up, self.down = bytearray(), bytearray()
        background(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self.cut()
        for link in self._listener, *self._links:
            link.close()

    def cut(self):
        _shut(*self._links)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._links += [near, far]
            background(_pump, near, far, self.up)
            background(_pump, far, near, self.down)


def _pump(source, sink, copy):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(2**16):
            copy.extend(data)
            sink.sendall(data)
    _shut(source, sink)


def _shut(*links):
    for link in links:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
