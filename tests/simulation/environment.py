"""What every simulated world has: a clock, a network, the faults that can befall machines, and a transcript."""

import itertools
from random import Random

from tests.simulation.clock import Clock
from tests.simulation.guarantees import require
from tests.simulation.network import Machine, Network


class Environment:
    network_type = Network

    def __init__(self, seed=0, *, traces_messages=False):
        self.random = Random(seed)
        self.clock = Clock()
        self.network = self.network_type(self.clock, self.random)
        self.traces_messages = traces_messages
        self._lines = []
        self._traps = {}

    @property
    def machines(self):
        return list(self.network.machines.values())

    def add_machine(self, name, **link):
        machine = Machine(self.clock, name, **link)
        self.network.machines[machine.address] = machine
        return machine

    # Faults.

    def freeze(self, machine):
        self.log(machine.name, "FREEZES")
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
        return routes

    def isolate(self, *machines):
        return self.cut(machines, [other for other in self.machines if other not in machines])

    def mend(self, routes=None):
        self.log("network", "MENDS every cut" if routes is None else "MENDS a cut")
        self.network.cuts = set() if routes is None else self.network.cuts - routes
        self.network.retransmit()

    def reset(self, socket):
        """As when a NAT forgets a connection: both ends see it close, and both live on."""
        self.log("network", f"RESETS a connection of {socket.machine.name} and {socket.other.machine.name}")
        socket.reset()

    def at_next(self, moment, action):
        """Calls `action(machine)` just after some machine next reaches a moment of the protocol."""
        self._traps.setdefault(moment, []).append(action)

    def reach(self, moment, machine):
        for action in self._traps.pop(moment, ()):
            self.clock.after(0, action, machine)

    # Running and looking.

    def run(self, seconds):
        self.clock.run_until(lambda: False, seconds)

    def run_to(self, moments, *, within):
        """Returns the machine that first reaches one of the moments, or None if the time is up before."""
        machines = []
        for moment in moments:
            self.at_next(moment, machines.append)
        return machines[0] if self.clock.run_until(machines.__len__, within) else None

    def expect(self, what, condition, *, within):
        require(self.clock.run_until(condition, within), f"expected within {within:.3g} s: {what}")

    def log(self, who, text):
        self._lines.append((self.clock.now, who, text))

    @property
    def transcript(self):
        return "\n".join(f"{now:8.3f}  {who:<8}{text}" for now, who, text in self._lines)


def _names(machines):
    return ",".join(machine.name for machine in machines)
