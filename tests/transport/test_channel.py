import time

import pytest
from threads import DEADLINE, Relay, until
from transport.echo import Echo, serving

from dpzv.errors import InputError
from dpzv.transport import grpc_server
from dpzv.transport.channel import Address
from dpzv.transport.grpc_client import Stream
from dpzv.transport.messages import Message

HELLO = Message("hello")


def nothing(kind):
    return 0


@pytest.mark.parametrize("text", ["7443", "host", ":7443", "host:http", "host:65536", "host:-1"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)


def test_an_ipv6_address_keeps_its_brackets():
    address = Address.parse("[::1]:7443")
    assert (address.host, address.is_loopback, str(address)) == ("::1", True, "[::1]:7443")


@pytest.mark.slow
def test_a_link_survives_idling_and_a_long_step_under_frequent_pings(monkeypatch):
    often = {**dict(grpc_server.KEEPALIVE), "grpc.keepalive_time_ms": 100}
    for module in "grpc_server", "grpc_client":
        monkeypatch.setattr(f"dpzv.transport.{module}.KEEPALIVE", tuple(often.items()))
    service = Echo()
    service.handle = lambda client, message: time.sleep(1.5 * message.step) or message
    with serving(service) as server, Relay(server.address) as relay:
        stream = Stream(relay.endpoint.address, "bank", None, DEADLINE)
        stream.ask(HELLO, nothing)
        ping = b"\x00\x00\x08\x06\x00\x00\x00\x00\x00"  # an HTTP/2 PING frame's header
        until(lambda: min(relay.up.count(ping), relay.down.count(ping)) > 5)
        assert stream.ask(Message("step", 1), nothing).step == 1
        stream.close()
