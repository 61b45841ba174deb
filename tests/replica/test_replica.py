"""A replica that is built from plain tensors, with no model and no network, follows a run's steps."""

import pytest
import torch

from averager.compression.compressors.base import Payload
from averager.compression.setting import parse_compression
from averager.replica.buffers import Buffers
from averager.replica.buffers.slots import Slots
from averager.replica.inner import InnerOptimizer, WrappedOptimizers
from averager.replica.steps import CommittedStep
from averager.replica.updates import DilocoReplica, GradientReplica
from averager.replica.weights import Weights
from averager_client import DiLoCo, SwarmOptimizer
from tests.client.optim.learners import adamw, alone, assert_same, normed, seeded, train


class PlainSlots(Slots):
    def __init__(self, buffers):
        self._buffers = buffers

    def read(self):
        return dict(self._buffers)

    def names(self):
        return set(self._buffers)

    def reshape(self, like):
        self._buffers |= {name: torch.zeros_like(tensor) for name, tensor in like.items()}


def bare_replica(kind, snapshot):
    weights = Weights({name: torch.nn.Parameter(torch.empty_like(t)) for name, t in snapshot["weights"].items()})
    buffers = {name: torch.zeros_like(tensor) for name, tensor in snapshot["buffers"].items()}
    wrapped = WrappedOptimizers([adamw(weights.parameters.values())], [])
    replica = kind(weights, Buffers(PlainSlots(buffers)), InnerOptimizer(wrapped, weights))
    replica.restore(snapshot)
    return replica


@pytest.mark.parametrize("compression", ["int8", "powersgd:1"])
@pytest.mark.parametrize(
    ("wrapper", "kind", "options"), [(SwarmOptimizer, GradientReplica, {}), (DiLoCo, DilocoReplica, {"local_steps": 1})]
)
def test_a_snapshot_and_the_steps_since_give_the_trainers_state(swarm, wrapper, kind, options, compression):
    model = torch.nn.Sequential(seeded(lambda: torch.nn.Linear(32, 32)), normed())
    learner = alone(swarm, model, adamw, kind=wrapper, compression=compression, **options)
    train([learner], 1)
    replica = bare_replica(kind, learner.optimizer.state_dict()["shared"])
    train([learner], 3, first=1)

    for step in learner.optimizer._life.started[1]._recorder.journal.after(replica.history.id):
        mean = Payload(
            replica.weights.placement.zeros(replica.shared_weights),
            replica.buffers.room_for_means(step.plan.step.tables),
        )
        compressor = parse_compression(compression).compressor(mean)
        compressor.expand(CommittedStep.from_tree(step.as_tree()).means, mean)
        with torch.no_grad():
            assert replica.apply(step, mean)

    found, expected = replica.snapshot(), learner.optimizer.state_dict()["shared"]
    assert found["history"]["step"] == 4
    for part in ("history", "weights", "outer", "buffers", *(["inner"] if wrapper is SwarmOptimizer else [])):
        assert_same(found[part], expected[part])
