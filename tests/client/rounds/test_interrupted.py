"""Calls that end while their round is under way: all or nothing, counted at most once, and nothing leaked."""

import asyncio
import gc
import itertools
import signal
import struct
import tracemalloc
import weakref
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest
import torch

from averager.compression.compressors.powersgd import PowerSgd
from averager.compression.vectors import TensorVector
from averager.config.settings import PeerSettings
from averager.exchange.reducer import Reducer
from averager.peer.peer import Peer
from averager.v1.swarm_pb2 import Offer, Trainer
from averager.v1.tensor_pb2 import DTYPE_FLOAT32
from averager_client import RoundTimeout, TensorError
from averager_client._rounds.round import Round
from tests.client.optim.learners import Learner, batch
from tests.client.rounds.gradients import assert_same_state, gradients, pending_error
from tests.support import (
    average_together,
    filled,
    free_address,
    noise,
    on_peer_loop,
    start,
    together,
    wait_until,
    wait_until_gone,
    wait_until_offered,
)

SEVENS = struct.pack("<f", 7) * 4  # how a relay recognises a tensor of sevens
UNREADABLE = 13.0


def with_sevens(model):
    """The bias travels with Q, so a relay can let P pass and stall Q."""
    return model | {"bias": torch.full_like(model["bias"], 7)}


@pytest.fixture
def near_and_far(swarm, relay_to):
    """Makes two trainers on one server, the far one behind a relay."""

    def make(**options):
        server = swarm.server()
        relay = relay_to(server.address)
        return swarm.trainer(peer=server.address, **options), swarm.trainer(peer=relay.address, **options), relay

    return make


@pytest.fixture
def failing_device(monkeypatch):
    """Reading a vector of UNREADABLE fails after its first chunk: a little later each time, and by its last."""
    read, lifetimes, reads_left = TensorVector.read, itertools.cycle(range(1, 10)), weakref.WeakKeyDictionary()

    def read_or_fail(vector, start, stop):
        if read(vector, 0, 256)[0] == UNREADABLE:
            reads_left[vector] = reads_left[vector] - 1 if vector in reads_left else next(lifetimes)
            if reads_left[vector] <= 0 or stop == len(vector):
                raise RuntimeError("the device fell off the bus")
        return read(vector, start, stop)

    monkeypatch.setattr(TensorVector, "read", read_or_fail)


def test_a_timeout_after_the_commit_says_that_it_may_have_counted(near_and_far, time_out):
    near, far, relay = near_and_far()
    tensors = filled(6, 8, shape=(100,))
    relay.down.stall_at(SEVENS)
    pending = near.average_async(tensors[0])

    with pytest.raises(RoundTimeout, match="may still receive") as caught:
        time_out(lambda: far.average(tensors[1]), once=pending.done)

    assert caught.value.maybe_counted
    assert pending.result().trainers == ("trainer0", "trainer1")
    assert [tensor[0] for tensor in tensors] == [7, 8]
    relay.down.release()
    assert [result.missed for result in average_together([near, far], filled(1, 3))] == [0, 0]


def test_a_download_that_breaks_off_is_sent_again(near_and_far):
    near, far, relay = near_and_far()
    tensors = filled(6, 8, shape=(100,))
    relay.down.stall_at(SEVENS)
    pending = far.average_async(tensors[1])
    result = near.average(tensors[0])
    wait_until(lambda: relay.down.is_stalled)
    relay.reset()

    assert pending.result().round == result.round
    assert [tensor[0] for tensor in tensors] == [7, 7]


def test_ctrl_c_in_powersgds_commit_waits_until_the_tensors_are_written_too(swarm, monkeypatch):
    (trainer,) = swarm.trainers(1, compression="powersgd:1")
    commit, before, tensor = PowerSgd.commit, noise(64, 64), noise(64, 64)

    def interrupted_commit(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return commit(*args, **kwargs)

    monkeypatch.setattr(PowerSgd, "commit", interrupted_commit)
    with pytest.raises(KeyboardInterrupt):
        trainer.average({"matrix": tensor})

    torch.testing.assert_close(tensor + pending_error(trainer), before)


@pytest.mark.parametrize("through_an_optimizer", [False, True])
def test_ctrl_c_right_after_the_offer_withdraws_it(swarm, monkeypatch, through_an_optimizer):
    trainer = swarm.trainer()

    def interrupt(_):
        wait_until_offered(trainer)
        raise KeyboardInterrupt

    monkeypatch.setattr(Round, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Learner(trainer).step(batch(0)) if through_an_optimizer else trainer.average(torch.ones(3))

    assert not trainer._link._attachment.reasons()


def test_a_reducer_that_cannot_sum_loses_its_share(swarm, monkeypatch, caplog):
    trainers, tensors = swarm.trainers(2), filled(1, 3, shape=(100_000,))
    add, broken = Reducer.add, []

    async def add_or_fail(reduction, sender, chunk):
        reducer = reduction.peer
        broken[:] = broken or [reducer]  # the first one that is asked
        if sender != reducer and reducer in broken:
            raise MemoryError
        await add(reduction, sender, chunk)

    monkeypatch.setattr(Reducer, "add", add_or_fail)
    results = average_together(trainers, tensors)

    assert results[0].attempts > 1
    assert [tensor.unique().item() for tensor in tensors] == [2, 2]
    assert "MemoryError" in caplog.text
    caplog.clear()


async def test_a_contribution_that_its_withdrawal_overtook_is_not_counted():
    """A remote trainer sends the two on different connections."""
    peer = await Peer.start(PeerSettings.of())
    attachment = peer.attach(Trainer(id="id", run="run", name="name", min_trainers=1))
    vector = TensorVector(filled(1))

    def contribute(serial):
        return attachment.contribute(Offer(serial=serial, weight=1, values=256, wire_dtype=DTYPE_FLOAT32), [], vector)

    withdrawal = await attachment.withdraw("", serial=1)
    overtaken, following = await contribute(serial=1), await contribute(serial=2)
    await peer.close(attachment)

    assert not withdrawal.maybe_counted
    assert overtaken is None
    assert following.plan.round == 1


def test_a_timeout_during_the_exchange_aborts_it_for_everyone(swarm, relay_to, time_out):
    relay = relay_to(listen := free_address())
    steady, quitter = swarm.trainer(listen=listen, advertise=relay.address), swarm.trainer()
    tensors, abandoned = filled(1, 3, shape=(100_000,)), filled(7, shape=(100_000,))
    relay.up.stall_at(SEVENS)
    pending = steady.average_async(tensors[0])

    with pytest.raises(RoundTimeout):
        time_out(lambda: quitter.average(abandoned), once=lambda: relay.up.is_stalled)
    relay.up.release()
    result, _ = together(pending.result, lambda: quitter.average(tensors[1]))

    assert result.attempts == 2
    assert [tensor.unique().item() for tensor in tensors + abandoned] == [2, 2, 7]


def miss_a_counted_round(near, far, relay, time_out, *, weight=1, **changes):
    """Returns the mean that only the near trainer received."""
    relay.down.stall_at(SEVENS)
    pending = near.average_async(mean := with_sevens(gradients(seed=2)) | changes)
    with pytest.raises(RoundTimeout) as caught:
        time_out(lambda: far.average(with_sevens(gradients(seed=3)) | changes, weight=weight), once=pending.done)
    assert caught.value.maybe_counted
    pending.result()
    relay.down.release()
    return mean


def settled_error(trainer, partner):
    """The next call settles, and at weight 0 it does nothing else to the error buffer."""
    average_together([partner, trainer], [gradients(seed=4), gradients(seed=5)], weights=[1, 0])
    return pending_error(trainer)


def test_powersgd_does_not_send_again_what_a_timed_out_call_delivered(near_and_far, time_out):
    near, far, relay = near_and_far(compression="powersgd:2")
    average_together([near, far], [gradients(seed=0), gradients(seed=1)])
    state, error = far.state_dict(), pending_error(far)

    mean = miss_a_counted_round(near, far, relay, time_out)

    assert_same_state(far.state_dict(), state)
    u = torch.linalg.svd(mean["matrix"]).U[:, :2]
    torch.testing.assert_close(settled_error(far, near), error - u @ u.T @ error)


@pytest.mark.parametrize("call", [{"weight": 0}, {"matrix": noise(90, 90)}], ids=["weight 0", "other shapes"])
def test_powersgd_keeps_an_error_buffer_that_the_timed_out_call_did_not_send(near_and_far, time_out, call):
    near, far, relay = near_and_far(compression="powersgd:2")
    average_together([near, far], [gradients(seed=0), gradients(seed=1)])
    error = pending_error(far)

    miss_a_counted_round(near, far, relay, time_out, **call)

    assert torch.equal(settled_error(far, near), error)


def test_powersgd_starts_again_from_p_when_a_trainer_quits_between_the_phases(near_and_far, time_out):
    near, far, relay = near_and_far(compression="powersgd:2")
    average_together([near, far], [gradients(seed=0), gradients(seed=1)])
    error = pending_error(far)
    relay.up.stall_at(SEVENS)
    pending = near.average_async(mean := gradients(seed=2))

    with pytest.raises(RoundTimeout) as caught:
        time_out(lambda: far.average(with_sevens(gradients(seed=3))), once=lambda: relay.up.is_stalled)
    relay.up.release()
    result, _ = together(pending.result, lambda: far.average(gradients(seed=4), weight=0))

    assert not caught.value.maybe_counted
    assert (result.trainers, result.attempts) == (("trainer0",), 2)
    assert torch.equal(mean["bias"], gradients(seed=2)["bias"])
    assert torch.equal(pending_error(far), error)


@pytest.mark.usefixtures("failing_device")
def test_a_local_error_is_raised_once_and_not_retried_as_a_network_fault(any_swarm):
    steady, failing = any_swarm.trainers(2)
    tensors, unreadable = filled(1, 3, shape=(300_000,)), filled(UNREADABLE, shape=(300_000,))
    pending = steady.average_async(tensors[0])

    with pytest.raises(TensorError, match="fell off the bus"):
        failing.average(unreadable)
    together(pending.result, lambda: failing.average(tensors[1]))

    assert [tensor.unique().item() for tensor in tensors + unreadable] == [2, 2, UNREADABLE]


async def running_tasks():
    return Counter(task.get_coro().__qualname__ for task in asyncio.all_tasks())


def open_resources():
    return on_peer_loop(running_tasks()) + Counter(descriptors=psutil.Process().num_fds())


@contextmanager
def tracing_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("failing_device")
def test_200_rounds_aborted_after_their_first_chunk_leak_nothing(any_swarm, caplog):
    steady, failing = any_swarm.trainers(2, timeout=None)
    ones, unreadable = filled(1, UNREADABLE, shape=(300_000,))

    def abort(rounds):
        waiting = start(steady.average, ones)
        for _ in range(rounds):
            with pytest.raises(TensorError):
                failing.average(unreadable)
        together(waiting.result, lambda: failing.average(ones.clone()))

    abort(1)  # opens the connections that are kept from round to round
    wait_until_gone(lambda: open_resources()["RemoteAttachment._tell"])  # a server's tasks change as it accepts a call
    before = open_resources()

    abort(150)
    with tracing_memory():  # which is slow
        abort(50)
        average_together([steady, failing], filled(1, 3))  # a server keeps the last mean for a while
        wait_until_gone(lambda: open_resources() - before)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1_000_000  # a chunk for each round would be 3 MB at the least
    assert "the link to" not in caplog.text  # no healthy peer was blamed
