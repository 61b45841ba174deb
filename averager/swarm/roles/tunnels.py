"""Control streams that a follower carries to its leader for peers that cannot reach the leader themselves."""

from collections.abc import Iterator

from averager.swarm.effects import Dial, HangUp, Send, StreamId
from averager.swarm.state import Outbox
from averager.wire import pb

_MOST_TUNNELS = 32


class Tunnels:
    def __init__(self, outbox: Outbox, stream_ids: Iterator[StreamId], leader_address: str, leader: str) -> None:
        self._outbox = outbox
        self._stream_ids = stream_ids
        self._leader = leader_address, leader
        self._other_end: dict[StreamId, StreamId] = {}  # in both directions

    def open(self, stream: StreamId) -> None:
        if stream not in self._other_end and len(self._other_end) < 2 * _MOST_TUNNELS:
            onward = next(self._stream_ids)
            self._other_end |= {stream: onward, onward: stream}
            self._outbox.emit(Dial(onward, *self._leader))

    def carry(self, stream: StreamId, message: pb.Notice | pb.Order) -> bool:
        """Returns whether the stream is one end of a tunnel."""
        if stream in self._other_end:
            self._outbox.emit(Send(self._other_end[stream], message))
        return stream in self._other_end

    def on_closed(self, stream: StreamId) -> None:
        if (other := self._other_end.pop(stream, None)) is not None:
            del self._other_end[other]
            self._outbox.emit(HangUp(other))

    def close(self) -> None:
        self._outbox.emit(*map(HangUp, self._other_end))
        self._other_end.clear()
