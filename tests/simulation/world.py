"""A simulated swarm: its machines, the faults that can befall them, and the transcript of what happened."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from random import Random

from averager.identity import name_prefix
from averager.swarm.roles.leader import Leader
from averager.v1 import swarm_pb2 as pb
from tests.simulation.clock import Clock
from tests.simulation.guarantees import Guarantees, require
from tests.simulation.network import Machine, Network, unchanged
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
    peer: Peer | None = None
    trainers: list = field(default_factory=list)


class World:
    peer_type, network_type = Peer, Network

    def __init__(self, seed=0, *, traces_messages=False):
        self.random = Random(seed)
        self.clock = Clock()
        self.network = self.network_type(self.clock, self.random)
        self.guarantees = Guarantees()
        self.traces_messages = traces_messages
        self.setups = {}  # by machine
        self.peers = {}  # all that ever ran, by id
        self.trainers = {}  # likewise
        self._lines = []
        self._traps = {}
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
        **link,
    ):
        """A machine that is not started yet. `join` holds machines' names."""
        machine = Machine(self.clock, name, **link)
        self.network.machines[machine.address] = machine
        addresses = [f"{other}:7700" for other in join]
        habits = [Habits()] if habits is None else habits
        self.setups[machine] = Setup(
            addresses, standalone, outbound_only, habits, name_prefix(invite) + (trainer_name or name), invite, features
        )
        return machine

    def start(self, machine):
        """Also restarts. A server's trainers outlive it; an embedded peer's are new."""
        setup = self.setups[machine]
        if self.is_up(machine):
            return
        me = pb.PeerInfo(name=name_prefix(setup.invite) + machine.name, features=setup.features)
        me.id = _on_invite(f"{self.random.getrandbits(24):06x}-{machine.name}", setup.invite)
        me.standalone = setup.standalone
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
            self.log(machine.name, "FREEZES")
            self.guarantees.separate(machine, [other for other in self.setups if other is not machine])
            machine.freeze()

    def thaw(self, machine):
        if machine.is_frozen:
            self.log(machine.name, "WAKES")
            machine.thaw(timers_first=self.random.random() < 0.5)

    def cut(self, sources, targets, *, one_way=False):
        """Returns what to pass to `mend`."""
        self.log("network", f"CUT {_names(sources)} {'→' if one_way else '↔'} {_names(targets)}")
        routes = set(itertools.product(sources, targets))
        routes |= set() if one_way else set(itertools.product(targets, sources))
        self.network.cuts |= routes
        for source in sources:
            self.guarantees.separate(source, targets)
        return routes

    def isolate(self, *machines):
        return self.cut(machines, [other for other in self.setups if other not in machines])

    def mend(self, routes=None):
        self.log("network", "MENDS every cut" if routes is None else "MENDS a cut")
        self.network.cuts = set() if routes is None else self.network.cuts - routes
        self.network.retransmit()

    def at_next(self, moment, action):
        """Calls `action(machine)` just after some machine next reaches a moment of the protocol.

        A moment is the kind of a control message being sent, "exchange", "staged", "commit", "abort" or
        "between phases".
        """
        self._traps.setdefault(moment, []).append(action)

    def reach(self, moment, machine):
        for action in self._traps.pop(moment, ()):
            self.clock.after(0, action, machine)

    def on_refusal(self, sender, error):
        require(sender.garble is not unchanged, f"a message from {sender.name} was refused: {error}")
        self.log(sender.name, f"IS HUNG UP ON: {error}")

    # Running and looking.

    def run(self, seconds):
        self.clock.run_until(lambda: False, seconds)

    def expect(self, what, condition, *, within):
        require(self.clock.run_until(condition, within), f"expected within {within:.3g} s: {what}")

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

    def log(self, who, text):
        self._lines.append((self.clock.now, who, text))

    @property
    def transcript(self):
        return "\n".join(f"{now:8.3f}  {who:<8}{text}" for now, who, text in self._lines)


def _on_invite(member_id, invite):
    return f"{member_id}@{invite}" if invite else member_id


def _names(machines):
    return ",".join(machine.name for machine in machines)
