"""Donors that are slow, die, freeze or send rubbish."""

import asyncio
import threading

import pytest

from averager.replica import journal
from averager.replica.documents import Document
from averager.replica.replica import Replica
from averager.wire import pb
from averager_client import RoundTimeout
from averager_client._optim.catch_up import donor, download
from tests.client.optim.learners import adamw, alone, assert_identical, assert_same, batch, mlp, train
from tests.support import DEADLINE_SECONDS, on_peer_loop, start, wait_until, wait_until_offered


@pytest.fixture
def downloads(monkeypatch):
    made, make = [], download.Download.__init__

    def record(self, *arguments):
        make(self, *arguments)
        made.append(self)

    monkeypatch.setattr(download.Download, "__init__", record)
    return made


class Stall:
    """Stands in for a donor's sending, and stops halfway."""

    def __init__(self, downloads):
        self._downloads = downloads
        self._go_on = asyncio.Event()

    async def __call__(self, pipe, data):
        self.pipe, half = pipe, len(data) // 2
        await pipe.put(data[:half])
        await self._go_on.wait()
        await pipe.put(data[half:])

    def wait_until_halfway(self):
        wait_until(lambda: self._downloads and self._downloads[0]._reader.read_bytes > 0, "half has arrived")

    async def release(self):
        self._go_on.set()


@pytest.fixture
def stall(downloads, replace_first_document):
    stall = Stall(downloads)
    replace_first_document(stall)
    yield stall
    on_peer_loop(stall.release())


def under_way(swarm, veterans, hidden=64):
    """Learners that have taken a step, and a newcomer."""
    learners = [alone(swarm, mlp(hidden=hidden), adamw) for _ in range(veterans)]
    train(learners, 1)
    return learners, alone(swarm, mlp(seed=1, hidden=hidden), adamw)


def test_the_run_keeps_stepping_during_a_slow_snapshot_and_one_download_is_enough(
    swarm, stall, received, monkeypatch, caplog
):
    monkeypatch.setattr(journal, "CAPACITY_BYTES", 0)  # as for a model whose steps are too large to keep
    monkeypatch.setattr(download, "_PROGRESS_SECONDS", 0)
    (veteran,), newcomer = under_way(swarm, 1, hidden=512)
    joining = start(newcomer.step, batch(0))
    stall.wait_until_halfway()
    train([veteran], 3)
    assert_same(newcomer.model.state_dict(), mlp(seed=1, hidden=512).state_dict())

    on_peer_loop(stall.release())
    wait_until(lambda: newcomer.optimizer.swarm_step == 4)
    wait_until_offered(newcomer.averager)
    veteran.step(batch(1))
    joining.result()
    assert received == ["snapshot", "step", "step", "step"]
    assert_identical(veteran, newcomer)
    assert "Catching up from 'trainer0': " in caplog.text


def test_a_newcomer_that_replays_slower_than_the_run_steps_still_gets_in(swarm, received, monkeypatch):
    (veteran,), newcomer = under_way(swarm, 1)
    send = donor._send

    def is_waited_for():
        reasons = veteran.averager.status()["runs"]["default"]["trainers"][0]["waiting"].values()
        return any(f"60 s for {newcomer.name!r}" in reason for reason in reasons)

    async def slower_than_the_run(pipe, document):
        step = veteran.optimizer.swarm_step
        await asyncio.to_thread(wait_until, lambda: veteran.optimizer.swarm_step > step or is_waited_for())
        await send(pipe, document)

    def keep_stepping():
        while len(veteran.optimizer.last_result.trainers) < 2:
            veteran.step(batch(0))

    monkeypatch.setattr(donor, "_send", slower_than_the_run)
    stepping = start(keep_stepping)
    joining = start(train, [newcomer], 2)
    stepping.result()
    joining.result()
    assert received.count("snapshot") == 1
    assert_identical(veteran, newcomer)


def test_another_donor_takes_over_from_one_that_dies_halfway(swarm, stall, downloads, received):
    veterans, newcomer = under_way(swarm, 2)
    syncing = start(newcomer.optimizer.sync)
    stall.wait_until_halfway()
    dying, survivor = sorted(veterans, key=lambda own: own.name != downloads[0]._donor)

    async def die():
        dying.averager._link._attachment.drop()
        await dying.averager._link.transfers.finish(0)

    on_peer_loop(die())
    syncing.result()
    assert (received, downloads[-1]._donor) == (["snapshot"], survivor.name)
    assert_identical(survivor, newcomer)


def test_another_donor_takes_over_from_one_that_freezes_halfway(swarm, stall, downloads, received, monkeypatch):
    monkeypatch.setattr(donor, "keep_alive", lambda pipe: asyncio.sleep(0))
    veterans, newcomer = under_way(swarm, 2)
    syncing = start(newcomer.optimizer.sync)
    stall.wait_until_halfway()
    downloads[0]._pipe.silence_seconds = 0.01  # only here, where no busy machine can make it misfire
    on_peer_loop(stall.pipe.put(b""))

    syncing.result()
    assert received == ["snapshot"]
    assert downloads[-1]._donor != downloads[0]._donor
    assert_identical(*veterans, newcomer)


def test_a_download_that_stands_still_times_out_and_changes_nothing(swarm, stall, downloads):
    _, newcomer = under_way(swarm, 1)
    syncing = start(newcomer.optimizer.sync)
    stall.wait_until_halfway()
    downloads[0]._deadline.seconds = downloads[0]._timeout_seconds = 0

    with pytest.raises(RoundTimeout, match="catching up from 'trainer0', which sends nothing"):
        syncing.result()
    assert_same(newcomer.model.state_dict(), mlp(seed=1).state_dict())


class Line:
    """Holds back a donor's snapshots, so that further askers have to wait for their turn."""

    def __init__(self, send):
        self.held = 0
        self._send = send
        self._go_on = asyncio.Event()

    async def __call__(self, pipe, document):
        self.held += 1
        await self._go_on.wait()
        await self._send(pipe, document)

    async def release(self):
        self._go_on.set()


@pytest.fixture
def line(monkeypatch):
    monkeypatch.setattr(donor, "_send", line := Line(donor._send))
    yield line
    on_peer_loop(line.release())


def test_waiting_in_line_at_a_donor_is_progress_and_says_so(swarm, line, downloads, monkeypatch, caplog):
    monkeypatch.setattr(download, "_PROGRESS_SECONDS", 0)
    (veteran,), first = under_way(swarm, 1)
    second, third = (alone(swarm, mlp(seed=1), adamw) for _ in range(2))
    syncing = [start(newcomer.optimizer.sync) for newcomer in (first, second)]
    wait_until(lambda: line.held == 2)
    more, keep_alives = download.Download._more, []

    def a_third_of_the_timeout_later(self):
        self._deadline._started_at -= DEADLINE_SECONDS / 3
        keep_alives.append(self)
        return more(self)

    monkeypatch.setattr(download.Download, "_more", a_third_of_the_timeout_later)
    syncing.append(start(third.optimizer.sync))
    wait_until(lambda: syncing[2].done() or sum(own is downloads[2] for own in list(keep_alives)) > 3)
    assert line.held == 2
    monkeypatch.setattr(download.Download, "_more", more)
    on_peer_loop(line.release())

    for future in syncing:
        future.result()
    assert_identical(veteran, first, second, third)
    assert "Catching up from 'trainer0': waiting in line" in caplog.text


def test_no_snapshot_is_taken_for_an_asker_that_has_left_the_line(swarm, line, monkeypatch):
    pipes, keep_alive = [], donor.keep_alive
    snapshots, take_snapshot = [], Replica.snapshot
    monkeypatch.setattr(donor, "_SNAPSHOTS_AT_ONCE", 1)
    monkeypatch.setattr(donor, "keep_alive", lambda pipe: pipes.append(pipe) or keep_alive(pipe))
    _, first = under_way(swarm, 1)
    impatient, last = (alone(swarm, mlp(seed=1), adamw) for _ in range(2))
    monkeypatch.setattr(Replica, "snapshot", lambda own, **_: snapshots.append(own) or take_snapshot(own))
    syncing = [start(first.optimizer.sync)]
    wait_until(lambda: line.held == 1)
    start(impatient.optimizer.sync)
    wait_until(lambda: len(pipes) == 2)
    impatient.averager.close()
    wait_until(lambda: pipes[1].is_closed)
    syncing.append(start(last.optimizer.sync))
    wait_until(lambda: len(pipes) == 3)
    on_peer_loop(line.release())

    for future in syncing:
        future.result()
    assert len(snapshots) == 2


def test_a_donor_that_is_stuck_in_a_step_keeps_nobody_in_line(swarm, monkeypatch, caplog):
    monkeypatch.setattr(donor, "_STUCK_SECONDS", 0.05)
    (veteran,), newcomer = under_way(swarm, 1)
    is_stuck, go_on = threading.Event(), threading.Event()

    def get_stuck(*_):
        is_stuck.set()
        go_on.wait(DEADLINE_SECONDS)

    veteran.inner.register_step_pre_hook(get_stuck)
    with newcomer.averager.paused():
        stepping = start(veteran.step, batch(1))
        wait_until(is_stuck.is_set)
    syncing = start(newcomer.optimizer.sync)
    wait_until(lambda: "Trying again, after catching up from 'trainer0' failed" in caplog.text)

    go_on.set()
    stepping.result()
    syncing.result()
    assert_identical(veteran, newcomer)


def flipped(data, _):
    return data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]


def without(*path):
    def spoil(_, snapshot):
        parent = snapshot
        for key in path[:-1]:
            parent = parent[key]
        del parent[path[-1]]
        return b"".join(Document({"snapshot": snapshot}).pieces(2**20))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (flipped, "does not match its hash"),
        (without("weights", "2.weight"), "'2.weight'"),
        (without("inner", "scheduled"), "'scheduled'"),
    ],
    ids=["a flipped bit", "a missing tensor", "a missing field"],
)
def test_no_part_of_a_corrupted_snapshot_is_applied(swarm, replace_first_document, caplog, spoil, reason):
    (veteran,), newcomer = under_way(swarm, 1)
    before_second_try = []

    async def look_and_send(pipe, data):
        before_second_try.append(newcomer.optimizer.state_dict())
        await pipe.put(data)

    async def send_spoilt(pipe, data):
        replace_first_document(look_and_send)
        await pipe.put(spoil(data, veteran.shared))

    replace_first_document(send_spoilt)
    newcomer.optimizer.sync()

    (state,) = before_second_try
    assert_same(state["shared"]["weights"], dict(mlp(seed=1).state_dict()))
    assert state["shared"]["inner"]["state"] == {}
    assert reason in caplog.text
    assert_identical(veteran, newcomer)


def test_a_donor_that_only_seems_to_be_at_the_head_gives_way_to_another(swarm, monkeypatch, caplog):
    """So it is with one whose call timed out while it downloaded the step's mean."""
    monkeypatch.setattr(donor, "_STEP_WAIT_SECONDS", 0)
    veterans, newcomer = under_way(swarm, 2)
    first_choice = newcomer.optimizer._life._start()[1].publish(confirm=True).donors[0].name
    behind, ahead = sorted(veterans, key=lambda own: own.name != first_choice)
    behind.optimizer._life._start()[0].replica.history = pb.History(id=b"the one before")

    start(newcomer.optimizer.sync).result(DEADLINE_SECONDS)

    assert_identical(ahead, newcomer)
    assert f"catching up from {behind.name!r} failed: it has not reached the head itself" in caplog.text
