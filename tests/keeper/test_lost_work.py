"""A trained model survives, or whoever holds it is told, with both step counts."""

import asyncio
import functools
import shutil
import subprocess
import sys

import pytest
import torch

from averager.keeper import Keeper
from averager_client import MismatchError
from averager_client._link import background
from tests.client.optim.learners import Learner, assert_identical, assert_same, batch, mlp, through_a_file, train
from tests.keeper.scenes import (
    contents_of,
    keeping,
    learner,
    leave,
    pair,
    sync,
    warnings_in,
)
from tests.support import start, wait_until

ALONE = {"min_trainers": 1, "patience": 60}


def weights_of(own):
    return {name: tensor.clone() for name, tensor in own.model.state_dict().items()}


def assert_told(caplog, *phrases):
    assert [text for text in warnings_in(caplog) if all(phrase in text for phrase in phrases)], warnings_in(caplog)


def checkpoint_at(swarm, step):
    """Made in a swarm of its own."""
    own = Learner(swarm.trainer(join=[], min_trainers=1))
    train([own], step)
    saved, weights = through_a_file(own), weights_of(own)
    leave(own)
    return saved, weights


def test_one_that_trained_alone_keeps_its_steps_when_it_meets_a_swarm_that_asks_for_three(swarm, dead_address):
    hub = swarm.server(name="hub")
    others = [learner(swarm, hub, 7, trainer={"min_trainers": 3}) for _ in range(2)]
    sync(*others)
    loner = Learner(swarm.trainer(join=[], **ALONE), inner=others[0].inner.__class__, model=mlp())
    train([loner], 5)
    trained = weights_of(loner)

    swarm.server(name="bridge", join=[hub.address, loner.averager.address])
    wait_until(lambda: len(others[0].averager.status()["runs"]["default"]["trainers"]) == 3)
    sync(loner, *others)

    assert [own.optimizer.swarm_step for own in (loner, *others)] == [5, 5, 5]
    assert_same(weights_of(others[0]), trained)


def test_weights_that_three_have_loaded_win_over_those_of_the_one_that_started_first(swarm, caplog):
    trained, averagers = mlp(7).state_dict(), swarm.trainers(4, compression="fp32")
    first, *loaders = learners = [Learner(averager) for averager in averagers]
    early = start(first.optimizer.sync)
    for own in loaders:
        own.model.load_state_dict(trained)

    sync(*loaders)
    early.result()
    sync(*learners)

    for own in learners:
        assert_same(weights_of(own), trained)
    assert len([text for text in warnings_in(caplog) if "starts from other weights" in text]) == 1


def test_a_latecomer_whose_weights_lost_the_first_vote_is_told_too(swarm, caplog):
    hub = swarm.server(name="hub")
    sync(first := learner(swarm, hub, trainer={"patience": 0.1}))
    sync(second := learner(swarm, hub, 7, trainer={"patience": 0.1}))
    train([first, second], 3)
    caplog.clear()

    sync(learner(swarm, hub, 8))
    assert warnings_in(caplog) == []
    sync(learner(swarm, hub, 7))
    assert_told(caplog, "at step 3, starts from other weights than this trainer's, at step 0")


@pytest.mark.parametrize("size", [8, 64], ids=["as far", "further"])
def test_a_keeper_that_follows_another_fork_says_so_and_keeps_its_own_aside(swarm, tmp_path, caplog, size):
    server = keeping(swarm, tmp_path / "a")
    train([own := learner(swarm, server, trainer=ALONE)], 2)
    leave(own)
    server.close()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, sizes in ("a", [8]), ("b", [size]):
        sync(own := learner(swarm, server := keeping(swarm, tmp_path / name), trainer=ALONE))
        train([own], 2, first=ord(name), sizes=sizes)
        leave(own)
        server.close()

    one = keeping(swarm, tmp_path / "a")
    other = keeping(swarm, tmp_path / "b", join=one.address)

    wait_until(lambda: "replaces this keeper's step 4" in caplog.text)
    assert contents_of(one).head.id == contents_of(other).head.id
    assert list(tmp_path.glob("*/runs/*/abandoned/*-step-4/*.snapshot"))


def test_trainers_that_leave_while_the_keeper_is_away_are_told(swarm, tmp_path, caplog):
    server = keeping(swarm, tmp_path)
    train(veterans := pair(swarm, server), 1)
    server.close()
    train(veterans, 2, first=1)

    leave(*veterans)

    assert_told(caplog, "leaves at step 3, which the run's keeper has not said that it has saved")


def test_a_checkpoint_that_comes_a_moment_late_is_saved_and_its_holder_is_told(swarm, tmp_path, caplog):
    saved, weights = checkpoint_at(swarm, 3)
    hub = swarm.server(name="hub")
    hasty = pair(swarm, hub, 7, inner=torch.optim.SGD)
    train(hasty, 1, sizes=[64, 64])
    holder = learner(swarm, hub, inner=torch.optim.SGD, checkpoint_dir=tmp_path)
    holder.optimizer.load_state_dict(saved)

    sync(holder)

    [rescued] = tmp_path.glob("*/abandoned/*-step-3")
    assert_told(caplog, "at step 3, are replaced", "at step 1", str(rescued))
    leave(holder, *hasty)
    folder = rescued.parent.parent
    for path in folder.glob("*.snapshot"):
        path.unlink()
    for path in rescued.iterdir():
        path.rename(folder / path.name)
    again = learner(swarm, hub, 9, inner=torch.optim.SGD, checkpoint_dir=tmp_path)
    assert_same((again.optimizer.swarm_step, weights_of(again)), (3, weights))


def test_a_kept_run_never_gives_way_to_a_longer_history_of_another_origin(swarm, tmp_path, caplog):
    saved, _ = checkpoint_at(swarm, 20)
    server = keeping(swarm, tmp_path)
    train(veterans := pair(swarm, server, inner=torch.optim.SGD), 2)
    kept = weights_of(veterans[0])
    leave(*veterans)
    intruder = learner(swarm, server, inner=torch.optim.SGD)
    intruder.optimizer.load_state_dict(saved)

    sync(intruder)

    assert_same((intruder.optimizer.swarm_step, weights_of(intruder)), (2, kept))
    assert_told(caplog, "at step 20, are replaced", "at step 2,")


def test_another_model_cannot_take_a_kept_runs_name(swarm, tmp_path):
    server = keeping(swarm, tmp_path)
    train(veterans := pair(swarm, server), 2)
    leave(*veterans)
    other = learner(swarm, server, model=functools.partial(mlp, hidden=48), trainer=ALONE)

    with pytest.raises(MismatchError):
        other.step(batch(0))
    assert contents_of(server).head.step == 2


@pytest.mark.parametrize("is_kept", [False, True], ids=["told", "kept"])
def test_veterans_leave_before_the_newcomers_first_step(swarm, tmp_path, caplog, is_kept):
    server = keeping(swarm, tmp_path) if is_kept else swarm.server()
    train(veterans := pair(swarm, server), 6)
    newcomers = [learner(swarm, server, 7) for _ in range(2)]
    leave(*veterans)

    train(newcomers, 2)

    assert_identical(*newcomers)
    if is_kept:
        assert newcomers[0].optimizer.swarm_step == 7  # their first batch was of other weights
        assert "had come" not in caplog.text
    else:
        assert_told(caplog, "had come to step 6", "goes on from step 0")


@pytest.mark.parametrize("is_kept", [False, True], ids=["told", "kept"])
def test_two_evaluate_while_two_others_finish_and_close(swarm, tmp_path, caplog, is_kept):
    server = keeping(swarm, tmp_path) if is_kept else swarm.server()
    evaluators, finishers = (pair(swarm, server, trainer={"patience": 60}) for _ in range(2))
    train([*evaluators, *finishers], 2)
    with evaluators[0].averager.paused(), evaluators[1].averager.paused():
        train(finishers, 30, first=2)
        final = weights_of(finishers[0])
        leave(*finishers)

    sync(*evaluators)

    if is_kept:
        assert_same([(own.optimizer.swarm_step, weights_of(own)) for own in evaluators], [(32, final)] * 2)
    else:
        assert_told(caplog, "had come to step 32", "goes on from step 2")


def test_the_next_leader_still_knows_how_far_the_run_had_come(swarm, caplog):
    first = swarm.server(name="first")
    second = swarm.server(name="second", join=first.address)
    bystander = learner(swarm, second, 7, trainer=ALONE)
    with bystander.averager.paused():
        sync(bystander)
        train(veterans := pair(swarm, first), 4)
        leave(*veterans)
        first.close()
    caplog.clear()

    sync(newcomer := learner(swarm, second, 7))

    assert newcomer.optimizer.swarm_step == 0
    assert_told(caplog, "had come to step 4")


SCRIPT = """
import sys, torch
from averager_client import Averager, SwarmOptimizer
model = torch.nn.Linear(2, 2)
averager = Averager(join=sys.argv[1], min_trainers=1)
optimizer = SwarmOptimizer(model, torch.optim.AdamW(model.parameters()), averager, batch_size=1)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_a_script_that_just_ends_waits_until_the_keeper_has_its_steps(swarm, tmp_path, monkeypatch):
    server, is_leaving, fetch = keeping(swarm, tmp_path), asyncio.Event(), Keeper._fetch

    async def late_fetch(*arguments):
        await is_leaving.wait()
        return await fetch(*arguments)

    monkeypatch.setattr(Keeper, "_fetch", late_fetch)
    with subprocess.Popen([sys.executable, "-c", SCRIPT, server.address], stderr=subprocess.PIPE, text=True) as script:
        first_line = script.stderr.readline()
        background.soon(is_leaving.set)
        rest = script.stderr.read()

    assert first_line.startswith("Waiting for the run's keeper to save step 3.")
    assert (rest, contents_of(server).head.step) == ("", 3)
