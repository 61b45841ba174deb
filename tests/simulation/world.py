"""A simulated swarm of real nodes, with everything around them restated.

Its moments, for `at_next`, are the kind of a control message being sent, "forecast", "head start", "exchange",
"staged", "commit", "abort" and "between phases".
"""

import dataclasses
import itertools
from dataclasses import dataclass, field

from averager.identity import name_prefix
from averager.swarm.roles.leader import Leader
from averager.v1 import swarm_pb2 as pb
from tests.simulation.environment import Environment
from tests.simulation.guarantees import Guarantees, require
from tests.simulation.network import unchanged
from tests.simulation.peer import Peer
from tests.simulation.trainer import Habits, Trainer


@dataclass
class Setup:
    """How a machine's owner starts it, each time."""

    join: list
    standalone: bool
    outbound_only: bool
    habits: list  # one for each trainer
    trainer_name: str
    invite: str
    features: tuple  # of its peer and its trainers
    bandwidth_mbps: float
    peer: Peer | None = None
    trainers: list = field(default_factory=list)


class World(Environment):
    peer_type = Peer

    def __init__(self, seed=0, *, traces_messages=False):
        super().__init__(seed, traces_messages=traces_messages)
        self.guarantees = Guarantees()
        self.setups = {}  # by machine
        self.peers = {}  # all that ever ran, by id
        self.trainers = {}  # likewise
        self._trainer_numbers = itertools.count(1)

    # Building.

    def add(
        self,
        name,
        *,
        join=(),
        habits=None,
        standalone=False,
        outbound_only=False,
        trainer_name=None,
        invite="",
        features=(),
        bandwidth_mbps=0,
        **link,
    ):
        """A machine that is not started yet. `join` holds machines' names."""
        machine = self.add_machine(name, **link)
        addresses = [f"{other}:7700" for other in join]
        habits = [Habits()] if habits is None else habits
        name = name_prefix(invite) + (trainer_name or name)
        self.setups[machine] = Setup(
            addresses, standalone, outbound_only, habits, name, invite, features, bandwidth_mbps
        )
        return machine

    def start(self, machine):
        """Also restarts. A server's trainers outlive it; an embedded peer's are new."""
        setup = self.setups[machine]
        if self.is_up(machine):
            return
        me = pb.PeerInfo(name=name_prefix(setup.invite) + machine.name, features=setup.features)
        me.id = _on_invite(f"{self.random.getrandbits(24):06x}-{machine.name}", setup.invite)
        me.standalone, me.bandwidth_mbps = setup.standalone, setup.bandwidth_mbps
        if setup.outbound_only:
            me.reachability = pb.REACHABILITY_OUTBOUND_ONLY
        else:
            me.address = machine.address
        self.log(machine.name, f"STARTS as {me.id}")
        setup.peer = self.peers[me.id] = self.peer_type(self, machine, me, setup.join)
        for trainer in self.trainers_on(machine):
            setup.peer.after(self.random.uniform(0, 0.5), trainer.attach, setup.peer)
        self.replace_trainers(machine)

    def replace_trainers(self, machine):
        """Starts those of a machine's trainers that are not running."""
        setup = self.setups[machine]
        earlier, setup.trainers = setup.trainers, []
        for habits, trainer in itertools.zip_longest(setup.habits, earlier):
            if trainer is None or not trainer.is_alive:
                trainer_id = _on_invite(f"{machine.name}#{next(self._trainer_numbers)}", setup.invite)
                trainer = Trainer(self, machine, trainer_id, setup.trainer_name, dataclasses.replace(habits))
                self.trainers[trainer_id] = trainer
                trainer.attach(setup.peer)
            setup.trainers.append(trainer)

    # Faults.

    def kill(self, machine):
        setup = self.setups[machine]
        if not self.is_up(machine):
            return
        self.log(machine.name, "IS KILLED")
        setup.peer.kill()
        for trainer in () if setup.standalone else self.trainers_on(machine):
            trainer.kill()
        machine.thaw()

    def close(self, machine):
        setup = self.setups[machine]
        if not self.is_up(machine) or setup.peer.is_leaving or machine.is_frozen:
            return
        self.log(machine.name, "CLOSES")
        for trainer in () if setup.standalone else self.trainers_on(machine):
            trainer.close()
        setup.peer.close(then=lambda: self.log(machine.name, "HAS EXITED"))

    def freeze(self, machine):
        if self.is_up(machine):
            self.guarantees.separate(machine, [other for other in self.setups if other is not machine])
            super().freeze(machine)

    def cut(self, sources, targets, *, one_way=False):
        for source in sources:
            self.guarantees.separate(source, targets)
        return super().cut(sources, targets, one_way=one_way)

    def reset(self, socket):
        self.guarantees.separate(socket.machine, [socket.other.machine])
        super().reset(socket)

    def on_refusal(self, sender, error):
        require(sender.garble is not unchanged, f"a message from {sender.name} was refused: {error}")
        self.log(sender.name, f"IS HUNG UP ON: {error}")

    # Looking.

    def is_up(self, machine):
        peer = self.setups[machine].peer
        return peer is not None and peer.is_alive

    def is_responsive(self, caller, machine):
        return not machine.is_frozen and self.network.can_dial(caller, machine)

    def node_on(self, machine):
        return self.setups[machine].peer.node

    def trainers_on(self, *machines):
        return [trainer for machine in machines for trainer in self.setups[machine].trainers if trainer.is_alive]

    def leaders(self):
        return [m for m in self.setups if self.is_up(m) and isinstance(self.node_on(m).role, Leader)]

    def is_one_swarm(self):
        """Whether all running peers hear one leader, and list exactly each other."""
        nodes = [setup.peer.node for setup in self.setups.values() if setup.peer and setup.peer.is_alive]
        if any(node.leadership is None or len(node.peers.roster) != len(nodes) for node in nodes):
            return False
        everyone, leaders = {node.peers.me.id for node in nodes}, {node.leadership.leader.id for node in nodes}
        return len(leaders) == 1 and all(node.peers.roster.keys() == everyone for node in nodes)


def _on_invite(member_id, invite):
    return f"{member_id}@{invite}" if invite else member_id
