import socket
import threading
import time

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from threads import DEADLINE, Relay, background, until
from transport.echo import Echo, call, serving

from dpzv.errors import InputError
from dpzv.transport import codec, wire_pb2
from dpzv.transport.channel import NAME_KEY, Address
from dpzv.transport.grpc_client import NameInUse, ServerStopped, Stream
from dpzv.transport.messages import Message, ProtocolError
from simulations.federation import LOOPBACK

HELLO = Message("hello")
DIRECT = [("grpc.enable_http_proxy", 0)]


def nothing(kind):
    return 0


def test_an_oversized_message_is_refused_by_its_shapes_alone():
    head = wire_pb2.Frame(kind="fill")
    head.tensors.add(name="embeddings", shape=[2**20, 2**20])  # 4 TB
    service, ended = Echo(most=1000), threading.Event()

    def frames():
        yield head.SerializeToString()
        ended.wait(DEADLINE)  # the stream stays open, and no data ever comes

    with serving(service) as server, grpc.insecure_channel(str(server.address), DIRECT) as channel:
        method = channel.stream_stream(f"/{codec.SERVICE}/{codec.METHOD}")
        with pytest.raises(grpc.RpcError, match="the plan allows 1000"):
            next(method(frames(), metadata=[(NAME_KEY, "bank")], timeout=DEADLINE))
        ended.set()
        assert not service.heard
        assert call(server.address)  # the server carries on


@pytest.mark.parametrize("host", [LOOPBACK, "localhost"])
def test_a_port_that_another_server_has_is_an_error(host):
    with (
        serving(Echo()) as first,
        pytest.raises(InputError, match=r"cannot listen on .*already in use"),
        serving(Echo(), address=Address(host, first.address.port)),
    ):
        pass


def test_a_port_is_not_shared_even_with_a_program_that_offers_to():
    with (
        socket.create_server((LOOPBACK, 0), reuse_port=True) as other,
        pytest.raises(InputError, match="already in use"),
        serving(Echo(), address=Address(*other.getsockname())),
    ):
        pass


@pytest.mark.parametrize("service", ["", "dpzv.v1.Federation"])
def test_the_standard_health_service_follows_the_server(service):
    request, status = health_pb2.HealthCheckRequest(service=service), health_pb2.HealthCheckResponse
    with serving(Echo()) as server, grpc.insecure_channel(str(server.address), DIRECT) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(request, timeout=DEADLINE).status == status.SERVING
        server.stop()
        with pytest.raises(grpc.RpcError):
            health.Check(request, timeout=DEADLINE)


def test_an_unknown_name_is_refused():
    with serving(Echo()) as server, pytest.raises(InputError, match="'shop' is an unknown name"):
        call(server.address, name="shop")


@pytest.mark.slow
@pytest.mark.parametrize("returning", [False, True])
def test_a_second_live_client_of_a_name_is_refused(returning):
    with serving(Echo()) as server:
        first = Stream(server.address, "bank", None, DEADLINE)
        first.ask(HELLO, nothing)
        with pytest.raises(NameInUse, match="another client named 'bank' is already connected"):
            call(server.address, timeout=1.9, returning=returning)
        assert first.ask(HELLO, nothing).kind == "hello"
        first.close()
        assert call(server.address, returning=True)


def test_time_that_the_server_spends_busy_is_not_a_clients_silence():
    service = Echo()
    service.handle = lambda client, message: time.sleep(1.2) or message
    start = time.monotonic()
    with serving(service) as server:
        call(server.address)
        assert server.stalled_for("telecom") <= time.monotonic() - start - 1.2


@pytest.mark.parametrize("place", ["limit", "handle", "encode"])
def test_the_text_of_a_server_side_error_never_reaches_a_client(place):
    def fail(*_):
        raise ValueError("row 7 has the label 'ill'")

    class Unwritable(dict):
        items = fail

    service = Echo()
    if place == "encode":
        service.handle = lambda client, message: Message("fill", tensors=Unwritable())
    else:
        setattr(service, place, fail)
    with serving(service) as server, Relay(server.address) as relay:
        request = Message("fill", tensors={"embeddings": torch.ones(1)})
        client = background(call, relay.endpoint.address, request)
        until(lambda: server.failure is not None)
        server.stop("a fixed text")
        error = client.exception(DEADLINE)
    assert "row 7" in str(server.failure)
    assert isinstance(error, ServerStopped)
    assert str(error) == "the server ended the run: a fixed text"
    assert b"row 7" not in relay.down


def test_a_steps_limit_is_asked_for_once_and_holds_from_then_on():
    service, asked = Echo(), []
    service.limit = lambda client, kind: asked.append((client, kind)) or 5
    step, fill = (Message(kind, tensors={"t": torch.ones(5)}) for kind in ("step", "fill"))
    with serving(service) as server:
        call(server.address, step, fill, step, fill)
        call(server.address, step, name="telecom")
        with pytest.raises(ProtocolError, match="holds 6 entries, and the plan allows 5"):
            call(server.address, Message("step", tensors={"t": torch.ones(6)}), returning=True)
    assert asked == [("bank", "step"), ("bank", "fill"), ("bank", "fill"), ("telecom", "step")]
