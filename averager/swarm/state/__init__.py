"""What a node knows in every role. Each fact has one owner, and changes only through that owner's methods."""

from typing import NamedTuple

from averager.swarm.state.chronicles import Chronicles
from averager.swarm.state.clock import Clock
from averager.swarm.state.directives import Directives
from averager.swarm.state.ledger import Ledger
from averager.swarm.state.outbox import Outbox
from averager.swarm.state.peers import KnownPeers
from averager.swarm.state.revocations import Revocations

__all__ = ["Chronicles", "Clock", "Directives", "KnownPeers", "Ledger", "NodeState", "Outbox", "Revocations"]


class NodeState(NamedTuple):
    clock: Clock
    outbox: Outbox
    peers: KnownPeers
    revocations: Revocations
    ledger: Ledger
    directives: Directives
    chronicles: Chronicles
