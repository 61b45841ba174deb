"""A contribution is counted, and its trainer is away for so long that its server no longer has the mean."""

import pytest

from averager.peer import trainer_service
from averager_client import PeerError
from tests.client.rounds.test_interrupted import SEVENS
from tests.support import average_together, filled, start, wait_until, wait_until_offered


@pytest.fixture
def server(swarm, monkeypatch):
    monkeypatch.setattr(trainer_service, "_MEAN_KEPT_SECONDS", 0)
    return swarm.server()


def lose_the_mean(far, relay, others):
    """Returns the far trainer's call, which goes on once the relay is reset."""
    relay.down.stall_at(SEVENS)
    pending = far.average_async(filled(7, shape=(100,)), weight=len(others))  # so that the mean is exact
    wait_until_offered(far)
    average_together(others, filled(*[7] * len(others), shape=(100,)))
    wait_until(lambda: relay.down.is_stalled)
    return pending


def test_it_joins_the_next_round_although_the_others_are_on_another_key_when_it_is_back(swarm, server, relay_to):
    relay = relay_to(server.address)
    *others, far = (swarm.trainer(peer=address, patience=60) for address in (*[server.address] * 2, relay.address))
    pending = lose_the_mean(far, relay, others)
    relay.reset()
    wait_until_offered(far)

    losses = start(average_together, others, filled(1, 3), key="loss")
    wait_until(lambda: pending.done() or "for 'trainer2' to call" in str(far.status()))
    assert not pending.done()
    with far.paused():  # which ends the others' wait for it, as `patience` would
        losses.result()
    result, _ = average_together(others, filled(1, 3, shape=(100,)))

    assert (pending.result().round, result.trainers) == (result.round, ("trainer0", "trainer1"))


def test_its_call_fails_if_the_others_cannot_leave_another_key_without_it(swarm, server, relay_to):
    relay = relay_to(server.address)
    near, far = (swarm.trainer(peer=address, patience=0) for address in (server.address, relay.address))
    pending = lose_the_mean(far, relay, [near])
    loss = near.average_async(filled(1), key="loss")

    relay.reset()
    with pytest.raises(PeerError, match="whose mean was lost"):
        pending.result()
    assert far.average(filled(3), key="loss").round == loss.result().round
