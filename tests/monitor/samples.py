"""Hand-built statuses, and a way to serve them."""

import http.client
import math
from contextlib import AsyncExitStack, contextmanager

from averager.config.address import Address
from averager.monitor.hosts import HostCheck
from averager.transport.interfaces import bind
from averager.v1 import peer_pb2 as pb
from averager.v1 import swarm_pb2, tensor_pb2, training_pb2
from tests.support import DEADLINE_SECONDS, on_peer_loop

# Markup for a browser, for rich and for a terminal, a forged line, and a reversal of the text that follows.
ODD_NAME = '<img src=x onerror="alert(1)">[red]:smile:[/nothing]\x1b[2J\nERROR\u202e'
ODD_NAME_SHOWN = r'<img src=x onerror="alert(1)">[red]:smile:[/nothing]\x1b[2J\nERROR\u202e'


def busy_status():
    """A server that leads and hosts a fast trainer, which waits for a slow one behind NAT."""
    hub = swarm_pb2.PeerInfo(id="h", name="hub", address="127.0.0.1:7700", standalone=True)
    laptop = swarm_pb2.PeerInfo(
        id="l",
        name="laptop",
        bandwidth_mbps=20,
        reachability=swarm_pb2.REACHABILITY_OUTBOUND_ONLY,
        unreachable_reason="no answer",
    )
    status = pb.Status(
        asked="h",
        roster=swarm_pb2.Roster(leadership=swarm_pb2.Leadership(leader=hub, term=3), peers=[hub, laptop]),
        peers=[pb.PeerStatus(id="l"), pb.PeerStatus(id="h", measured_mbps=800, saturated=True, share=1)],
        runs=[pb.RunStatus(name="gpt", min_trainers=2, rounds=41, last_round_seconds=0.25)],
        failures=[pb.Failure(age_seconds=300, reason="an older one"), pb.Failure(age_seconds=7, reason="a newer one")],
    )
    activity = swarm_pb2.Activity(
        source_dtypes=[tensor_pb2.DTYPE_BFLOAT16],
        compression="int8",
        rounds=40,
        step=1200,
        samples_per_second=512,
        bytes_sent=3_000_000,
        encoded_bytes=2_000_000,
        fp32_bytes=8_000_000,
        communication_seconds=30,
        compute_seconds=10,
    )
    fast = status.trainers.add(peer="h", trainer=swarm_pb2.Trainer(run="gpt", name="fast", activity=activity))
    fast.waiting.add(key="loss", reason="waiting for 'slow'")
    status.trainers.add(peer="l", awaited_seconds=28, trainer=swarm_pb2.Trainer(run="gpt", name="slow"))
    return status


def learning_status():
    """The kept run logs a loss and an accuracy, and credits three names."""
    status = busy_status()
    add_keeper(status, "h", "gpt", [(1100, 1199)], step=1200, disk_bytes=900_000_000)
    run, steps = status.runs[0], range(8, 1201, 8)
    run.head.step, run.head.samples, run.idle_seconds = 1200, 96_000, 2
    run.chronicle.credits.update(fast=60_000, slow=12_000, ada=24_000)
    for name, first, last in ("accuracy", 0.0, 0.5), ("loss", 5.5, 2.25):
        means = [last + (first - last) * math.exp((8 - step) / 150) for step in steps]
        run.chronicle.curves.add(name=name, steps=steps, means=means)
        run.chronicle.metrics.add(name=name, mean=last, samples=80)
    return status


def steered(status, **controls):
    directive = training_pb2.Directive(run="gpt", era=1, controls=controls)
    status.roster.directives.add(directive=directive.SerializeToString())
    return status


def kept_status():
    """The hub keeps the busy run, and one that nobody trains. The laptop's keeper of the busy run is stuck."""
    status = busy_status()
    add_keeper(status, "h", "gpt", [(64, 64), (1100, 1199)], step=1200, disk_bytes=900_000_000)
    add_keeper(status, "l", "gpt", [(990, 1000)], at_head=False, disk_bytes=300_000_000, trouble="the disk is full")
    add_keeper(status, "h", "vit", [(1, 12)], disk_bytes=5000)
    return status


def add_keeper(status, peer, run, restorable=(), *, step=None, at_head=True, **fields):
    """It has saved the last of its restorable steps."""
    saved_step = restorable[-1][1] if restorable else 0
    keeper = swarm_pb2.Keeper(run=run, saved_step=saved_step, history={"step": step or saved_step}, **fields)
    keeper.restorable.extend(swarm_pb2.StepRange(first=first, last=last) for first, last in restorable)
    status.keepers.add(keeper=keeper, peer=peer, at_head=at_head)


def odd_status():
    """Every text that another machine can choose is `ODD_NAME`."""
    status = busy_status()
    status.troubles.append(ODD_NAME)
    status.runs[0].name = status.failures[0].reason = ODD_NAME
    for peer in status.roster.peers:
        peer.name = peer.address = peer.unreachable_reason = ODD_NAME
    for line in status.trainers:
        line.trainer.run = line.trainer.activity.compression = ODD_NAME
        line.waiting.add(key=ODD_NAME, reason=ODD_NAME)
    status.trainers[0].trainer.name = ODD_NAME
    add_keeper(status, "h", ODD_NAME, trouble=ODD_NAME)
    run = status.runs[0]
    run.chronicle.credits[ODD_NAME] = 5
    run.lost.add(name=ODD_NAME)
    for name in ODD_NAME[:64], ODD_NAME[-64:]:
        run.chronicle.curves.add(name=name, steps=[1, 2], means=[1, 2])
        run.chronicle.metrics.add(name=name, mean=2, samples=1)
    return status


@contextmanager
def on_a_port(serving, *arguments):
    """Runs `web.serving` or `site.monitoring` on the peers' loop, and yields its address."""
    stack = AsyncExitStack()
    with bind(Address("127.0.0.1", 0)) as listener:
        address = Address(*listener.getsockname())
        on_peer_loop(stack.enter_async_context(serving(listener, HostCheck(address), *arguments)))
        try:
            yield address
        finally:
            on_peer_loop(stack.aclose())


def fetch(address, path, method="GET", **headers):
    """The response, with its body as `text`."""
    connection = http.client.HTTPConnection(*address, timeout=DEADLINE_SECONDS)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()
