"""A keeper receives each step, counts towards nothing, and cannot stop a run."""

import pytest

from averager.swarm.member.trainers import HostedKeeper
from averager.wire import pb
from tests.swarm.scenes import average, head_status, history, reason, start_swarm

HEAD = history("a", 3)


def start_kept(world, names, *, keeper_options=None, **habits):
    """Trainers at the head, of which the first leads, and a server whose keeper is there too."""
    trainers = start_swarm(world, names, **habits)
    for trainer in trainers:
        trainer.advertise(HEAD)
    world.start(server := world.add("k", join=names[0], habits=[], standalone=True, **keeper_options or {}))
    report(world, server)
    world.run(0.5)
    return server, trainers


def report(world, server, **fields):
    peer, defaults = world.setups[server].peer, {"lineage": b"model", "history": HEAD, "is_receiving": True}
    peer.act(peer.member.keep, keeper := pb.Keeper(id=f"keeper of {peer.id}", run="default", **defaults | fields))
    return keeper


def receivers(call):
    return [contribution.name for contribution in call.plan.contributions]


def test_it_receives_a_step_and_adds_no_weight_to_it(world):
    server, trainers = start_kept(world, "ab")
    keeper = report(world, server)
    call, _ = average(world, *trainers)
    world.run(0.1)

    assert (call.names, receivers(call)) == (["a", "b"], ["a", "b", "k"])
    assert keeper.history == trainers[0].info.training.history
    assert (keeper.history.step, keeper.history.samples) == (HEAD.step + 1, HEAD.samples + 2)


def test_it_does_not_make_up_for_a_missing_trainer(world):
    _, (trainer,) = start_kept(world, "a")
    trainer.average()
    world.run(30)

    assert reason(trainer).startswith("run 'default' needs 2 trainers")


def test_it_does_not_keep_a_run_from_ending(world):
    _, (stayer, leaver) = start_kept(world, "ab")
    world.close(leaver.machine)

    assert average(world, stayer, within=12)[0].refusal.fault == pb.FAULT_RUN_ENDED


def test_it_is_the_first_choice_as_a_donor(world):
    _, (*_, newcomer) = start_kept(world, "abc")
    newcomer.advertise(history("b", 0))
    world.run(0.1)

    assert [donor.is_keeper for donor in head_status(newcomer).donors] == [True, False, False]


def test_one_whose_disk_lags_is_left_out(world):
    server, trainers = start_kept(world, "ab")
    report(world, server, is_receiving=False)
    world.run(0.1)

    assert receivers(average(world, *trainers)[0]) == ["a", "b"]


@pytest.mark.parametrize(("fault", "seconds"), [("kill", 1), ("freeze", 6), ("isolate", 6)])
def test_one_that_fails_in_mid_step_is_left_out(world, fault, seconds):
    server, trainers = start_kept(world, "ab")
    world.at_next("plan", lambda _: getattr(world, fault)(server))

    assert receivers(average(world, *trainers, within=seconds)[0]) == ["a", "b"]


def test_one_on_a_slow_link_is_left_out_though_no_trainer_could_be(world):
    _, trainers = start_kept(world, "ab", keeper_options={"transfer_seconds": 600})

    assert receivers(average(world, *trainers, within=10)[0]) == ["a", "b"]
    assert receivers(average(world, *trainers)[0]) == ["a", "b"]


def test_one_that_fails_every_attempt_is_left_out(world, monkeypatch):
    _, trainers = start_kept(world, "ab")
    monkeypatch.setattr(HostedKeeper, "objects_to", HostedKeeper._is_sent_step)

    assert receivers(average(world, *trainers)[0]) == ["a", "b"]


@pytest.mark.parametrize(("invite", "fault"), [("", pb.FAULT_BEHIND), ("ada", None)], ids=["organiser", "volunteer"])
def test_only_an_organisers_keeper_stops_a_step_that_was_planned_from_behind_it(world, invite, fault):
    server, trainers = start_kept(world, "ab", keeper_options={"invite": invite})
    world.at_next("plan", lambda _: report(world, server, history=history("a", 4)))
    calls = average(world, *trainers)

    assert [call.refusal and call.refusal.fault for call in calls] == [fault] * 2
