"""int4 and top-k between trainers."""

import io

import pytest
import torch

from averager_client import Averager, ConfigError, MismatchError
from tests.support import average_together, noise, start

SMALL = ["int4", "topk:3%"]


def gradients(seed):
    return {"bias": noise(5, seed=seed), "empty": torch.zeros(0), "weight": noise(600, 500, seed=seed)}


@pytest.mark.parametrize("reduction", ["mean", "clipped"])
@pytest.mark.parametrize("compression", SMALL)
def test_all_get_the_same_bytes_and_the_rounds_add_up_to_the_true_mean(any_swarm, compression, reduction):
    trainers, total = any_swarm.trainers(3, compression=compression, reduction=reduction), 0
    mean = sum(weight * gradients(seed)["weight"] for seed, weight in enumerate([2, 3, 4])) / 9
    for round in range(30 if compression == "topk:3%" else 2):
        tensors = [{name: t * (round == 0) for name, t in gradients(seed).items()} for seed in range(3)]
        average_together(trainers, tensors, [2, 3, 4])
        assert all(own[name].equal(tensors[0][name]) for own in tensors for name in own)
        total += tensors[0]["weight"]
    assert (total - mean).norm() < (0.55 if compression == "topk:3%" else 0.16) * mean.norm()


@pytest.mark.parametrize(("compression", "bits"), [("int4", 4.125), ("topk:3%", 0.28125)])
def test_a_trainer_sends_as_few_bytes_as_the_codec_says(swarm, compression, bits):
    server = swarm.server()
    trainers = swarm.trainers(2, compression=compression, join=server.address, outbound_only=True)
    results = average_together(trainers, [noise(2**20, seed=seed) for seed in range(2)])
    assert [8 * result.bytes_sent / 2**20 for result in results] == [bits, bits]


@pytest.mark.parametrize("compression", SMALL)
def test_zeros_stay_zeros_and_a_trainer_without_weight_only_receives(swarm, compression):
    trainers = swarm.trainers(2, compression=compression)
    tensors = [torch.zeros(5000), torch.full((5000,), torch.nan)]
    average_together(trainers, tensors, [1, 0])
    assert not any(tensor.any() for tensor in tensors)
    assert trainers[1].state_dict()["keys"] == {}


@pytest.mark.parametrize("compression", SMALL)
def test_the_error_buffer_survives_a_checkpoint(swarm, compression):
    first, second, fresh = (swarm.trainer(run, min_trainers=1, compression=compression) for run in "abc")
    first.average(gradients(0))
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    results = [gradients(1) for _ in range(3)]
    for averager, tensors in zip([first, second, fresh], results, strict=True):
        averager.average(tensors)
    assert results[0]["weight"].equal(results[1]["weight"])
    assert not results[0]["weight"].equal(results[2]["weight"])


@pytest.mark.parametrize(
    ("compression", "part"), [("int4", "errors"), ("powersgd:1", "errors"), ("powersgd:1", "bases")]
)
def test_a_state_that_lacks_one_buffer_is_damaged(swarm, compression, part):
    averager = swarm.trainer(min_trainers=1, compression=compression)
    averager.average({"a": noise(64, 64), "b": noise(64, 64)})
    state = averager.state_dict()
    del state["keys"][""][part]["a"]
    with pytest.raises(ConfigError, match="its buffers do not fit its shapes"):
        averager.load_state_dict(state)


def test_int4_shares_a_round_with_other_dense_codecs_and_takes_a_median(swarm):
    trainers = [swarm.trainer(min_trainers=3, compression=c, reduction="median") for c in ("int4", "fp16", "int4")]
    average_together(trainers, tensors := [torch.full((300,), value) for value in (1.0, 2.0, 100.0)])
    torch.testing.assert_close(tensors, [torch.full((300,), 2.0)] * 3)


def test_topk_shares_a_round_with_no_other_codec(swarm):
    *sparse, dense = (swarm.trainer(compression=c, patience=60) for c in ("topk:3%", "topk:3%", "fp16"))
    calls = [start(averager.average, torch.ones(4096)) for averager in sparse]
    with pytest.raises(MismatchError, match="it uses fp16 here, and topk:3% there"):
        dense.average(torch.ones(4096))
    assert all(len(call.result().trainers) == 2 for call in calls)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"compression": "topk:3%", "reduction": "median"}, "A median of topk:3% is almost all zeros"),
        ({"compression": "topk:12%"}, "one rate, written 'topk:3%'"),
        ({"compression": "topk"}, "one rate"),
        ({"compression": "powersgd:4+int4"}, "Unknown codec 'int4' for PowerSGD's factors"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Averager(**options)
