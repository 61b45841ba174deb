"""`averager run reset` and `averager run rollback`."""

import functools
import shutil

import pytest

from averager.cli.run_commands import go_back
from averager.security.access import authority_of
from averager.security.credentials import NEVER
from averager.security.invites import write_invite
from averager_client import AuthError, ConfigError, PeerError, RunEnded
from tests.client.optim.learners import assert_identical, assert_same, batch, mlp, through_a_file, train
from tests.keeper.scenes import (
    KINDS,
    RUN,
    address_of,
    contents_of,
    decay,
    keeping,
    learner,
    leave,
    pair,
    sync,
    wait_until_kept,
    warnings_in,
)
from tests.support import SECRET, wait_until

SECURED = {"trainer": {"secret": SECRET}}


def trained_to_six(swarm, server, **options):
    """Returns the trainers, and their weights and learning rate at step 3."""
    train(learners := pair(swarm, server, **SECURED, **options), 1)
    wait_until_kept(server, 1)
    train(learners, 2, first=1)
    at_three = state_of(learners[0])
    train(learners, 3, first=3)
    wait_until_kept(server, 6)
    return learners, at_three


def state_of(own):
    return own.optimizer.swarm_step, own.shared["weights"], own.lr


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_takes_the_running_trainers_back(swarm, tmp_path, capsys, caplog, kind):
    server = keeping(swarm, tmp_path, secret=SECRET)
    learners, at_three = trained_to_six(swarm, server, schedule=decay, **KINDS[kind])

    go_back(address_of(server), RUN, 3, SECRET)
    sync(*learners)

    assert capsys.readouterr().out.startswith("Run 'default' was at step 6. It goes on from step 3.\n")
    assert_same(state_of(learners[0]), at_three)
    assert len([text for text in warnings_in(caplog) if "at step 6, are replaced" in text]) == 2
    train(learners, 1, first=50)
    assert_identical(*learners)
    wait_until_kept(server, 4)
    assert len(list(tmp_path.glob("runs/*/abandoned/*-step-6/*"))) == 3


@pytest.mark.parametrize("goes_on", [False, True], ids=["at once", "after a step"])
def test_a_rollback_holds_across_a_restart_and_against_an_old_checkpoint(swarm, tmp_path, goes_on):
    server = keeping(swarm, tmp_path, secret=SECRET)
    learners, expected = trained_to_six(swarm, server)
    saved = through_a_file(learners[0])
    go_back(address_of(server), RUN, 3, SECRET)
    if goes_on:
        sync(*learners)
        train(learners, 1, first=50)
        expected = state_of(learners[0])
    leave(*learners)
    server.close()

    server = keeping(swarm, tmp_path, secret=SECRET)
    returning = learner(swarm, server, **SECURED)
    returning.optimizer.load_state_dict(saved)
    sync(returning)

    assert_same(state_of(returning), expected)


def test_a_rollback_holds_under_the_next_leader_and_reaches_a_keeper_that_was_away(swarm, tmp_path):
    first = keeping(swarm, tmp_path / "first", secret=SECRET)
    second = keeping(swarm, tmp_path / "second", secret=SECRET, join=first.address)
    hub = swarm.server(name="hub", secret=SECRET, join=first.address)
    learners, _ = trained_to_six(swarm, first)
    wait_until_kept(second, 6)
    second.close()
    go_back(address_of(hub), RUN, 3, SECRET)
    sync(*learners)
    train(learners, 1, first=50)
    first.close()

    second = keeping(swarm, tmp_path / "second", secret=SECRET, join=hub.address)
    wait_until_kept(second, 4)
    train(learners, 1, first=51)

    wait_until_kept(second, 5)
    assert contents_of(second).head.id.hex() == learners[0].shared["history"]["id"]


SPARING = {"trainer": {"min_trainers": 1, "compression": "powersgd:1"}, "model": functools.partial(mlp, hidden=512)}


def train_and_keep(own, servers, steps, **options):
    for step in range(steps):
        train([own], 1, **{**options, "first": options.get("first", 0) + step})
        for server in servers:
            wait_until_kept(server, own.optimizer.swarm_step)


def test_a_new_keeper_follows_a_run_that_has_just_been_rolled_back(swarm, tmp_path):
    first = keeping(swarm, tmp_path / "first")
    train_and_keep(own := learner(swarm, first, **SPARING), [first], 6)
    go_back(address_of(first), RUN, 3, None)
    sync(own)

    second = keeping(swarm, tmp_path / "second", join=first.address)

    wait_until(lambda: contents_of(second).head == contents_of(first).head)
    train_and_keep(own, [first, second], 1)


def test_a_keeper_that_was_away_does_not_bring_back_its_own_step_of_that_number(swarm, tmp_path):
    first = keeping(swarm, tmp_path / "first")
    second = keeping(swarm, tmp_path / "second", join=first.address)
    train_and_keep(own := learner(swarm, first, **SPARING), [first, second], 6, sizes=[16])
    second.close()
    go_back(address_of(first), RUN, 2, None)
    sync(own)
    train_and_keep(own, [first], 4, first=50)
    leave(own)
    go_back(address_of(first), RUN, 5, None)
    wanted = contents_of(first).head

    second = keeping(swarm, tmp_path / "second", join=first.address)

    wait_until(lambda: contents_of(second).head == wanted)
    assert contents_of(first).head == wanted


def test_what_a_reset_has_given_up_can_be_kept_under_another_name(swarm, tmp_path):
    server = keeping(swarm, tmp_path, secret=SECRET, keep=[RUN, "again"])
    learners, _ = trained_to_six(swarm, server)
    leave(*learners)
    go_back(address_of(server), RUN, None, SECRET)
    server.close()
    for path in tmp_path.glob("runs/*/abandoned/*/*"):
        shutil.copy(path, next(tmp_path.glob("runs/again-*")))

    server = keeping(swarm, tmp_path, secret=SECRET, keep=[RUN, "again"])
    sync(stranger := learner(swarm, server, 7, trainer={"secret": SECRET, "run": "again"}))

    assert_same(state_of(stranger), state_of(learners[0]))


def test_after_a_reset_the_run_starts_anew_and_its_old_history_stays_out(swarm, tmp_path, capsys):
    server = keeping(swarm, tmp_path, secret=SECRET)
    learners, _ = trained_to_six(swarm, server)
    saved = through_a_file(learners[0])

    go_back(address_of(server), RUN, None, SECRET)

    assert "was at step 6. It starts anew" in capsys.readouterr().out
    with pytest.raises(RunEnded, match="has been reset or rolled back"):
        learners[0].step(batch(6))
    leave(*learners)
    server.close()
    server = keeping(swarm, tmp_path, secret=SECRET)
    train(fresh := pair(swarm, server, 7, **SECURED), 2)
    wait_until_kept(server, 2)
    returning = learner(swarm, server, **SECURED)
    returning.optimizer.load_state_dict(saved)
    sync(returning)
    assert_identical(*fresh, returning)
    assert list(tmp_path.glob("runs/*/abandoned/*-step-6/*.snapshot"))


def test_only_the_secret_can_take_a_run_back_and_only_to_a_step_that_is_held(swarm, tmp_path):
    server = keeping(swarm, tmp_path, secret=SECRET)
    trained_to_six(swarm, server)
    invite = write_invite(authority_of(SECRET, "invite").invite("ada", NEVER))

    with pytest.raises((AuthError, ConfigError), match="secret"):
        go_back(address_of(server), RUN, 3, invite)
    with pytest.raises(AuthError):
        go_back(address_of(server), RUN, None, None)
    with pytest.raises(ConfigError, match="These are held: 1 to 6"):
        go_back(address_of(server), RUN, 9, SECRET)
    with pytest.raises(PeerError, match="Did you mean 'default'"):
        go_back(address_of(server), "defualt", None, SECRET)
    assert contents_of(server).head.step == 6


def test_a_run_without_a_keeper_has_nothing_to_roll_back_to(swarm):
    server = swarm.server()
    train(learners := pair(swarm, server), 2)
    wait_until(lambda: learners[0].averager.status()["runs"][RUN]["rounds"] == 2)

    with pytest.raises(ConfigError, match="No keeper holds run 'default'"):
        go_back(address_of(server), RUN, 1, None)
