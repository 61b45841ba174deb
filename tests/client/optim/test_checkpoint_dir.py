"""`checkpoint_dir`."""

import errno
import functools
import shutil
from contextlib import suppress

import pytest
import torch

from averager.store import Record
from averager_client import ConfigError, MismatchError
from tests.client.optim.learners import adamw, alone, assert_same, mlp, normed, through_a_file, train
from tests.keeper.scenes import KINDS, decay, keeping, leave, pair, wait_until_kept, warnings_in
from tests.support import wait_until


def steps_in(folder):
    return sorted(int(path.name[:12]) for path in folder.glob("*/*.snapshot"))


@pytest.mark.parametrize("options", [{"target_batch_size": 24}, {**KINDS["diloco"], "local_steps": 3}], ids=KINDS)
def test_a_restart_in_the_middle_of_a_step_changes_nothing(swarm, tmp_path, options):
    make = functools.partial(alone, swarm, inner=adamw, schedule=decay, compression="powersgd:2", **options)
    train([steady := make(normed(), run="steady")], 14)
    train([first := make(normed(), checkpoint_dir=tmp_path)], 7)
    leave(first)

    second = make(normed(7), checkpoint_dir=str(tmp_path))

    assert second.optimizer.swarm_step == 2  # before any call, so that the script knows where to go on
    train([second], 7, first=7)
    assert_same(second.model.state_dict(), steady.model.state_dict())


def test_it_saves_in_the_background_and_keeps_the_last_two(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr("averager_client._optim.saver._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("averager_client._optim.saver._LARGEST_SHARE_OF_TIME", 1e9)
    own = alone(swarm, checkpoint_dir=tmp_path)
    for step in range(1, 5):
        train([own], 1, first=step)
        wait_until(lambda step=step: own.optimizer.sync() or step in steps_in(tmp_path))

    wait_until(lambda: steps_in(tmp_path) == [3, 4])


def test_it_saves_when_the_script_fails(swarm, tmp_path):
    own = alone(swarm, checkpoint_dir=tmp_path)
    with pytest.raises(ZeroDivisionError), own.averager:
        train([own], 3), 1 / 0

    assert steps_in(tmp_path)[-1] == 3


@pytest.mark.parametrize("is_prepared", [False, True], ids=["plain", "saved and loaded by a framework"])
def test_a_script_may_load_its_initial_weights_after_it_has_made_the_optimizer(swarm, tmp_path, is_prepared):
    train([first := alone(swarm, checkpoint_dir=tmp_path)], 3)
    leave(first)
    second = alone(swarm, checkpoint_dir=tmp_path)
    for parameter, initial in zip(second.model.parameters(), mlp(7).parameters(), strict=True):
        parameter.data.copy_(initial)
    if is_prepared:
        second.optimizer.load_state_dict(second.optimizer.state_dict())

    with second.averager.paused():
        (other := alone(swarm, mlp(8))).optimizer.sync()
    second.optimizer.sync()

    assert other.optimizer.swarm_step == 0  # it was not given the initial weights as step 3
    assert_same(second.shared, first.shared)


@pytest.mark.parametrize("edit", [torch.nn.Module.bfloat16, lambda model: model.load_state_dict(mlp(7).state_dict())])
def test_weights_that_the_script_replaces_at_its_end_are_not_saved_as_its_last_step(swarm, tmp_path, caplog, edit):
    train([own := alone(swarm, checkpoint_dir=tmp_path)], 3)
    edit(own.model)
    with suppress(ConfigError):  # for the cast
        own.optimizer.sync()
    leave(own)

    assert steps_in(tmp_path) == [1]
    assert warnings_in(caplog)[-1].endswith(
        "at step 1: the script has replaced or cast the weights since its last step."
    )


@pytest.mark.parametrize("edit", [lambda w: w.clamp_(-0.15, 0.15), lambda w: w.div_(w.norm(dim=1, keepdim=True))])
def test_a_script_that_edits_its_weights_after_each_step_is_saved(swarm, tmp_path, edit):
    own = alone(swarm, checkpoint_dir=tmp_path)
    for step in range(5):
        train([own], 1, first=step)
        edit(own.model[0].weight.data)
    leave(own)

    assert steps_in(tmp_path) == [1, 5]


def test_a_model_that_is_moved_to_the_host_at_the_end_is_saved(swarm, tmp_path):
    train([first := alone(swarm, checkpoint_dir=tmp_path)], 3)
    first.model.cpu()
    leave(first)

    assert_same(alone(swarm, mlp(7), checkpoint_dir=tmp_path).model.state_dict(), first.model.state_dict())


def test_an_older_checkpoint_that_the_script_loads_takes_the_folder_over(swarm, tmp_path, caplog):
    train([own := alone(swarm, checkpoint_dir=tmp_path)], 2)
    saved = through_a_file(own)
    train([own], 3, first=2)
    leave(own)
    own = alone(swarm, checkpoint_dir=tmp_path)
    own.optimizer.load_state_dict(saved)
    leave(own)

    assert alone(swarm, checkpoint_dir=tmp_path).optimizer.swarm_step == 2
    assert any("Step 2 takes the place of step 5" in text for text in warnings_in(caplog))


def test_a_trainer_opens_a_keepers_folder_and_a_keeper_a_trainers(swarm, tmp_path):
    server = keeping(swarm, tmp_path / "one")
    train(veterans := pair(swarm, server), 1)
    wait_until_kept(server, 1)
    train(veterans, 3, first=1)
    leave(*veterans)
    server.close()

    own = alone(swarm, mlp(7), adamw, checkpoint_dir=tmp_path / "one" / "runs")
    assert_same(own.shared["weights"], veterans[0].shared["weights"])
    train([own], 1)
    leave(own)
    shutil.copytree(tmp_path / "one" / "runs", tmp_path / "other" / "runs")
    [stranger, _] = pair(swarm, keeping(swarm, tmp_path / "other"), 9)
    assert_same(stranger.shared, own.shared)


def test_a_folder_that_does_not_fit_is_refused_by_name_and_left_as_it_is(swarm, tmp_path):
    train([own := alone(swarm, checkpoint_dir=tmp_path)], 2)
    with pytest.raises(ConfigError, match="Another keeper or trainer of run 'default' uses"):
        alone(swarm, checkpoint_dir=tmp_path)
    leave(own)

    with pytest.raises(MismatchError, match=f"Cannot resume from {tmp_path}"):
        alone(swarm, mlp(hidden=48), checkpoint_dir=tmp_path)
    with pytest.raises(ConfigError, match="Not a directory"):
        alone(swarm, checkpoint_dir=next(tmp_path.glob("*/*.snapshot")))
    with pytest.raises(ConfigError, match="checkpoint_dir must be a path"):
        alone(swarm, checkpoint_dir=True)
    assert alone(swarm, checkpoint_dir=tmp_path).optimizer.swarm_step == 2


def test_training_goes_on_when_the_disk_is_full(swarm, tmp_path, monkeypatch, caplog):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Record, "write", write)
    train([own := alone(swarm, checkpoint_dir=tmp_path)], 3)
    leave(own)

    assert own.optimizer.swarm_step == 3
    assert warnings_in(caplog)[-1].endswith("which stays at step 0: No space left on device.")
