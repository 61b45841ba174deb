"""What a leader sends and does must grow in line with its swarm. These are counts, so no machine changes them."""

import pytest

from averager.swarm.planning.scheduler import Scheduler
from averager.wire import pb
from tests.simulation import scale
from tests.swarm.scenes import start_swarm


def test_four_times_the_peers_cost_the_leader_about_four_times_the_bytes(monkeypatch):
    monkeypatch.setattr(scale.time, "process_time", float)
    small, large = (scale.costs_of_a_round(scale.start_swarm(size))[-1] for size in (16, 64))
    assert large < 5 * small


@pytest.mark.parametrize("keys", [100, 400])
def test_offers_that_trickle_in_do_not_each_cost_a_look_at_all_keys(world, monkeypatch, keys):
    _, trainer = start_swarm(world, "ab")
    updates, update = [], Scheduler.update
    monkeypatch.setattr(Scheduler, "update", lambda *arguments: updates.append(update(*arguments)))
    for key in range(keys):
        offer = pb.Offer(trainer=trainer.id, key=str(key), serial=1, weight=1, values=256, wire_dtype=pb.DTYPE_FLOAT32)
        trainer.peer.act(trainer.peer.member.offer, offer)
        world.run(0.001)
    world.run(0.5)
    assert keys <= len(updates) < 10 * keys
