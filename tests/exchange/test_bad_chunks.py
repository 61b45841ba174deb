"""A peer whose chunks are damaged on their way out, as by bad memory or a bug, past all of its own checks."""

import math
import struct

import pytest
import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.errors import NonFiniteChunk
from averager.exchange.reducer import Reducer
from averager.peer.remote_lanes import RemoteLane
from averager.replica.replica import require_no_nan
from averager.transport.frames import pack
from averager.v1 import tensor_pb2 as pb
from averager.v1.peer_pb2 import Upload
from averager_client import PeerError
from averager_client._link import remote
from tests.support import average_together, filled, start, wait_until

SHAPE = (400_000,)


def with_nan(chunk):
    return chunk._replace(values=bytes(chunk.values[:-4]) + struct.pack("<f", math.nan))


def framed(*chunks):
    return [pack(Upload(), chunk) for chunk in chunks]


# What goes out in place of a share's second chunk. None ends the stream.
DAMAGE = {
    "nan": (lambda chunk: framed(with_nan(chunk)), "not all finite"),
    "no dtype": (lambda chunk: framed(chunk._replace(dtype=0)), "no wire dtype"),
    "another dtype": (lambda chunk: framed(encode(decode(chunk), pb.DTYPE_INT8, chunk.offset)), "found int8"),
    "a false dtype": (lambda chunk: framed(chunk._replace(dtype=pb.DTYPE_FLOAT16)), "whole tiles"),
    "short": (lambda chunk: framed(chunk.cut(chunk.offset, chunk.stop - 256)), "expected values"),
    "stale": (lambda chunk: framed(chunk._replace(offset=chunk.offset - 256)), "expected values"),
    "truncated": (lambda chunk: [framed(chunk)[0][:-100]], "cannot be parsed"),
    "missing": (lambda chunk: [None], "the upload ended after 1 of"),
}


def peer_id(trainer):
    return trainer.status()["asked"]


def failures(trainer):
    return " ".join(failure["reason"] for failure in trainer.status()["failures"])


@pytest.fixture
def spoil_uploads(monkeypatch):
    def spoil(trainer, damage):
        culprit, send, open_lane = peer_id(trainer), RemoteLane.send, RemoteLane.__init__

        def open_counting(lane, *arguments):
            open_lane(lane, *arguments)
            lane.until_damage = 2 if lane._header.sender == culprit else math.inf

        async def send_damaged(lane, chunk):
            lane.until_damage -= 1
            if lane.until_damage:
                return await send(lane, chunk)
            for data in damage(chunk):
                await (lane._send(data) if data else lane._call.finish_sending())
            return None

        monkeypatch.setattr(RemoteLane, "__init__", open_counting)
        monkeypatch.setattr(RemoteLane, "send", send_damaged)

    return spoil


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_upload_leaves_its_sender_out_by_name_and_the_round_goes_on(swarm, spoil_uploads, kind):
    *healthy, broken = swarm.trainers(3, min_trainers=2)
    tensors, (damage, reason) = filled(1, 3, 8, shape=SHAPE), DAMAGE[kind]
    spoil_uploads(broken, damage)
    start(broken.average, tensors[2])

    results = average_together(healthy, tensors[:2])

    assert (results[0].trainers, results[0].attempts) == (("trainer0", "trainer1"), 2)
    assert [tensor.unique().item() for tensor in tensors] == [2, 2, 8]
    assert "the chunks of peer 'trainer2'" in failures(healthy[0])
    assert reason in failures(healthy[0])


def test_a_run_that_needs_the_bad_sender_waits_and_says_why(swarm, spoil_uploads):
    healthy, broken = swarm.trainers(2)
    tensors = filled(1, 3, shape=SHAPE)
    spoil_uploads(broken, DAMAGE["nan"][0])
    start(broken.average, tensors[1]), start(healthy.average, tensors[0])

    def reasons():
        return [line["waiting"].get("", "") for line in healthy.status()["runs"]["default"]["trainers"]]

    wait_until(lambda: all("'trainer1' at" in reason and "not all finite" in reason for reason in reasons()))
    assert [tensor.unique().item() for tensor in tensors] == [1, 3]


@pytest.mark.parametrize(
    "garbage",
    [
        with_nan,
        lambda chunk: chunk.cut(chunk.offset, chunk.stop - 256),
        lambda c: encode(torch.ones(c.stop - c.offset), pb.DTYPE_INT8, c.offset),
    ],
    ids=["nan", "short", "another dtype"],
)
def test_a_reducer_that_returns_garbage_loses_its_share_and_still_contributes(swarm, monkeypatch, garbage):
    trainers, tensors = swarm.trainers(3), filled(1, 3, 8, shape=SHAPE)
    culprit, mean = peer_id(trainers[2]), Reducer.mean

    async def bad_mean(reduction, receiver, index):
        chunk, ready_at = await mean(reduction, receiver, index)
        return garbage(chunk) if reduction.peer == culprit != receiver else chunk, ready_at

    monkeypatch.setattr(Reducer, "mean", bad_mean)
    wait_until(lambda: average_together(trainers, filled(1, 3, 8, shape=SHAPE))[0].attempts == 2)  # once it has a share
    results = average_together(trainers, tensors)

    assert results[0].attempts == 1
    assert [tensor.unique().item() for tensor in tensors] == pytest.approx([4, 4, 4])
    assert "the mean from peer 'trainer2'" in failures(trainers[0])
    assert [peer["share"] for peer in trainers[0].status()["peers"] if peer["id"] == culprit] == [0]


def test_a_reducer_that_faults_sound_chunks_puts_one_peer_out_at_most(swarm, monkeypatch):
    trainers, tensors = swarm.trainers(4, min_trainers=3), filled(2, 2, 2, 2, shape=SHAPE)
    culprit, add = peer_id(trainers[1]), Reducer.add

    async def add_or_complain(reduction, sender, chunk):
        if reduction.peer == culprit != sender:
            raise NonFiniteChunk("its own memory is bad")
        await add(reduction, sender, chunk)

    monkeypatch.setattr(Reducer, "add", add_or_complain)
    calls = [start(trainer.average, tensor) for trainer, tensor in zip(trainers, tensors, strict=True)]

    assert (len(calls[1].result().trainers), calls[1].result().attempts) == (3, 2)
    assert "could not be used at peer 'trainer1'" in failures(trainers[1])


def test_a_receiver_that_faults_every_mean_sits_out(swarm, monkeypatch):
    healthy = swarm.trainers(3, min_trainers=2)
    broken = swarm.trainer(outbound_only=True)
    culprit, receive = peer_id(broken), RemoteLane.receive

    async def receive_or_complain(lane):
        if lane._header.sender == culprit:
            raise NonFiniteChunk("its own memory is bad")
        return await receive(lane)

    monkeypatch.setattr(RemoteLane, "receive", receive_or_complain)
    start(broken.average, filled(8, shape=SHAPE))
    assert len(average_together(healthy, filled(1, 3, 8, shape=SHAPE))[0].trainers) == 3


def test_a_server_refuses_one_trainers_nan_and_its_neighbours_do_not_wait(swarm, monkeypatch):
    address = swarm.server().address
    *healthy, broken = (swarm.trainer(peer=address, patience=1000) for _ in range(3))
    tensors, sound = filled(1, 3, 8), remote._encode

    def encode_eights_badly(source, *arguments):
        return with_nan(sound(source, *arguments)) if source.read(0, 256)[0] == 8 else sound(source, *arguments)

    monkeypatch.setattr(remote, "_encode", encode_eights_badly)
    with pytest.raises(PeerError, match="not all finite"):
        broken.average(tensors[2])

    assert average_together(healthy, tensors[:2])[0].trainers == ("trainer0", "trainer1")
    assert [tensor[0] for tensor in tensors] == [2, 2, 8]


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, 3.4e38])
@pytest.mark.parametrize(
    "dtype", [pb.DTYPE_FLOAT32, pb.DTYPE_FLOAT16, pb.DTYPE_BFLOAT16, pb.DTYPE_INT8], ids=pb.Dtype.Name
)
def test_every_codec_shows_a_value_that_is_not_finite_and_passes_the_largest_that_is(dtype, value):
    values = torch.full((512,), torch.finfo(torch.bfloat16).max)
    values[::2] *= -1
    encode(values, dtype).require_finite()
    values[300] = value
    with pytest.raises(NonFiniteChunk):
        encode(values, dtype).require_finite()


@pytest.mark.parametrize("scale", [math.nan, math.inf, -1e38])
def test_finite_values_with_a_wild_scale_are_refused(scale):
    with pytest.raises(NonFiniteChunk):
        Encoded.checked(0, pb.DTYPE_INT8, b"\x7f" * 256, struct.pack("<f", scale))


@pytest.mark.parametrize("part", ["weights", "outer", "inner", "buffers"])
def test_a_snapshot_with_nan_anywhere_is_refused(part):
    snapshot = {name: {"sound": torch.ones(2)} for name in ("weights", "outer", "inner", "buffers")}
    require_no_nan(snapshot, {})
    snapshot[part]["odd"] = torch.tensor([1, math.nan])
    with pytest.raises(ValueError, match=r"(?i)nan"):
        require_no_nan(snapshot, {})
