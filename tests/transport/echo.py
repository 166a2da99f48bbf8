"""The smallest service and caller, for tests of the link alone."""

from contextlib import contextmanager

from dpzv.transport.channel import Address
from dpzv.transport.dialer import dial
from dpzv.transport.hub import Hub
from dpzv.transport.messages import Message
from dpzv.transport.traffic import Traffic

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
    hub = Hub(service, ["bank", "telecom"], Traffic(), address, identity)
    try:
        yield hub
    finally:
        hub.stop()


def call(address, *requests, name="bank", identity=None, timeout=60, returning=False):
    asker = Asker(name, *requests)
    dial(asker, address, identity, timeout, returning, lambda: False)
    return asker.answers
