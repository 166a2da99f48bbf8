import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.parties.messages import Message, ProtocolError, as_octets
from dpzv.transport import codec, wire_pb2
from dpzv.transport.traffic import Traffic


def decode(frames, limit=10**9):
    return codec.decode(frames[0], iter(frames[1:]), lambda kind: limit)


def through(tensor, precision):
    return decode(
        codec.encode(Message("step", tensors={"t": tensor}, precision=precision))
    ).tensors["t"]


@pytest.mark.parametrize(
    ("precision", "error", "size"), [("fp32", 0, 4), ("fp16", 5e-4, 2), ("int8", 5e-3, 1)]
)
def test_round_trip_over_several_frames(precision, error, size):
    values = torch.randn(3001, 200, 3) * torch.logspace(-2, 2, 3001)[:, None, None]
    tensors = {"odd": as_octets(b"abc"), "none": torch.zeros(0, 4), "values": values}
    frames = codec.encode(Message("step", 7, {"batch": 1}, tensors, precision))
    back = decode(frames)
    assert (back.kind, back.step, back.fields, back.octets("odd")) == (
        "step",
        7,
        {"batch": 1},
        b"abc",
    )
    assert back.tensors["none"].shape == (0, 4)
    largest = values.abs().amax((1, 2), keepdim=True)
    assert ((back.tensors["values"] - values).abs() <= error * largest).all()
    assert len(frames) > 1
    assert max(map(len, frames)) < 2**20 + 200
    assert sum(map(len, frames)) == pytest.approx(size * values.numel(), rel=0.005)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("wild", [0.0, 1e30, math.nan, math.inf])
def test_one_row_never_changes_how_another_is_coded(precision, wild):
    rows = torch.randn(4, 5)
    changed = torch.cat([rows[:3], torch.full((1, 5), wild)])
    assert torch.equal(through(changed, precision)[:3], through(rows, precision)[:3])
    assert math.isfinite(wild) or not through(changed, precision)[3].isfinite().any()


def test_shapes_are_refused_before_their_data_is_read():
    def unread():
        raise AssertionError("the data must not be read")
        yield

    head = wire_pb2.Frame(kind="step", tensors=[{"name": "t", "shape": [2**30, 2**30]}])
    with pytest.raises(ProtocolError, match="the plan allows 100"):
        codec.decode(head.SerializeToString(), unread(), lambda kind: 100)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 2**31 - 1, 2**63]), max_size=5),
    st.integers(0, 4),
    st.binary(max_size=13),
    st.sampled_from(["", "{}", "[]", "{", "[" * 5000]),
    st.binary(max_size=2),
)
def test_any_frame_is_decoded_or_refused(shape, encoding, data, fields, junk):
    tensor = {"name": "t", "encoding": encoding, "shape": shape}
    frame = wire_pb2.Frame(kind="step", fields=fields, tensors=[tensor], data=data)
    try:
        message = decode([frame.SerializeToString() + junk], limit=100)
    except ProtocolError:
        return
    assert list(message.tensors["t"].shape) == shape


def test_traffic_counts_every_frame_with_its_grpc_prefix():
    traffic, request = Traffic(), codec.encode(Message("fill", tensors={"t": torch.ones(300_000)}))
    _, size = traffic.read(request[0], iter(request[1:]), lambda kind: 300_000)
    (answer,) = traffic.answer("bank", size, Message("fill"))
    assert traffic.up["bank"] == {"fill": sum(map(len, request)) + 2 * 5}
    assert traffic.down["bank"] == {"fill": len(answer) + 5}
