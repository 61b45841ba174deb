"""A keeper's place at its peer."""

from averager.identity import invite_of, new_id
from averager.peer.driver import Driver
from averager.peer.transfer import StateTransfer
from averager.swarm.state.chronicles import KnownChronicle
from averager.transport.pipes import Pipe
from averager.wire import pb
from averager.wire.features import KEEPER
from averager.wire.greetings import describe


class KeeperAttachment:
    def __init__(self, driver: Driver, transfer: StateTransfer, run: str) -> None:
        self.id, self.run = new_id(invite_of(driver.node.peers.me.id)), run
        self.updated, self.halt = driver.updated, driver.halt
        self._driver, self._node, self._transfer = driver, driver.node, transfer

    @property
    def head_status(self) -> pb.HeadStatus | None:
        hosted = self._node.member.keepers.get(self.id)
        return hosted.head_status if hosted else None

    @property
    def directive(self) -> pb.Directive | None:
        return self._node.directives.by_run.get(self.run)

    @property
    def why_unsupported(self) -> str:
        """Empty unless the leader is too old to know of keepers."""
        if (leadership := self._node.leadership) and KEEPER not in leadership.leader.features:
            return f"the leader, {describe(leadership.leader)}, lacks the feature {KEEPER!r}. Upgrade Averager there"
        return ""

    def publish(self, keeper: pb.Keeper) -> None:
        keeper.id, keeper.run = self.id, self.run
        hosted = self._node.member.keepers.get(self.id)
        if hosted is None or hosted.info != keeper:
            with self._driver.input(batched=True) as node:
                node.member.keep(keeper)

    def chronicle_of(self, history: pb.History) -> KnownChronicle | None:
        return self._node.chronicles.of(self.run, history)

    def restore_chronicle(self, chronicle: pb.Chronicle) -> None:
        if chronicle.history.origin:
            self._node.chronicles.learn(chronicle)

    def take(self, request: pb.StateRequest) -> Pipe:
        return self._transfer.take(request)

    async def next_request(self) -> tuple[pb.StateRequest, Pipe]:
        return await self._transfer.next_request(self.id)
