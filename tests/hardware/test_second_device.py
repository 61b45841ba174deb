"""The other tests prove something only if the second device is as strict as it claims."""

import pytest
import torch

from tests.hardware import second_device
from tests.support import start

pytestmark = pytest.mark.devices("second")


@pytest.fixture
def ones():
    return torch.ones(3, device="second")


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda tensor: tensor.sum().item(), id="item"),
        pytest.param(lambda tensor: tensor.equal(tensor), id="equal"),
        pytest.param(torch.nonzero, id="a size that depends on values"),
        pytest.param(torch.Tensor.cpu, id="a copy to the host"),
        pytest.param(lambda tensor: tensor.copy_(torch.ones(3).pin_memory()), id="a blocking copy"),
        pytest.param(lambda tensor: tensor.copy_(torch.ones(3), non_blocking=True), id="a copy of pageable memory"),
    ],
)
def test_it_counts_a_wait(ones, call):
    before = second_device.waits()
    call(ones)
    assert second_device.waits() == before + 1


def test_queued_work_is_no_wait(ones):
    before = second_device.waits()
    ones.copy_(torch.ones(3).pin_memory(), non_blocking=True).add(ones).sum()
    assert second_device.waits() == before


def test_it_refuses_mixed_devices(ones):
    with pytest.raises(RuntimeError, match="devices"):
        torch.dot(ones, torch.ones(3))


def test_a_stream_may_read_what_another_wrote_only_after_its_event(ones):
    with torch.second.stream(side := torch.second.Stream(ones.device)):
        twos = torch.full((3,), 2.0, device="second")
    with pytest.raises(RuntimeError, match="races"):
        twos.sum()

    torch.second.current_stream().wait_event(side.record_event())
    assert twos.sum().item() == 6


def test_as_mps_it_refuses_other_threads_and_float64(ones):
    with second_device.as_strict_as_mps():
        assert ones.sum().item() == 3
        with pytest.raises(RuntimeError, match="another thread"):
            start(ones.sum).result()
        with pytest.raises(RuntimeError, match="float64"):
            ones.double()
