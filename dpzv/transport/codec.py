"""Messages to frames and back, and counts of their bytes."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from dpzv.transport import wire_pb2 as wire
from dpzv.transport.messages import ID_KINDS, Message, ProtocolError
from dpzv.transport.quantisation import dequantise, quantise, quantised_size

_SERVICE = wire.DESCRIPTOR.services_by_name["Federation"]
SERVICE, METHOD = _SERVICE.full_name, _SERVICE.methods[0].name

# Ahead of an answer: it depends on another client, which has made progress.
WAIT_NOTICE = wire.Frame(kind="wait").SerializeToString()

FRAME_DATA = 2**20
_FRAME_HEADER = 16  # at most, around the data of a frame that holds nothing else
# gRPC puts a flag and a length before each frame. HTTP/2, TLS and TCP add more, uncounted.
_PREFIX = 5
_MOST_FIELD_CHARACTERS = 2**20
_NAME = re.compile(r"[\w.-]{1,32}", re.ASCII)
_MOST_TENSORS = _MOST_DIMENSIONS = 4
_MOST_EXTENSIONS = 32
_PACKED_BITS = {wire.Tensor.PACKED2: 2, wire.Tensor.PACKED4: 4, wire.Tensor.PACKED8: 8}
_ENCODINGS = {
    "fp32": wire.Tensor.FLOAT32,
    "fp16": wire.Tensor.FLOAT16,
    "int8": wire.Tensor.ROW_SCALED_INT8,
} | {f"packed{bits}": encoding for encoding, bits in _PACKED_BITS.items()}
_TYPES = {
    wire.Tensor.FLOAT32: torch.float32,
    wire.Tensor.FLOAT16: torch.float16,
    wire.Tensor.ROW_SCALED_INT8: torch.int8,
    wire.Tensor.BYTES: torch.uint8,
    wire.Tensor.UINT64: torch.uint64,
} | dict.fromkeys(_PACKED_BITS, torch.uint8)
_INTEGERS = {torch.uint8: wire.Tensor.BYTES, torch.uint64: wire.Tensor.UINT64}

_Spec = tuple[str, wire.Tensor.Encoding, tuple[int, ...]]  # a tensor's name, encoding and shape


class _Layout(NamedTuple):
    specs: tuple[_Spec, ...]
    sizes: tuple[int, ...]  # in bytes
    entries: int
    described: bytes  # a frame with only its list of tensors


def encode(message: Message) -> list[bytes]:
    head, layout = _head(message)
    parts: list[Tensor] = []
    for (_, encoding, _), tensor in zip(layout.specs, message.tensors.values(), strict=True):
        if tensor.numel():
            parts += _pack(tensor, encoding)
    chunks = _chunks(parts)
    head.data = next(chunks, b"")
    rest = (wire.Frame(data=chunk) for chunk in chunks)
    return [head.SerializeToString(), *(frame.SerializeToString() for frame in rest)]


def wire_size(message: Message) -> int:
    """The bytes that `Traffic` would count for this message, without packing its tensors."""
    head, layout = _head(message)
    data = sum(layout.sizes)
    chunks = [min(FRAME_DATA, data - start) for start in range(0, data, FRAME_DATA)]
    # Before a frame's data stand a tag of one byte, and its length at seven bits a byte.
    framed = sum(1 + math.ceil(chunk.bit_length() / 7) + chunk for chunk in chunks)
    return head.ByteSize() + framed + _PREFIX * max(len(chunks), 1)


def _head(message: Message) -> tuple[wire.Frame, _Layout]:
    """The first frame, without its data."""
    precision, specs = message.precision, []
    for name, tensor in message.tensors.items():
        if tensor.is_floating_point():
            encoding = _ENCODINGS[precision if isinstance(precision, str) else precision[name]]
        elif tensor.dtype in _INTEGERS:
            encoding = _INTEGERS[tensor.dtype]
        else:
            raise TypeError(
                f"{name!r} is {tensor.dtype}. Only floats, uint8 and uint64 can travel."
            )
        specs.append((name, encoding, tuple(tensor.shape)))
    layout = _layout(tuple(specs))
    head = wire.Frame.FromString(layout.described)
    head.kind, head.step = message.kind, message.step
    head.extensions.extend(message.extensions)
    if message.fields:
        head.fields = _ENCODER.encode(message.fields)
    return head, layout


@lru_cache(maxsize=256)
def _layout(specs: tuple[_Spec, ...]) -> _Layout:
    """A run's steps repeat a few of these."""
    tensors = [wire.Tensor(name=name, encoding=code, shape=shape) for name, code, shape in specs]
    return _Layout(
        specs,
        tuple(_size(encoding, shape) for _, encoding, shape in specs),
        sum(math.prod(shape) for _, _, shape in specs),
        wire.Frame(tensors=tensors).SerializeToString(),
    )


def decode(first: bytes, rest: Iterator[bytes], limit: Callable[[str], int]) -> Message:
    """`limit` gives the most entries for a kind of message. It is checked before `rest` is read."""
    head = _parse(first)
    if not _NAME.fullmatch(head.kind) or head.step >= 2**63:
        raise ProtocolError("a message's kind or step is malformed")
    fields, (specs, sizes, entries, _) = _fields(head.fields), _read_layout(head)
    if entries and entries > (allowed := limit(head.kind)):
        raise ProtocolError(f"a message holds {entries} entries, and the plan allows {allowed}")
    data, total, received = bytearray(head.data), sum(sizes), len(first) + _PREFIX
    while len(data) < total:
        frame = next(rest, b"")
        if not (more := _parse(frame).data):
            raise ProtocolError("a message ended early")
        if len(frame) > len(more) + _FRAME_HEADER:  # padding would pass for progress
            raise ProtocolError("a frame within a message holds more than data")
        data += more
        received += len(frame) + _PREFIX
    if len(data) > total:
        raise ProtocolError("a message holds more data than its shapes say")
    tensors, start = {}, 0
    for (name, encoding, shape), size in zip(specs, sizes, strict=True):
        tensors[name] = _unpack(data, start, encoding, shape)
        start += size
    extensions = tuple(head.extensions[:_MOST_EXTENSIONS])
    return Message(head.kind, head.step, fields, tensors, extensions=extensions, size=received)


def _parse(frame: bytes) -> wire.Frame:
    try:
        return wire.Frame.FromString(frame)
    except DecodeError:
        raise ProtocolError("a frame is malformed") from None


def _read_layout(head: wire.Frame) -> _Layout:
    # Each read of a protobuf field builds an object, so they are read once.
    specs = [
        (tensor.name, tensor.encoding, tuple(tensor.shape[: _MOST_DIMENSIONS + 1]))
        for tensor in head.tensors[: _MOST_TENSORS + 1]
    ]
    return _checked_layout(head.kind, tuple(specs))


@lru_cache(maxsize=256)
def _checked_layout(kind: str, specs: tuple[_Spec, ...]) -> _Layout:
    if (
        len(specs) > _MOST_TENSORS
        or len({name for name, _, _ in specs}) < len(specs)
        or not all(
            _NAME.fullmatch(name)
            and encoding in _TYPES
            and 0 < len(shape) <= _MOST_DIMENSIONS
            and max(shape) < 2**31
            for name, encoding, shape in specs
        )
    ):
        raise ProtocolError("a message's tensors are malformed")
    for name, encoding, _ in specs if kind in ID_KINDS else ():
        if encoding != wire.Tensor.BYTES:
            raise ProtocolError(f"a {kind!r} message must hold {name!r} as bytes")
    return _layout(specs)


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise ProtocolError("a message's fields hold an integer beyond 64 bits")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ProtocolError("a message's fields hold a number that is not finite")
    return value


# With options, `json.dumps` and `json.loads` would build one of these for every message.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_finite, parse_constant=_finite)


def _fields(text: str) -> dict[str, object]:
    if not text:
        return {}
    if len(text) > _MOST_FIELD_CHARACTERS:
        raise ProtocolError("a message's fields take more than 1 MiB")
    try:
        fields = _DECODER.decode(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ProtocolError("a message's fields are not a JSON object")
    return fields


def _size(encoding: wire.Tensor.Encoding, shape: tuple[int, ...]) -> int:
    entries = math.prod(shape)
    if entries and encoding in _PACKED_BITS:
        return quantised_size(shape[0], entries, _PACKED_BITS[encoding])
    scales = 2 * shape[0] if entries and encoding == wire.Tensor.ROW_SCALED_INT8 else 0
    return scales + entries * _TYPES[encoding].itemsize


def _chunks(tensors: list[Tensor]) -> Iterator[bytes]:
    """Their bytes, a frame's worth at a time, so that the frames are the only whole copy."""
    chunk = b""
    for tensor in tensors:
        octets = tensor.numpy(force=True).ravel().view("uint8")
        while len(octets):
            room = FRAME_DATA - len(chunk)
            chunk, octets = chunk + octets[:room].tobytes(), octets[room:]
            if len(chunk) == FRAME_DATA:
                yield chunk
                chunk = b""
    if chunk:
        yield chunk


def _pack(tensor: Tensor, encoding: wire.Tensor.Encoding) -> list[Tensor]:
    """A float too large for fp16 arrives as inf, and its row then counts as nothing."""
    if encoding in _PACKED_BITS:
        floats = tensor.float().numpy(force=True).reshape(len(tensor), -1)
        return [torch.from_numpy(quantise(floats, _PACKED_BITS[encoding]))]
    if encoding != wire.Tensor.ROW_SCALED_INT8:
        return [tensor.to(_TYPES[encoding], memory_format=torch.contiguous_format)]
    rows = tensor.reshape(len(tensor), -1)
    # A scale for each row: one for the batch would let a row change the others.
    # 126 leaves room for the scale's own rounding.
    scales = (rows.abs().amax(1, keepdim=True) / 126).bfloat16()
    entries = (rows / scales.float()).nan_to_num_(0, 0, 0).round_()
    return [scales.view(torch.int16), entries.to(torch.int8, memory_format=torch.contiguous_format)]


def _unpack(
    data: bytearray, start: int, encoding: wire.Tensor.Encoding, shape: tuple[int, ...]
) -> Tensor:
    def read(offset: int, dtype: torch.dtype, count: int) -> Tensor:
        if offset % dtype.itemsize:  # torch needs aligned memory
            return torch.frombuffer(data[offset : offset + count * dtype.itemsize], dtype=dtype)
        return torch.frombuffer(data, dtype=dtype, count=count, offset=offset)

    entries, integral = math.prod(shape), encoding in _INTEGERS.values()
    if not entries:
        if math.prod(size for size in shape if size) >= 2**59:
            raise ProtocolError("a message's tensors are malformed")
        return torch.empty(shape, dtype=_TYPES[encoding] if integral else torch.float32)
    if encoding in _PACKED_BITS:
        octets = np.frombuffer(data, np.uint8, _size(encoding, shape), start)
        floats = dequantise(octets, shape[0], entries, _PACKED_BITS[encoding])
        return torch.from_numpy(floats.reshape(shape))
    if encoding == wire.Tensor.ROW_SCALED_INT8:
        scales = read(start, torch.bfloat16, shape[0]).float()
        rows = read(start + 2 * shape[0], torch.int8, entries).view(shape[0], -1)
        return rows.float().mul_(scales[:, None]).view(shape)
    values = read(start, _TYPES[encoding], entries).view(shape)
    return values if integral else values.float()


class Traffic:
    """The codec as the server uses it, with the bytes counted by client and kind of message."""

    def __init__(self) -> None:
        self.up: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.down: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def read(
        self, first: bytes, rest: Iterator[bytes], limit: Callable[[str], int]
    ) -> tuple[Message, int]:
        """A request and its size, which `answer` books."""
        message = decode(first, rest, limit)
        return message, message.size

    def answer(self, client: str, request_size: int, message: Message) -> list[bytes]:
        frames = encode(message)
        self.up[client][message.kind] += request_size
        self.down[client][message.kind] += _wire_size(frames)
        return frames


def _wire_size(frames: Iterable[bytes]) -> int:
    return sum(len(frame) + _PREFIX for frame in frames)
