"""int4 and top-k: what they keep, what they refuse, and their error buffer."""

import numpy as np
import pytest
import torch

from averager.compression.chunks import Encoded, decode, encode, encode_mean
from averager.compression.compressors.base import CompressorState, Payload, shapes_of
from averager.compression.setting import parse_compression
from averager.errors import NonFiniteChunk, NonFiniteError, ProtocolError
from averager.exchange.parts import weighted_sum
from averager.wire import pb
from averager.wire.formats import FORMATS, dtype_of_mean
from tests import hardware
from tests.support import noise

TILE = 4096
SPARSE = [pb.DTYPE_TOPK_3, pb.DTYPE_TOPK_12]


def through(values, dtype):
    return decode(Encoded.checked(*encode(values.to(hardware.device), dtype)))


def test_int4_is_off_by_at_most_half_a_step_of_its_block():
    values = (noise(8, 256) * torch.logspace(-30, 30, 8)[:, None]).flatten()
    errors = (through(values, pb.DTYPE_INT4) - values).view(8, 256).abs()
    assert (errors <= values.view(8, 256).abs().amax(1, keepdim=True) / 14 * 1.0001).all()
    assert encode(values, pb.DTYPE_INT4).size_bytes == 8 * (128 + 4)


def test_int4_puts_the_earlier_value_in_a_bytes_low_half():
    values = torch.zeros(256)
    values[:4] = torch.tensor([7.0, -7, -1, 2])
    assert bytes(encode(values, pb.DTYPE_INT4).values[:2]) == bytes([0x97, 0x2F])


def test_an_int4_mean_does_not_lose_values_that_are_always_small():
    values = 0.1 + 0.01 * noise(400, 256)
    values[:, 0], values[:, 1] = 7, 0
    assert not decode(encode(values.flatten(), pb.DTYPE_INT4)).view(400, 256)[:, 1:].any()
    mean = decode(encode_mean(values.flatten(), pb.DTYPE_INT4)).view(400, 256)
    assert mean[:, 2:].mean().item() == pytest.approx(0.1, abs=0.005)
    assert mean[:, :2].equal(values[:, :2])


@pytest.mark.parametrize("dtype", SPARSE)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e37])
def test_topk_keeps_the_largest_of_each_tile_as_a_sign_and_two_magnitudes(dtype, scale):
    values, kept = scale * noise(3, TILE), FORMATS[dtype].kept
    for tile, result in zip(values, through(values.flatten(), dtype).view(3, TILE), strict=True):
        is_kept = result != 0
        assert is_kept.sum() == kept
        assert tile[is_kept].abs().min() >= tile[~is_kept].abs().max() * (1 - 2**-10)
        assert result[is_kept].sign().equal(tile[is_kept].sign())
        assert len(result[is_kept].abs().unique()) == 2
        assert ((result - tile)[is_kept] / scale).norm() < 0.15 * (tile[is_kept] / scale).norm()


def test_topk_takes_less_than_three_tenths_of_a_bit_a_value():
    assert 8 * encode(noise(4 * TILE), pb.DTYPE_TOPK_3).size_bytes / (4 * TILE) == 0.28125


@pytest.mark.parametrize("dtype", SPARSE)
def test_ties_go_to_the_earlier_values(dtype):
    values, kept = torch.tensor([2.0, -2.0]).repeat(TILE // 2), FORMATS[dtype].kept
    assert through(values, dtype).equal(torch.cat([values[:kept], torch.zeros(TILE - kept)]))


@pytest.mark.parametrize("dtype", SPARSE)
@pytest.mark.parametrize("entries", [{}, {0: 1.5}, {TILE - 1: -3.0}, {5: -0.0, 6: 0.25, 4000: -8.0, 4001: 8.0}])
def test_a_tile_with_few_values_gains_none(dtype, entries):
    values = torch.zeros(2 * TILE)
    values[list(entries)] = torch.tensor(list(entries.values()))
    assert through(values, dtype).equal(values)


@pytest.mark.parametrize("dtype", SPARSE)
def test_positions_may_crowd_at_either_end(dtype):
    values, kept = torch.zeros(2 * TILE), FORMATS[dtype].kept
    values[TILE - kept : TILE + kept] = 1
    assert through(values, dtype).equal(values)


@pytest.mark.parametrize("dtype", [pb.DTYPE_INT4, *SPARSE])
def test_a_device_gives_the_same_bytes_as_the_host(dtype):
    values = noise(4 * TILE).bfloat16().float()  # with many ties
    on_host, on_device = encode(values, dtype), encode(values.to(hardware.device), dtype)
    assert (bytes(on_host.values), bytes(on_host.scales)) == (bytes(on_device.values), bytes(on_device.scales))
    assert decode(on_host, torch.empty_like(values, device=hardware.device)).cpu().equal(decode(on_host))


def tile_with(bits, low_parts=()):
    """A tile of topk:3% with these bits of its bitmap set, written as the protocol's description has it."""
    planes = np.zeros((7, 120), bool)
    for entry, low in enumerate(low_parts):
        planes[:5, entry] = [low >> bit & 1 for bit in range(5)]
    bitmap = np.isin(np.arange(248), list(bits))
    return np.packbits(np.concatenate([bitmap, planes.ravel()]), bitorder="little").tobytes()


def test_a_tile_that_is_written_by_hand_is_read():
    chunk = Encoded.checked(0, pb.DTYPE_TOPK_3, tile_with([0, 4], [3, 31]), np.float32([2, 5]).tobytes())
    assert {int(at): decode(chunk)[at].item() for at in decode(chunk).nonzero()} == {3: 2, 3 * 32 + 31: 2}


@pytest.mark.parametrize(
    ("tile", "complaint"),
    [
        (tile_with(range(121)), "has 121 positions"),
        (tile_with([128]), "a position is 4096"),
        (tile_with([0, 1], [7, 7]), "repeated"),
        (tile_with([0, 1], [7, 6]), "out of order"),
    ],
    ids=["too many", "out of range", "repeated", "out of order"],
)
def test_malformed_positions_are_refused(tile, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        Encoded.checked(0, pb.DTYPE_TOPK_3, tile + tile_with([]), bytes(16))


@pytest.mark.parametrize("magnitude", [np.nan, np.inf, -np.inf, 3.4e38])
def test_magnitudes_must_be_finite(magnitude):
    with pytest.raises(NonFiniteChunk):
        Encoded.checked(0, pb.DTYPE_TOPK_3, tile_with([0]), np.float32([1, magnitude]).tobytes())


class Sender:
    def __init__(self, setting, tensors):
        self.compression, self.state = parse_compression(setting), CompressorState(shapes_of(tensors))

    def offer(self, tensors):
        self.compressor = self.compression.compressor(Payload(tensors), 1.0, self.state)
        (chunk,) = self.compressor.vector([]).chunks()
        return chunk


def one_round(senders, contributions, unapplied=()):
    chunks = [sender.offer(tensors) for sender, tensors in zip(senders, contributions, strict=True)]
    mean = encode_mean(weighted_sum([1 / len(chunks)] * len(chunks), chunks), dtype_of_mean(chunks[0].dtype))
    for sender in senders:
        sender.compressor.commit([[mean]], unapplied, 1.0)
    result = {name: torch.empty_like(tensor) for name, tensor in contributions[0].items()}
    senders[0].compressor.expand([[mean]], Payload(result))
    return chunks, result


def awkward(seed):
    shapes = {"scalar": (), "empty": (0, 3), "odd": (3, 7, 5), "long": (TILE + 1,)}
    tensors = {name: noise(*shape, seed=seed) for name, shape in shapes.items()} | {
        "strided": noise(70, 90, seed=seed).T
    }
    return {name: tensor.to(hardware.device) for name, tensor in tensors.items()}


@pytest.mark.parametrize(("setting", "memory"), [("int4", 1.0), ("topk:3%", 0.95)])
def test_what_is_not_sent_stays_in_the_error_buffer(setting, memory):
    sender, owed = Sender(setting, awkward(0)), dict.fromkeys(awkward(0), 0)
    for step in range(3):
        _, result = one_round([sender], [tensors := awkward(step)])
        owed = {name: memory * owed[name] + tensors[name] - result[name] for name in owed}
        torch.testing.assert_close(sender.state.errors, owed, atol=0.02, rtol=0)
    assert sender.state.errors["long"].abs().mean() > 0.05


def test_what_the_reducer_cuts_stays_with_its_sender():
    contributions = [{"w": noise(TILE, seed=seed).to(hardware.device)} for seed in range(16)]
    senders = [Sender("topk:3%", tensors) for tensors in contributions]
    chunks, result = one_round(senders, contributions)
    sent, is_kept, own = decode(chunks[0]), result["w"].cpu() != 0, contributions[0]["w"].cpu()
    assert (sent[~is_kept] != 0).sum() > 10
    assert senders[0].state.errors["w"].cpu().equal(torch.where(is_kept, own - sent, own))


@pytest.mark.parametrize("setting", ["int4", "topk:3%"])
def test_only_a_commit_changes_the_buffer_and_only_where_the_mean_is_used(setting):
    sender = Sender(setting, awkward(0))
    sender.offer(awkward(0))
    assert sender.state.errors == {}
    one_round([sender], [awkward(0)])
    before = {name: error.clone() for name, error in sender.state.errors.items()}
    with pytest.raises(NonFiniteError):
        sender.offer(awkward(1) | {"odd": torch.full((3, 7, 5), torch.nan, device=hardware.device)})
    sender.offer(awkward(2))
    torch.testing.assert_close(sender.state.errors, before, atol=0, rtol=0)
    one_round([sender], [awkward(3)], unapplied={"long"})
    assert sender.state.errors["long"].equal(before["long"])
    assert not sender.state.errors["strided"].equal(before["strided"])


@pytest.mark.parametrize("setting", ["int4", "topk:3%"])
def test_huge_values_do_not_poison_the_buffer(setting):
    tensors = {"w": (3e38 * noise(TILE).tanh()).to(hardware.device)}
    sender = Sender(setting, tensors)
    for _ in range(3):
        (chunk,), result = one_round([sender], [tensors])
        Encoded.checked(*chunk)
        assert result["w"].isfinite().all()
        assert sender.state.errors["w"].isfinite().all()


def test_a_contribution_that_was_counted_unbeknown_does_not_go_twice():
    sender = Sender("topk:3%", zeros := {"w": torch.zeros(TILE, device=hardware.device)})
    one_round([sender], [{"w": noise(TILE).to(hardware.device)}])
    counted = decode(sender.offer(zeros))
    sender.compressor.correction()()
    assert not (decode(sender.offer(zeros)) * counted).any()
