"""A task of an exchange fails its attempt, and the next attempt may succeed."""

import asyncio

import pytest
import torch

from averager.exchange.exchange import Exchange
from averager.exchange.reducer import Reducer
from averager.peer import remote_lanes
from averager.peer.peer_service import PeerService
from averager_client import PeerError
from tests.crashes.conftest import CAUSE
from tests.support import average_together, filled, start, wait_until

TASKS = [
    (Exchange, "_upload"),
    (Exchange, "_download"),
    (Exchange, "_watch"),
    (Reducer, "_advance"),
    (remote_lanes, "_read_uploads"),
    (PeerService, "Reduce"),
]


def failures_seen_by(averager):
    return " ".join(failure["reason"] for failure in averager.status()["failures"])


@pytest.mark.parametrize(("owner", "name"), TASKS, ids=[name for _, name in TASKS])
def test_the_attempt_fails_with_the_cause_and_the_next_succeeds(sabotage, swarm, owner, name):
    sabotage.once(owner, name)
    trainers = swarm.trainers(2)

    results = average_together(trainers, tensors := filled(1, 3))

    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2
    assert [result.attempts for result in results] == [2, 2]
    assert f"{CAUSE}({name!r})" in failures_seen_by(trainers[0])


def test_so_it_does_when_the_ping_of_an_idle_lane_fails(sabotage, swarm, monkeypatch):
    read_uploads = remote_lanes._read_uploads

    async def stall_the_first_attempt(*arguments):
        await (read_uploads(*arguments) if sabotage.logged else asyncio.sleep(0))

    monkeypatch.setattr(remote_lanes, "_read_uploads", stall_the_first_attempt)
    monkeypatch.setattr("averager.exchange.exchange._CHECKS_BEFORE_PING", 1)
    sabotage.once(Exchange, "_ping")
    trainers = swarm.trainers(2)

    average_together(trainers, tensors := filled(1, 3))

    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2
    assert f"{CAUSE}('_ping')" in failures_seen_by(trainers[0])


def test_a_peer_that_fails_every_time_ends_its_own_call_and_the_others_go_on(sabotage, swarm):
    *healthy, broken = swarm.trainers(3, min_trainers=2, patience=60)
    sabotage.always(Exchange, "_upload", when=lambda exchange, _: broken._link.trainer.id in exchange._sources)
    own, tensors = torch.full((3,), 100.0), filled(1, 3)

    others = start(average_together, healthy, tensors)
    with pytest.raises(PeerError, match=f"failed unexpectedly: {CAUSE}"):
        broken.average(own)
    others.result()

    assert own.tolist() == [100] * 3
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2


def test_a_server_that_fails_every_time_tells_its_trainers(sabotage, swarm):
    server = swarm.server()
    trainer = swarm.trainer(peer=server.address, min_trainers=1)
    sabotage.always(Exchange, "_download")

    with pytest.raises(PeerError, match=f"failed unexpectedly: {CAUSE}"):
        trainer.average(torch.ones(3))
    wait_until(lambda: CAUSE in failures_seen_by(trainer), "the status shows the cause")
