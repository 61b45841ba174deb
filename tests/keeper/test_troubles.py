"""Training goes on, whatever happens to the keeper's disk."""

import errno
import os
import threading

import pytest
import torch

from averager.keeper import intake
from averager_client import ConfigError
from averager_client._optim import handover
from tests.client.optim.learners import assert_identical, train
from tests.keeper.scenes import contents_of, keeping, learner, leave, pair, sync, wait_until_kept, warnings_in
from tests.store import version_1
from tests.support import SECRET, wait_until


@pytest.fixture
def kept(swarm, tmp_path):
    """A server and two trainers, at step 1."""
    server = keeping(swarm, tmp_path)
    train(learners := pair(swarm, server), 1)
    wait_until_kept(server, 1)
    return server, learners


def fill_disk(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)


def test_no_round_waits_for_a_disk_that_hangs(kept, monkeypatch):
    (server, learners), is_back = kept, threading.Event()
    monkeypatch.setattr(intake, "_MOST_QUEUED", 3)
    monkeypatch.setattr(os, "fsync", lambda _: is_back.wait())

    try:
        train(learners, 10, first=1)
        assert contents_of(server).head.step == 1
    finally:
        is_back.set()

    wait_until_kept(server, 11)


def test_a_full_disk_is_reported_and_the_keeper_catches_up_afterwards(kept, monkeypatch, caplog):
    server, learners = kept
    with monkeypatch.context() as full:
        fill_disk(full)
        train(learners, 4, first=1)
        wait_until(lambda: "(No space left on device)" in caplog.text)
        assert contents_of(server).head.step == 1

    wait_until_kept(server, 5)


def test_the_last_trainers_are_told_if_the_keeper_has_not_saved_their_steps(kept, monkeypatch, caplog):
    _, learners = kept
    monkeypatch.setattr(handover, "_PATIENCE_SECONDS", 0.2)
    fill_disk(monkeypatch)
    train(learners, 2, first=1)

    leave(*learners)

    assert "This trainer leaves at step 3, which the run's keeper has not said that it has saved." in warnings_in(
        caplog
    )


@pytest.mark.parametrize("suffix", [".snapshot", ".step"])
def test_a_file_that_rots_while_the_keeper_runs_reaches_no_newcomer(swarm, kept, caplog, suffix):
    server, learners = kept
    train(learners, 1, first=1)
    wait_until_kept(server, 2)
    [path] = [record.path for record in contents_of(server).chain if record.path.suffix == suffix]
    path.write_bytes((data := path.read_bytes())[:-50] + bytes([data[-50] ^ 1]) + data[-49:])

    sync(newcomer := learner(swarm, server, 7))

    assert_identical(*learners, newcomer)
    assert f"{path} is damaged" in caplog.text
    wait_until_kept(server, 2)


def test_a_second_keeper_on_the_folder_is_refused_and_the_first_goes_on(swarm, kept, tmp_path):
    server, learners = kept
    with pytest.raises(ConfigError, match="give each its own folder"):
        keeping(swarm, tmp_path)

    train(learners, 1, first=1)
    wait_until_kept(server, 2)


def test_a_run_whose_name_is_a_path_stays_in_the_folder(swarm, tmp_path):
    server = keeping(swarm, tmp_path / "state", keep=["../../x"])
    train(pair(swarm, server, trainer={"run": "../../x"}), 1)

    wait_until_kept(server, 1)
    assert [path.relative_to(tmp_path).parts[:2] for path in tmp_path.rglob("*.snapshot")] == [("state", "runs")]


def test_trainers_go_on_from_a_folder_of_version_1(swarm, tmp_path):
    version_1.copy_to(tmp_path)
    learners = pair(swarm, server := keeping(swarm, tmp_path, secret=SECRET), 7, **version_1.OPTIONS)

    torch.testing.assert_close(learners[0].model.state_dict(), version_1.state_at(version_1.LAST_STEP))
    assert learners[0].lr == pytest.approx(0.01 * 0.9**version_1.LAST_STEP)
    train(learners, 1)
    wait_until_kept(server, version_1.LAST_STEP + 1)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text.replace('"directive": "0a', '"directive": "0b')]
)
def test_a_damaged_directive_is_refused_since_skipping_it_would_undo_a_rollback(swarm, tmp_path, damage):
    version_1.copy_to(tmp_path)
    [path] = tmp_path.glob("directives/*/*.json")
    path.write_text(damage(path.read_text()))

    with pytest.raises(ConfigError, match=f"{path} is damaged"):
        keeping(swarm, tmp_path, secret=SECRET)
