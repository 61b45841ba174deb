"""A vector on its way between a trainer and a peer in another process, at the end that receives it."""

from averager.compression.staging import Budget, EncodedVector
from averager.errors import ProtocolError
from averager.transport.frames import ChunkMessage, unpack
from averager.transport.streams import Stream
from averager.wire import pb
from averager.wire.manifests import ManifestBuilder

_BYTES_AN_ENTRY = 256  # that Python adds


async def receive_manifest(stream: Stream, budget: Budget) -> tuple[list[pb.TensorSpec], object]:
    """Also returns the manifest's claim on the budget, which the caller holds while it holds the manifest."""
    builder, claims = ManifestBuilder(), []
    while (submission := await stream.expect(pb.Submission)).HasField("manifest"):
        builder.add(submission.manifest)
        claims.append(budget.allocate(submission.ByteSize() + _BYTES_AN_ENTRY * (1 + len(submission.manifest.tensors))))
        if submission.manifest.last:
            return builder.specs, claims
    raise ProtocolError("the manifest lacks its last page")


async def receive_values(stream: Stream, kind: type[ChunkMessage], vector: EncodedVector, values: int) -> bool:
    """Returns whether they all came."""
    received = 0
    while received < values and (data := await stream.receive_bytes()) is not None:
        chunk, _ = unpack(kind, data)
        if chunk.offset != received or chunk.stop > values:
            raise ProtocolError(f"expected values from {received} on, found {chunk.offset} to {chunk.stop} of {values}")
        received = vector.put(chunk).stop
    return received == values
