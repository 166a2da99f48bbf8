import pytest
import torch
from threads import DEADLINE, Relay
from transport.echo import Echo, call, serving

from dpzv.errors import RunError
from dpzv.transport.channel import Address
from dpzv.transport.grpc_client import LinkLost, Stream
from dpzv.transport.messages import Message, ProtocolError
from simulations.federation import LOOPBACK, free_port

HELLO = Message("hello")


def nothing(kind):
    return 0


def test_messages_far_above_4_mb_pass_both_ways():
    values = torch.randn(4096, 3000)  # 49 MB
    with serving(Echo()) as server:
        (answer,) = call(server.address, Message("fill", tensors={"embeddings": values}))
    assert torch.equal(answer.tensors["embeddings"], values)


def test_a_client_refuses_an_oversized_answer():
    with serving(Echo()) as server:
        stream = Stream(server.address, "bank", None, DEADLINE)
        with pytest.raises(ProtocolError, match="the plan allows 0"):
            stream.ask(Message("step", tensors={"reply": torch.ones(5)}), nothing)
        stream.close()


def test_a_client_gives_up_on_an_absent_server_at_its_deadline():
    with pytest.raises(RunError, match=r"'bank' has not reached the server .* for 0.3 s"):
        call(Address(LOOPBACK, free_port()), timeout=0.3)


def test_a_link_that_always_breaks_at_one_place_does_not_renew_the_deadline():
    class Cutting(Echo):
        def handle(self, client, message):
            return relay.cut() if message.kind == "fill" else message

    with (
        serving(Cutting()) as server,
        Relay(server.address) as relay,
        pytest.raises(RunError, match="has not reached the server"),
    ):
        call(relay.endpoint.address, HELLO, Message("fill"), timeout=0.3)


def test_a_stream_ends_if_no_answer_ever_comes():
    service = Echo()
    service.handle = lambda client, message: None
    with serving(service) as server:
        stream = Stream(server.address, "bank", None, answer_timeout=0.3)
        with pytest.raises(LinkLost):
            stream.ask(HELLO, nothing)
        stream.close()
