"""Control streams that a follower carries to its leader for peers that cannot reach the leader themselves."""

from collections.abc import Iterator

from averager.swarm.effects import Dial, HangUp, Link, Send
from averager.swarm.state.peers import View
from averager.wire import pb

_MOST_TUNNELS = 32


class Tunnels:
    def __init__(self, view: View, new_links: Iterator[Link], leader_address: str, leader: str) -> None:
        self._view = view
        self._new_links = new_links
        self._leader = leader_address, leader
        self._other_end: dict[Link, Link] = {}  # in both directions

    def open(self, link: Link, hello: pb.Hello) -> None:
        if link not in self._other_end and len(self._other_end) < 2 * _MOST_TUNNELS:
            onward = next(self._new_links)
            self._other_end |= {link: onward, onward: link}
            self._view.effects.append(Dial(onward, *self._leader))
            hello.carrier = self._view.me.id

    def carry(self, link: Link, message: pb.Notice | pb.Order) -> bool:
        """Returns whether the link is one end of a tunnel."""
        if link in self._other_end:
            self._view.effects.append(Send(self._other_end[link], message))
        return link in self._other_end

    def on_closed(self, link: Link) -> None:
        if (other := self._other_end.pop(link, None)) is not None:
            del self._other_end[other]
            self._view.effects.append(HangUp(other))

    def close(self) -> None:
        self._view.effects += [HangUp(link) for link in self._other_end]
        self._other_end.clear()
