"""Rounds of a large swarm on modelled links: `python -m tests.simulation.scale`.

Every link has 100 Mbit/s each way, the leader's too. Control messages queue for their sender's link, chunks take as
long as their reducer's link needs, and the leader is busy for as long as its code runs here.
"""

import argparse
import gc
import time
from collections import Counter
from contextlib import contextmanager

from averager.swarm.roles.leader import Leader
from averager.wire.features import own_features
from tests.simulation.network import Network, ignore
from tests.simulation.peer import Peer
from tests.simulation.trainer import Habits
from tests.simulation.world import World

BYTES_A_SECOND = 100e6 / 8
HEADER_BYTES = 110  # that gRPC, HTTP/2, TLS, TCP, IP and Ethernet put around a message
VALUES = 2**18  # 1 MiB, as PowerSGD leaves of a small model
WARMUP_ROUNDS, ROUNDS = 2, 2


class QueueingNetwork(Network):
    def __init__(self, clock, random):
        super().__init__(clock, random)
        self.messages, self.bytes = Counter(), Counter()  # by machine and direction
        self._free_at = Counter()

    def delay(self, source, target, message=None):
        if isinstance(message, bytes):
            for end in (source, "out"), (target, "in"):
                self.messages[end] += 1
                self.bytes[end] += len(message)
            seconds = (len(message) + HEADER_BYTES) / BYTES_A_SECOND
            self._free_at[source] = max(self._free_at[source], self.clock.now) + seconds
        return max(self._free_at[source] - self.clock.now, 0) + super().delay(source, target)


class BusyPeer(Peer):
    cpu_seconds = _free_at = 0.0  # as leader

    def __init__(self, *arguments):
        super().__init__(*arguments)
        for name in "update", "on_notice":
            setattr(self.node, name, self._charged()(getattr(self.node, name)))

    def _seconds_until_update(self):
        return max(self._free_at - self.world.clock.now, 0)

    @contextmanager
    def _charged(self):
        start = time.process_time()
        yield
        if isinstance(self.node.role, Leader):
            self.cpu_seconds += (seconds := time.process_time() - start)
            self._free_at = max(self._free_at, self.world.clock.now) + seconds


class LargeWorld(World):
    peer_type, network_type = BusyPeer, QueueingNetwork

    def __init__(self):
        super().__init__()
        self.guarantees.on_mean = ignore  # it compares every trainer with every other


def start_swarm(size):
    """Returns once rounds have head starts."""
    world, habits = LargeWorld(), Habits(min_trainers=size, compute_seconds=None, shape=(VALUES, 1))
    lanes_seconds = 4 * VALUES * (size - 1) / BYTES_A_SECOND  # a reducer's link carries its share for everyone
    for number in range(size):
        world.add(f"m{number}", join=["m0"], habits=[habits], transfer_seconds=lanes_seconds, features=own_features())
        world.start(world.machines[-1])
        world.run(0.02)
    world.run(6)  # for the last roster
    for _ in range(WARMUP_ROUNDS):
        take_round(world)
    return world


def take_round(world, *, varies_weights=False):
    trainers = world.trainers_on(*world.machines)
    for trainer in trainers if varies_weights else ():
        trainer.habits.weight = 32.0 * world.random.randint(8, 24)
    waiting = [trainer.average() for trainer in trainers]

    def have_results():
        while waiting and waiting[-1].plan:
            waiting.pop()
        return not waiting

    world.expect("a result for every trainer", have_results, within=600)


def costs_of_a_round(world, **options):
    """Its seconds, and the leader's CPU seconds, messages in and out, and bytes in and out."""
    leader, network = world.machines[0], world.network

    def totals():
        traffic = (counter[leader, way] for counter in (network.messages, network.bytes) for way in ("in", "out"))
        return world.clock.now, world.setups[leader].peer.cpu_seconds, *traffic

    before = totals()
    for _ in range(ROUNDS):
        take_round(world, **options)
    assert world.leaders() == [leader]
    return [(end - start) / ROUNDS for start, end in zip(before, totals(), strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[32, 100, 320, 1000])
    gc.disable()  # the leader would be charged for going through the objects of all the other peers
    print("peers  weights  round s  leader's CPU s  messages in    out  MB in    out")
    for size in parser.parse_args().sizes:
        swarm = start_swarm(size)
        for weights in "equal", "varying":
            seconds, cpu, notices, orders, bytes_in, bytes_out = costs_of_a_round(
                swarm, varies_weights=weights != "equal"
            )
            print(
                f"{size:5}  {weights:>7}  {seconds:7.2f}  {cpu:14.3f}  {notices:11.0f}  {orders:5.0f}  "
                f"{bytes_in / 1e6:5.2f}  {bytes_out / 1e6:5.3f}",
                flush=True,
            )
