"""A task that has no attempt to fail halts its peer. Its trainers get the cause, and the other peers see it die."""

import asyncio
import socket

import pytest
import torch

from averager.config.address import Address
from averager.monitor import site
from averager.monitor.hosts import HostCheck
from averager.peer.driver import Driver, _SendQueue
from averager.peer.peer import Peer
from averager.peer.trainer_service import TrainerService
from averager.security.authority import Authority
from averager.security.invites import write_invite
from averager.swarm.node import Node
from averager.transport.dialer import Dialer
from averager.transport.streams import Call
from averager.wire import pb
from averager_client import PeerError
from tests.client.optim.learners import Learner, alone, batch, mlp, train
from tests.crashes.conftest import CAUSE
from tests.support import SECRET, average_together, filled, on_peer_loop, start, wait_until, wait_until_offered

HALTED = f"The peer failed unexpectedly: .*{CAUSE}"


def node_of(averager):
    return averager._link._peer.driver.node


def peers_seen_by(averager):
    return {peer["name"] for peer in averager.status()["peers"]}


@pytest.mark.parametrize("place", [0, 2], ids=["leader", "follower"])
@pytest.mark.parametrize("method", ["advance", "update"])
def test_a_failure_in_the_node_ends_a_waiting_call_and_the_others_go_on(sabotage, swarm, method, place):
    others = swarm.trainers(3, min_trainers=2, patience=60)
    broken = others.pop(place)
    call = start(broken.average, torch.ones(3))
    wait_until_offered(broken)

    sabotage.once(Node, method, when=lambda node, *_: node is node_of(broken))

    with pytest.raises(PeerError, match=HALTED):
        call.result()
    with pytest.raises(PeerError, match=HALTED):
        broken.average(torch.ones(3))
    average_together(others, tensors := filled(1, 3))
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2


FOLLOWERS_TASKS = {
    "greeting": (Dialer, "greet", lambda _, address, greeting, seconds: greeting.peer.name == "broken"),
    "dialling": (Driver, "_follow", lambda *_: True),
    "reading": (Driver, "_read", lambda *arguments: isinstance(arguments[-1], Call)),
    "writing": (_SendQueue, "drain_into", lambda _, stream: isinstance(stream, Call)),
    "taking an order": (Node, "on_order", lambda *_: True),
}


@pytest.mark.parametrize("task", FOLLOWERS_TASKS)
def test_a_failure_on_the_way_to_the_leader_halts_that_peer_alone(sabotage, swarm, task):
    leader = swarm.trainer(min_trainers=1, patience=60)
    sabotage.once(*FOLLOWERS_TASKS[task])
    broken = swarm.trainer(name="broken", join=leader.address)

    with pytest.raises(PeerError, match=HALTED):
        broken.average(torch.ones(3))
    wait_until(lambda: peers_seen_by(leader) == {"trainer0"}, "the leader is alone")
    assert leader.average(torch.ones(3)).trainers == ("trainer0",)


def test_a_failure_while_watching_an_invite_halts_the_peer(sabotage, swarm):
    authority = Authority(SECRET)
    invite = write_invite(authority.invite("ada", authority.holder("x").expires.replace(year=9000)))
    sabotage.once(Peer, "_leave_on_expiry")

    with pytest.raises(PeerError, match=HALTED):
        swarm.trainer(secret=invite, join=()).average(torch.ones(3))


def test_a_failure_while_passing_on_a_snapshot_halts_the_peer(sabotage, swarm):
    train([veteran := alone(swarm)], 1)
    newcomer = Learner(swarm.trainer(min_trainers=1), mlp(seed=1))
    sabotage.once(Call, "receive", when=lambda _, kind: kind is pb.StateChunk)

    with pytest.raises(PeerError, match=HALTED):
        newcomer.optimizer.sync()
    veteran.step(batch(1))
    assert veteran.optimizer.swarm_step == 2


def test_a_server_stops_with_the_cause_when_a_trainers_heartbeats_fail(sabotage, swarm):
    server = swarm.server()
    serving = start(on_peer_loop, server._peer.run_until(asyncio.Event()))
    sabotage.once(TrainerService, "_exchange_heartbeats")

    attaching = start(swarm.trainer, peer=server.address)

    with pytest.raises(PeerError, match=HALTED):
        serving.result()
    server.close()
    attaching.result().close()


def test_a_server_stops_with_the_cause_when_its_dashboard_cannot_sample(sabotage, swarm, monkeypatch):
    peer = swarm.server()._peer
    monkeypatch.setattr(site, "SAMPLE_SECONDS", 0.01)

    async def serve():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            hosts = HostCheck(Address(*listener.getsockname()))
            async with site.monitoring(listener, hosts, site.Site(), peer.driver.status, peer.driver.halt):
                sabotage.once(site.Site, "show")
                await peer.run_until(asyncio.Event())

    with pytest.raises(PeerError, match=HALTED):
        on_peer_loop(serve())
