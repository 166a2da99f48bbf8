from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("kind", "step", "fields", "tensors", "data", "extensions")
    KIND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EXTENSIONS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    step: int
    fields: str
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    data: bytes
    extensions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., step: _Optional[int] = ..., fields: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., data: _Optional[bytes] = ..., extensions: _Optional[_Iterable[str]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "encoding", "shape")
    class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FLOAT32: _ClassVar[Tensor.Encoding]
        FLOAT16: _ClassVar[Tensor.Encoding]
        ROW_SCALED_INT8: _ClassVar[Tensor.Encoding]
        BYTES: _ClassVar[Tensor.Encoding]
        UINT64: _ClassVar[Tensor.Encoding]
        PACKED2: _ClassVar[Tensor.Encoding]
        PACKED4: _ClassVar[Tensor.Encoding]
        PACKED8: _ClassVar[Tensor.Encoding]
    FLOAT32: Tensor.Encoding
    FLOAT16: Tensor.Encoding
    ROW_SCALED_INT8: Tensor.Encoding
    BYTES: Tensor.Encoding
    UINT64: Tensor.Encoding
    PACKED2: Tensor.Encoding
    PACKED4: Tensor.Encoding
    PACKED8: Tensor.Encoding
    NAME_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    encoding: Tensor.Encoding
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., encoding: _Optional[_Union[Tensor.Encoding, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
