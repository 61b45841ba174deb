"""Machines of several releases in one swarm. The newer ones here have a codec that the others lack."""

import pytest

from averager.wire import pb
from averager.wire.formats import FORMATS, Format
from tests.simulation.trainer import Habits
from tests.swarm.scenes import average, finish, reducers

TINY = 99
NEWER = ("codec tiny",)
NEW_TRAINER = {"features": NEWER, "habits": [Habits(compute_seconds=None, wire_dtype=TINY)]}
OLD_TRAINER = {"habits": [Habits(compute_seconds=None)]}
OLD_SERVER = {"standalone": True, "habits": []}
NEW_SERVER = {**OLD_SERVER, "features": NEWER}


@pytest.fixture(autouse=True)
def _tiny_codec(monkeypatch):
    monkeypatch.setitem(FORMATS, TINY, Format("tiny", TINY, value_bytes=64))


def start(world, **machines):
    """One after another, so that the first leads at the start."""
    started = [world.add(name, join=list(machines)[:1], **options) for name, options in machines.items()]
    for machine in started:
        world.start(machine)
        world.run(1)
    assert world.is_one_swarm()
    return started


def refusal_of(world, machine):
    (call,) = average(world, *world.trainers_on(machine))
    assert call.refusal.fault == pb.FAULT_PEER
    return call.refusal.reason


def test_a_peer_that_lacks_the_codec_gets_no_share_of_it_but_of_other_rounds(world):
    start(world, a=NEW_SERVER, b=OLD_SERVER, c=NEW_TRAINER, d=NEW_TRAINER, e=NEW_TRAINER)
    trainers = list(world.trainers.values())

    assert "b" not in reducers(world, average(world, *trainers)[0])
    for trainer in trainers:
        trainer.habits.wire_dtype = pb.DTYPE_FLOAT32
    assert "b" in reducers(world, average(world, *trainers)[0])


@pytest.mark.parametrize(
    ("machines", "named"),
    [
        ({"a": OLD_SERVER, "b": NEW_TRAINER, "c": NEW_TRAINER}, "peer 'a' at a:7700"),
        ({"a": NEW_SERVER, "b": NEW_TRAINER, "c": OLD_TRAINER}, "trainer 'c'"),
    ],
    ids=["leader", "fellow"],
)
def test_a_call_is_refused_with_the_feature_and_the_machine_that_lacks_it(world, machines, named):
    _, caller, _ = start(world, **machines)
    world.traces_messages = True

    assert f"the feature 'codec tiny', which {named} lacks" in refusal_of(world, caller)
    assert world.is_one_swarm()
    old = next(name for name, options in machines.items() if "features" not in options)
    assert not [line for line in world.transcript.splitlines() if f"→ {old}:" in line and f"dtype: {TINY}" in line]


def test_an_older_trainer_in_another_run_stops_nobody(world):
    bystander = {"habits": [Habits(run="other", compute_seconds=None)]}
    _, *machines, _ = start(world, a=NEW_SERVER, b=NEW_TRAINER, c=NEW_TRAINER, d=bystander)
    assert [call.names for call in average(world, *world.trainers_on(*machines))] == [["b", "c"]] * 2


@pytest.mark.parametrize("field", ["wire_dtype", "phase", "reduction"])
def test_an_unknown_value_refuses_one_offer_and_not_its_peer(world, field):
    _, sender, other = start(world, a=OLD_SERVER, b=OLD_TRAINER, c=OLD_TRAINER)

    def from_a_later_release(message):
        message = type(message).FromString(message.SerializeToString())
        for offer in message.report.offers if isinstance(message, pb.Notice) else ():
            setattr(offer, field, 77)
        return message

    unchanged, sender.garble = sender.garble, from_a_later_release
    assert " 77', which peer 'a'" in refusal_of(world, sender)
    sender.garble = unchanged

    assert "HUNG UP" not in world.transcript
    assert [call.names for call in average(world, *world.trainers_on(sender, other))] == [["b", "c"]] * 2


def test_an_attempt_that_an_older_successor_cannot_judge_ends_in_a_refusal(world):
    leader, _, *machines = start(world, a=NEW_SERVER, b=OLD_SERVER, c=NEW_TRAINER, d=NEW_TRAINER)
    world.at_next("staged", lambda _: world.kill(leader))

    calls = finish(world, *[trainer.average() for trainer in world.trainers_on(*machines)], within=3)

    assert all("which peer 'b' at b:7700 lacks" in call.refusal.reason for call in calls)
    world.expect("one swarm", world.is_one_swarm, within=1)


@pytest.mark.parametrize("seed", range(5))
def test_the_newer_server_takes_over_once_and_keeps_the_lead(world, seed):
    world.random.seed(seed)
    _, *machines, newer = start(world, a=OLD_SERVER, b=NEW_TRAINER, c=NEW_TRAINER, d=NEW_SERVER)
    assert world.leaders() == [newer]

    term = world.node_on(newer).peers.term
    world.run(60)
    assert (world.leaders(), world.node_on(newer).peers.term) == ([newer], term)
    assert [call.names for call in average(world, *world.trainers_on(*machines))] == [["b", "c"]] * 2


@pytest.mark.parametrize(
    "newcomer",
    [NEW_TRAINER, {**NEW_SERVER, "invite": "ada"}, {**NEW_SERVER, "dialable": False}, OLD_SERVER],
    ids=["embedded", "volunteer", "undialable", "no newer"],
)
def test_no_other_peer_takes_over(world, newcomer):
    first, _ = start(world, a=OLD_SERVER, b=newcomer)
    world.run(30)
    assert (world.leaders(), world.node_on(first).peers.term) == ([first], 1)
