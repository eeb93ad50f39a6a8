"""Writes a model with its weights inside, each of them straight from its tensor to the file.

Protobuf would first copy them all three times, which takes as long as the rest of an export. So it
serializes the model without them, and the three fields that enclose a weight are framed here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

_SMALLEST_STREAMED = 4096
_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes and messages
#: A stretch of the file.
Piece = bytes | ir.Tensor


def write_one_file(model: ir.Model, path: Path) -> None:
    """As `ir.save` without external data."""
    kind = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    if kind not in (None, "protobuf"):
        return ir.save(model, path)
    with _without_weights(model.graph) as weights:
        proto = ir.to_proto(model)
    initializers: list[Piece] = []
    for stored in proto.graph.initializer:
        data: list[Piece] = []
        if stored.name in weights:
            stored.ClearField("data_location")
            stored.ClearField("external_data")
            data = _field(stored.RAW_DATA_FIELD_NUMBER, [weights[stored.name]])
        contents = [stored.SerializeToString(), *data]
        initializers += _field(proto.graph.INITIALIZER_FIELD_NUMBER, contents)
    proto.graph.ClearField("initializer")
    graph = _field(proto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *initializers])
    proto.ClearField("graph")
    with open(path, "wb") as file:
        for piece in (proto.SerializeToString(), *graph):
            file.write(piece) if isinstance(piece, bytes) else piece.tofile(file)


@contextlib.contextmanager
def _without_weights(graph: ir.Graph) -> Iterator[dict[str, ir.Tensor]]:
    """Put a tensor without data in the place of each large one, and give those by name."""
    weights = {
        name: x
        for name, value in graph.initializers.items()
        if isinstance(x := value.const_value, ir.Tensor) and x.nbytes >= _SMALLEST_STREAMED
    }
    try:
        for name, x in weights.items():
            hollow = ir.ExternalTensor("absent", None, None, x.dtype, shape=x.shape, name=name)
            hollow.doc_string = x.doc_string
            hollow.metadata_props.update(x.metadata_props)
            graph.initializers[name].const_value = hollow
        yield weights
    finally:
        for name, x in weights.items():
            graph.initializers[name].const_value = x


def _field(number: int, contents: list[Piece]) -> list[Piece]:
    length = sum(len(x) if isinstance(x, bytes) else x.nbytes for x in contents)
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(length), *contents]


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([128 + low]) + _varint(rest) if rest else bytes([low])
