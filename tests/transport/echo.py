"""The smallest service and caller, for tests of the link alone."""

from contextlib import contextmanager

from dpzv.transport.channel import Address
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_client import run_client
from dpzv.transport.grpc_server import GrpcServer
from dpzv.transport.messages import Message

ANY_PORT = Address("127.0.0.1", 0)


class Echo:
    def __init__(self, most=2**30):
        self.most = most
        self.heard = []

    def limit(self, client, kind):
        return self.most

    def handle(self, client, message):
        self.heard.append(client)
        return message


class Asker:
    def __init__(self, name, *requests):
        self.name = name
        self.requests = requests or [Message("hello")]
        self.answers = []

    def limit(self, kind):
        return 2**30

    def converse(self):
        for request in self.requests:
            self.answers.append((yield request))


@contextmanager
def serving(service, identity=None, address=ANY_PORT):
    grpc_server = GrpcServer(service, ["bank", "telecom"], Traffic(), address, identity)
    try:
        yield grpc_server
    finally:
        grpc_server.stop()


def call(address, *requests, name="bank", identity=None, timeout=60, returning=False):
    asker = Asker(name, *requests)
    run_client(asker, address, identity, timeout, returning, lambda: False)
    return asker.answers
