import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averager.compression.chunks import encode
from averager.exchange.parts import median
from averager.monitor.overview import overview_of
from averager.monitor.report import read_status
from averager.v1.tensor_pb2 import DTYPE_FLOAT32
from averager_client import Averager, ConfigError, MismatchError, SwarmOptimizer
from averager_client._rounds import round as round_module
from tests.client.rounds.gradients import pending_error
from tests.support import average_together, filled, noise, start, together


@given(st.integers(1, 40), st.integers(0, 99))
def test_the_sorting_network_finds_the_median(count, seed):
    rows = noise(count, 256, seed=seed).mul(3).round()
    found = median([encode(row, DTYPE_FLOAT32) for row in rows])
    assert found.tolist() == [statistics.median(column) for column in rows.T.tolist()]


@pytest.mark.parametrize("codec", ["fp32", "fp16", "bf16", "int8"])
def test_the_median_is_of_each_value_and_ignores_weights(any_swarm, codec):
    tensors = [noise(100_000, seed=seed) + shift for seed, shift in enumerate([0, 0, 0, 1e6])]
    expected = torch.stack(tensors).quantile(0.5, dim=0)

    average_together(any_swarm.trainers(4, reduction=" Median", compression=codec), tensors, weights=[1, 2, 3, 1e9])

    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    torch.testing.assert_close(tensors[0], expected, rtol=0, atol=1e-6 if codec == "fp32" else 0.04)


@pytest.mark.parametrize("codec", ["fp32", "fp16", "bf16", "int8", "powersgd:1", "powersgd:2+bf16"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e25])
def test_clipping_caps_a_norm_at_twice_the_median(swarm, codec, size):
    tensors = filled(size, size, size, size * 1e6, shape=(400, 400))

    results = average_together(swarm.trainers(4, reduction="clipped", compression=codec), tensors)

    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    assert (tensors[0].double().mean().item() / size, results[0].attempts) == (pytest.approx(5 / 4, rel=0.02), 1)


def test_clipping_caps_a_weight_and_status_says_whose(any_swarm):
    trainers, tensors = any_swarm.trainers(3, reduction="clipped"), filled(4, 4, 8)

    average_together(trainers, tensors, weights=[10, 10, 1e9])

    assert [tensor[0] for tensor in tensors] == [6, 6, 6]
    lines = trainers[0].status()["runs"]["default"]["trainers"]
    assert [(line["clipped"], line["clipped_rounds"]) for line in lines] == [(False, 0), (False, 0), (True, 1)]
    run, _ = overview_of(read_status(trainers[0]._link.status())).runs["default"].sections
    assert (run.rows[2][0].tag, run.notes) == ("clipped", ["'trainer2' was clipped in 1 round"])


def test_a_majority_of_zeros_caps_the_rest_at_zero(swarm):
    average_together(swarm.trainers(3, reduction="clipped"), tensors := filled(0, 0, 1e6))
    assert tensors[0].tolist() == [0, 0, 0]


def test_one_spike_does_not_linger_in_powersgds_error_buffer(swarm):
    trainers = swarm.trainers(3, reduction="clipped", compression="powersgd:2")
    average_together(trainers, [{"matrix": noise(128, 128, seed=n) * scale} for n, scale in enumerate([1, 1, 1e6])])
    sound, _, spiked = (pending_error(trainer).norm() for trainer in trainers)
    assert spiked < 4 * sound


def test_ordinary_contributions_give_the_plain_mean(swarm):
    tensors = filled(2, 3, 4, 0)
    average_together(swarm.trainers(4, reduction="clipped"), tensors, weights=[1, 2, 2, 0])
    assert [tensor[0].item() for tensor in tensors] == pytest.approx([3.2] * 4)


@pytest.fixture
def understated_norms(monkeypatch):
    true_norm = round_module.norm_before
    monkeypatch.setattr(round_module, "norm_before", lambda *arguments: min(true_norm(*arguments), 1000.0))


@pytest.mark.usefixtures("understated_norms")
def test_a_peer_that_understates_its_norm_is_left_out_by_name(swarm):
    swarm.server()  # a reducer without trainers has to be heard too
    *honest, liar = swarm.trainers(3, reduction="clipped", min_trainers=2)
    tensors = filled(1.5, 2.5, 1e6, shape=(100_000,))
    start(liar.average, tensors[2])

    results = average_together(honest, tensors[:2])

    assert (results[0].trainers, results[0].attempts) == (("trainer0", "trainer1"), 2)
    assert [tensor[0] for tensor in tensors] == [2, 2, 1e6]
    assert "'trainer2' are larger than it said" in honest[0].status()["failures"][-1]["reason"]


@pytest.mark.usefixtures("understated_norms")
def test_a_server_measures_its_trainers_norms_itself(swarm):
    address = swarm.server().address
    trainers = [swarm.trainer(peer=address, reduction="clipped", min_trainers=3) for _ in range(3)]
    average_together(trainers, tensors := filled(3, 3, 1e6, shape=(100_000,)))
    assert tensors[0][0] == pytest.approx(4, rel=1e-4)


def test_another_reduction_is_a_mismatch_that_names_both(swarm):
    clipped = [swarm.trainer(reduction="clipped") for _ in range(2)]
    average_together(clipped, filled(1, 3))
    odd = swarm.trainer()
    waiting = start(clipped[0].average, filled(1))
    with pytest.raises(MismatchError, match="reduction='mean' here, and reduction='clipped' there"):
        odd.average(filled(1))
    together(waiting.result, lambda: clipped[1].average(filled(1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reduction": "cliped"}, "'clipped'"), ({"reduction": "median", "compression": "powersgd:4"}, "dense codec")],
)
def test_a_reduction_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Averager(**options)


@pytest.mark.parametrize(("reduction", "rate"), [("clipped", "nan"), ("median", "inf"), ("median", 1e6)])
def test_optimizers_shrug_off_huge_gradients_and_statistics_and_a_wild_learning_rate(swarm, reduction, rate):
    models = [torch.nn.BatchNorm1d(2) for _ in range(3)]
    inners = [torch.optim.SGD(m.parameters(), lr=0.1) for m in models]
    trainers = swarm.trainers(3, reduction=reduction)
    optimizers = [SwarmOptimizer(*parts, batch_size=4) for parts in zip(models, inners, trainers, strict=True)]
    together(*(optimizer.sync for optimizer in optimizers))
    inners[0].param_groups[0]["lr"] = float(rate)
    for model, scale in zip(models, [1e6, 1, 1], strict=True):
        (model(noise(4, 2) * scale).mean() * scale).backward()

    together(*(optimizer.step for optimizer in optimizers))

    for model in models:
        assert model.bias.tolist() == pytest.approx([-0.05 * {"clipped": 4 / 3, "median": 1}[reduction]] * 2)
        assert model.running_var.max() < 2
