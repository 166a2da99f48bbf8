import math
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.transport import codec, wire_pb2
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import Message, ProtocolError, as_octets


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


def test_encoding_copies_the_data_once():
    words = torch.zeros(2**21, dtype=torch.uint64)  # 16 MiB
    tracemalloc.start()
    frames = codec.encode(Message("sums", tensors={"a": words, "b": words}))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(frames) == 32
    assert peak < 40 * 2**20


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
    st.integers(0, 5),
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


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_words_travel_exactly_whatever_the_precision(precision):
    values = [[0, 256], [2**63, 2**64 - 1], [2**53 + 1, 1]]
    words = torch.tensor(values, dtype=torch.uint64)
    tensors = {"odd": as_octets(b"abc"), "turned": words.T, "none": words[:0]}
    back = decode(codec.encode(Message("step", tensors=tensors, precision=precision)))
    assert back.words("turned", (2, 3)).T.tolist() == values
    assert back.words("none", (0, 2)).dtype == torch.uint64
    for name, shape in ("odd", (3,)), ("turned", (3, 2)), ("absent", (1,)):
        with pytest.raises(ProtocolError, match="64-bit words"):
            back.words(name, shape)
    with pytest.raises(ProtocolError, match="as floats"):
        back.floats("turned", (2, 3))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint32, torch.bool, torch.cfloat])
def test_no_other_type_is_cut_to_fit(dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        codec.encode(Message("step", tensors={"t": torch.ones(1, dtype=dtype)}))


@pytest.mark.parametrize(
    ("head", "why"),
    [
        ({"kind": "ids"}, "'t' as bytes"),
        ({"kind": "rows"}, "'t' as bytes"),
        ({"kind": "blind"}, "'t' as bytes"),
        ({"kind": "x" * 33}, "kind or step"),
        ({"kind": "a\nb"}, "kind or step"),
        ({"step": 2**63}, "kind or step"),
        ({"fields": f'{{"a":{2**64}}}'}, "beyond 64 bits"),
        ({"fields": '{"a":[NaN]}'}, "not finite"),
        ({"fields": '{"a":1e999}'}, "not finite"),
        ({"fields": '{"a":"' + "x" * 2**20 + '"}'}, "more than 1 MiB"),
        ({"tensors": [{"name": "t", "shape": [1]}] * 2}, "tensors are malformed"),
    ],
)
def test_a_bad_head_is_refused_before_the_data_is_read(head, why):
    frame = wire_pb2.Frame(**{"kind": "step", "tensors": [{"name": "t", "shape": [9]}]} | head)
    with pytest.raises(ProtocolError, match=why):
        decode([frame.SerializeToString()])


def test_a_frame_cannot_be_padded():
    head = wire_pb2.Frame(kind="step", tensors=[{"name": "t", "shape": [9]}])
    padded = wire_pb2.Frame(data=b"x", fields=" " * 100)
    with pytest.raises(ProtocolError, match="more than data"):
        decode([head.SerializeToString(), padded.SerializeToString()])
