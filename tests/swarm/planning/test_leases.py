"""No position is handed to two trainers that live, wherever the leader dies."""

import itertools

from averager.wire import pb
from averager.wire.features import own_features
from tests.simulation.world import World
from tests.swarm.scenes import start_swarm


def keep_claiming(trainer, leases):
    peer, serials = trainer.peer, itertools.count(1)

    def claim_next():
        claim = pb.Claim(cursor=pb.Cursor(length=10**6, seed=ord(trainer.info.name)), serial=next(serials), count=10)
        hosted = peer.member.trainers[trainer.id]
        peer.act(peer.member.claim, trainer.id, claim)
        peer.until(
            lambda: hosted.lease_for(claim),
            lambda: (leases.append(hosted.lease_for(claim)), peer.after(0.01, claim_next)),
        )

    claim_next()


def test_the_leader_may_die_at_any_event():
    for events in range(40):
        world = World()
        trainers = start_swarm(world, "abcd", {name: {"features": own_features()} for name in "abcd"})
        leases = {trainer.info.name: [] for trainer in trainers}
        for trainer in trainers:
            keep_claiming(trainer, leases[trainer.info.name])
        world.expect("the point", itertools.chain([False] * events, [True]).__next__, within=1)
        world.kill(trainers[0].machine)
        world.run(0.5)

        survivors = [lease for name in "bcd" for lease in leases[name]]
        positions = [position for lease in survivors for position in range(lease.start, lease.stop)]
        assert len(set(positions)) == len(positions) > 300
        assert len({lease.seed for lease in survivors}) == 1
