"""Messages that carry a chunk, made and read without protobuf ever holding its values.

Protobuf would copy them five times on their way. But two messages end to end parse as one, so a frame is a message
with the values alone, written by hand, and then one with all the rest. Any other order of fields is read too.
"""

from typing import TypeVar

from averager.compression.chunks import Encoded
from averager.wire import pb
from averager.wire.checks import parse

ChunkMessage = TypeVar("ChunkMessage", bound=pb.Chunk | pb.Upload | pb.Submission | pb.Answer)

_LENGTH_DELIMITED = 2


def unpack(kind: type[ChunkMessage], data: bytes) -> tuple[Encoded, ChunkMessage]:
    """The checked chunk, and the message that carried it."""
    start, stop = _find_values(kind, data)
    chunk = _chunk_in(message := parse(kind, data[stop:]))
    values = chunk.values or memoryview(data)[start:stop]
    return Encoded.checked(chunk.offset, chunk.dtype, values, chunk.scales), message


def pack(message: ChunkMessage, chunk: Encoded) -> bytes:
    inner = _chunk_in(message)
    inner.offset, inner.dtype, inner.scales = chunk.offset, chunk.dtype, bytes(chunk.scales)
    return b"".join([_head(type(message), len(chunk.values)), chunk.values, message.SerializeToString()])


def _chunk_in(message: pb.Chunk | pb.Upload | pb.Submission | pb.Answer) -> pb.Chunk:
    return message if isinstance(message, pb.Chunk) else message.chunk


def _head(kind: type[ChunkMessage], size: int) -> bytes:
    inner = _field_head(pb.Chunk.VALUES_FIELD_NUMBER, size)
    outer = kind.DESCRIPTOR.fields_by_name.get("chunk")
    return _field_head(outer.number, len(inner) + size) + inner if outer else inner


def _field_head(number: int, size: int) -> bytes:
    """A tag, and a length that is padded to three bytes so that the values lie aligned."""
    return bytes([number << 3 | _LENGTH_DELIMITED, size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14 & 0x7F])


def _find_values(kind: type[ChunkMessage], data: bytes) -> tuple[int, int]:
    """An empty range at the start, unless the frame begins as `pack` begins one."""
    start = len(_head(kind, 0))
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[start - 3 : start]))
    is_packed = start + size <= min(len(data), 2**21) and data.startswith(_head(kind, size))
    return (start, start + size) if is_packed else (0, 0)
