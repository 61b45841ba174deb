"""Rounds of a large swarm on modelled links: `python -m tests.simulation.scale`.

Links have 100 Mbit/s each way, and the leader has 1 Gbit/s for its orders. Control messages queue for their sender's
link, chunks take as long as their reducer's link needs, and the leader is busy for as long as its code runs here.
"""

import argparse
import time
from collections import Counter

from averager.swarm.roles.leader import Leader
from tests.simulation.network import Network, ignore
from tests.simulation.peer import Peer
from tests.simulation.trainer import Habits
from tests.simulation.world import World

BYTES_A_SECOND = 100e6 / 8
VALUES = 2**18  # 1 MiB, as PowerSGD leaves of a small model
ROUNDS = 2


class QueueingNetwork(Network):
    def __init__(self, clock, random):
        super().__init__(clock, random)
        self.messages, self.bytes = Counter(), Counter()  # by machine and direction
        self._free_at = Counter()

    def delay(self, source, target, message=None):
        if isinstance(message, bytes):
            self.messages.update([(source, "out"), (target, "in")])
            self.bytes[source, "out"] += len(message)
            speed = 10 * BYTES_A_SECOND if source.name == "m0" else BYTES_A_SECOND
            self._free_at[source] = max(self._free_at[source], self.clock.now) + len(message) / speed
        return max(self._free_at[source] - self.clock.now, 0) + super().delay(source, target)


class BusyPeer(Peer):
    _free_at = 0.0

    def _seconds_until_update(self):
        return max(self._free_at - self.world.clock.now, 0)

    def _update(self):
        start = time.process_time()
        super()._update()
        if isinstance(self.node.role, Leader):
            self._free_at = self.world.clock.now + time.process_time() - start


class LargeWorld(World):
    peer_type, network_type = BusyPeer, QueueingNetwork

    def __init__(self):
        super().__init__()
        self.guarantees.on_mean = ignore  # it compares every trainer with every other


def measure(size):
    world, habits = LargeWorld(), Habits(min_trainers=size, compute_seconds=None, shape=(VALUES, 1))
    lanes_seconds = 4 * VALUES * (size - 1) / BYTES_A_SECOND  # a reducer's link carries its share for everyone
    machines = [world.add(f"m{n}", join=["m0"], habits=[habits], transfer_seconds=lanes_seconds) for n in range(size)]
    for machine in machines:
        world.start(machine)
    leader, trainers = machines[0], world.trainers_on(*machines)
    _round(world, trainers)
    world.run(20)  # for the rosters of the start to drain
    world.network.messages.clear()
    world.network.bytes.clear()
    start = world.clock.now
    plan = [_round(world, trainers) for _ in range(ROUNDS)][-1]
    seconds, reducers, network = (world.clock.now - start) / ROUNDS, len(plan.shares), world.network
    assert world.leaders() == [leader]
    print(
        f"{size:5}  {seconds:7.2f}  {lanes_seconds / reducers:8.2f}  {1 + (size - 2) / reducers:18.1f}  "
        f"{network.messages[leader, 'in'] / ROUNDS:20.0f}  {network.messages[leader, 'out'] / ROUNDS:5.0f}  "
        f"{network.bytes[leader, 'out'] / ROUNDS / 1e6:6.2f}  {size - 1:7}",
        flush=True,
    )


def _round(world, trainers):
    waiting = [trainer.average() for trainer in trainers]
    first = waiting[0]

    def have_results():
        while waiting and waiting[-1].plan:
            waiting.pop()
        return not waiting

    world.expect("a result for every trainer", have_results, within=600)
    return first.plan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[32, 128, 256, 1000])
    print("peers  round s  chunks s  vectors sent, most  leader's messages in    out  MB out  streams")
    for size in parser.parse_args().sizes:
        measure(size)
