"""The size of an Arrow body once unpacked. pyarrow tells it only by unpacking, so this reads the flatbuffers."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

# The positions of fields in their tables, from Arrow's File.fbs and Message.fbs.
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 3


def unpacked_sizes(body: bytes) -> Iterator[int]:
    """The bytes that each compressed buffer will take. It starts with that number."""
    for message in _messages(body):
        if message.type not in ("record batch", "dictionary"):
            continue
        data = message.metadata.to_pybytes()
        batch = _child(data, _number("<I", data, 0), _MESSAGE_HEADER)
        if message.type == "dictionary":
            batch = _child(data, batch, _DICTIONARY_DATA)
        if _child(data, batch, _BATCH_COMPRESSION):
            for start, length in _structs("<qq", data, _child(data, batch, _BATCH_BUFFERS)):
                if length:
                    yield max(_number("<q", message.body, start), 0)  # -1 marks one that was left as it is


def _messages(body: bytes) -> Iterator[Any]:
    if not body.startswith(b"ARROW1"):
        yield from pa.ipc.MessageReader.open_stream(body)
        return
    footer = body[-10 - _number("<i", body, len(body) - 10) : -10]
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for start, *_ in _structs("<qi4xq", footer, _child(footer, _number("<I", footer, 0), field)):
            yield pa.ipc.read_message(pa.py_buffer(body).slice(start))


def _child(data: bytes, table: int, field: int) -> int:
    """Where the table or vector in a table's field starts, or 0 if it is absent."""
    offsets, entry = table - _number("<i", data, table), 4 + 2 * field
    offset = _number("<H", data, offsets + entry) if entry < _number("<H", data, offsets) else 0
    return offset and table + offset + _number("<I", data, table + offset)


def _structs(layout: str, data: bytes, vector: int) -> Iterator[tuple[int, ...]]:
    size = vector and _number("<I", data, vector) * struct.calcsize(layout)
    return struct.iter_unpack(layout, data[vector + 4 : vector + 4 + size])


def _number(layout: str, data: bytes, place: int) -> int:
    return int(struct.unpack_from(layout, data, place)[0])
