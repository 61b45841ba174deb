"""`averager run pause`, `resume`, `stop` and `lr-scale`."""

import itertools

import pytest
import safetensors.torch
import torch

from averager.cli.pull_command import pull_model
from averager.cli.run_commands import go_back
from averager.cli.steering_commands import steer
from averager.config.address import parse_destination
from averager_client import ConfigError, DiLoCo, PeerError, RoundTimeout, RunEnded
from tests.client.optim.learners import (
    Dial,
    Learner,
    Loop,
    adamw,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    miss,
    mlp,
    plain_sgd,
    train,
)
from tests.keeper.scenes import KINDS, RUN, address_of, decay, keeping, learner, leave, pair, sync, wait_until_kept
from tests.security.test_invites import invite
from tests.support import SECRET, start, wait_until, wait_until_offered

PACES = {
    "every batch": {},
    "overlap": {"overlap": True},
    "target": {"target_batch_size": 40},
    "diloco": {"kind": DiLoCo, "local_steps": 3},
    "streaming": {"kind": DiLoCo, "local_steps": 4, "fragments": 2, "overlap": True},
}
ALONE = {"trainer": {"min_trainers": 1}}


def tell(server, state="", factor=0):
    steer(address_of(server), RUN, None, state, factor)


def run_of(own):
    return own.averager.status()["runs"][RUN]


def train_until_ended(own):
    try:
        for index in itertools.count():
            own.step(batch(index))
    except RunEnded as ending:
        return str(ending)


@pytest.mark.parametrize("pace", PACES)
def test_busy_trainers_pause_go_on_and_stop_at_the_steps_that_the_commands_name(swarm, tmp_path, capsys, pace):
    server = keeping(swarm, tmp_path / "server")
    learners = [learner(swarm, server, checkpoint_dir=tmp_path / name, **PACES[pace]) for name in "ab"]
    endings = [start(train_until_ended, own) for own in learners]
    wait_until(lambda: learners[0].optimizer.swarm_step > 2)

    tell(server, "paused")
    paused_at = run_of(learners[0])["step"]
    reason = {"(optimizer)": f"the organiser has paused run 'default' at step {paused_at}"}
    wait_until(lambda: [line["waiting"] for line in run_of(learners[0])["trainers"]] == [reason] * 2)
    assert capsys.readouterr().out == f"Run 'default' is paused at step {paused_at}.\n"
    assert [own.optimizer.swarm_step for own in learners] == [paused_at] * 2
    run = run_of(learners[0])
    assert (run["state"], run["stalled"], run["trainers"][0]["samples_per_second"]) == ("paused", False, 0)

    tell(server, "running")
    wait_until(lambda: learners[0].optimizer.swarm_step > paused_at + 2)
    tell(server, "stopped")
    told = [ending.result() for ending in endings]

    last = learners[0].optimizer.swarm_step
    assert capsys.readouterr().out.endswith(f"Run 'default' is stopped at step {last}.\n")
    assert told == [f"Run 'default' has been stopped by its organiser at step {last}."] * 2
    assert_same(learners[0].shared["weights"], learners[1].shared["weights"])
    assert all(list(tmp_path.glob(f"{name}/*/{last:012d}-*.snapshot")) for name in "ab")  # before any close()
    wait_until_kept(server, last)


def test_a_trainer_that_is_far_from_its_next_step_stops_at_once(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    sync(own := learner(swarm, server, kind=DiLoCo, local_steps=10**9, **ALONE))
    tell(server, "stopped")

    assert "has been stopped" in train_until_ended(own)


def test_plain_rounds_obey_too_with_no_server(swarm):
    first, second = swarm.trainers(2)
    address = parse_destination(second.address, "ADDR")
    steer(address, RUN, None, "paused")
    future = second.average_async(torch.ones(1))
    wait_until_offered(first)
    with pytest.raises(RoundTimeout, match="the organiser has paused run 'default'"):
        first.average(torch.ones(1), timeout=1)

    steer(address, RUN, None, "stopped")
    with pytest.raises(RunEnded, match="stopped by its organiser"):
        future.result()


def test_a_paused_trainer_with_a_step_in_flight_can_leave(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    sync(own := learner(swarm, server, overlap=True, trainer={"min_trainers": 1, "patience": 0}))
    tell(server, "paused")
    own.step(batch(0))

    own.averager.close()
    assert own.optimizer.swarm_step == 0


def test_a_trainer_that_leaves_during_a_pause_does_not_end_the_run(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    staying, leaving = pair(swarm, server, trainer={"patience": 0, "timeout": 60})
    tell(server, "paused")
    leave(leaving)
    stepping = start(staying.step, batch(0))
    wait_until_offered(staying.averager)

    sync(newcomer := learner(swarm, server))
    tell(server, "running")
    newcomer.step(batch(1))
    stepping.result()
    assert staying.optimizer.swarm_step == 1


def test_a_factor_multiplies_the_schedulers_rate_and_replaces_the_last(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    learners, reference = pair(swarm, server, schedule=decay), Loop(mlp(), adamw, schedule=decay)
    for index, (before, factor) in enumerate(itertools.pairwise([1, 1, 0.5, 0.25, 1])):
        tell(server, factor=factor)
        reference.optimizer.param_groups[0]["lr"] *= factor / before
        train(learners, 2, first=2 * index, reference=reference)

        assert run_of(learners[0])["lr_scale"] == factor
        assert learners[0].lr == pytest.approx(0.01 * 0.9 ** (2 * index + 2))
        assert_follows(reference, *learners)
    assert_identical(*learners)


def test_under_diloco_it_multiplies_the_outer_rate(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    averager = swarm.trainer(join=server.address, min_trainers=1)
    sync(own := Learner(averager, Dial(), plain_sgd, kind=DiLoCo, local_steps=1, outer_lr=0.5, outer_momentum=0))
    tell(server, factor=0.25)
    own.push(8.0)

    assert own.model.value.item() == -1


@pytest.mark.parametrize("kind", KINDS)
def test_replay_late_joiners_and_the_keepers_own_arithmetic_agree(swarm, tmp_path, kind):
    server = keeping(swarm, tmp_path / "server")
    sync(*(learners := [learner(swarm, server, **ALONE, **KINDS[kind]) for _ in range(2)]))
    first, away = learners
    train(learners, 1)
    wait_until_kept(server, 1)
    with away.averager.paused():
        for step, factor in enumerate([0.1, 3, 1], 1):
            tell(server, factor=factor)
            miss(away, [first], 1, first=step)
    sync(away, late := learner(swarm, server, seed=1, **ALONE, **KINDS[kind]))
    pull_model(address_of(server), RUN, path := tmp_path / "model.safetensors", None)

    for weights in away.model.state_dict(), late.model.state_dict(), safetensors.torch.load_file(path):
        assert_same(dict(weights), dict(first.model.state_dict()))


def test_controls_hold_across_a_restart_until_a_reset(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    train([own := learner(swarm, server, **ALONE)], 1)
    tell(server, factor=0.5)
    tell(server, "stopped")
    leave(own)
    server.close()

    server = keeping(swarm, tmp_path)
    own = learner(swarm, server, seed=1, **ALONE)
    assert train_until_ended(own).endswith("organiser at step 1.")
    assert own.optimizer.swarm_step == 1
    assert (run_of(own)["state"], run_of(own)["lr_scale"]) == ("stopped", 0.5)
    leave(own)

    go_back(address_of(server), RUN, None, None)
    train([own := learner(swarm, server, **ALONE)], 1)
    assert (run_of(own)["state"], run_of(own)["lr_scale"], own.optimizer.swarm_step) == ("running", 1, 1)


def test_a_stopped_run_that_has_nobody_left_can_be_resumed(swarm):
    server = swarm.server()
    sync(own := learner(swarm, server, **ALONE))
    tell(server, "stopped")
    leave(own)
    tell(server, "running")

    train([own := learner(swarm, server, **ALONE)], 1)
    assert own.optimizer.swarm_step == 1


def test_an_invite_and_a_mistyped_run_are_refused(swarm, tmp_path):
    address = address_of(keeping(swarm, tmp_path, secret=SECRET))
    with pytest.raises(ConfigError, match="Only the swarm's secret can steer a run, and this is an invite"):
        steer(address, RUN, invite("ada"), "paused")
    with pytest.raises(PeerError, match="Did you mean 'default'"):
        steer(address, "defualt", SECRET, "paused")


@pytest.mark.parametrize("factor", ["0", "-1", "nan", "1e9", "0,5"])
def test_a_factor_out_of_range_is_refused(launch, dead_address, factor):
    command = launch("run", "lr-scale", dead_address, "--run", RUN, "--factor", factor)

    assert command.communicate()[1] == f"Error: --factor must be a number from 1e-06 to 100, found {factor!r}.\n"
