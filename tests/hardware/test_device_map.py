"""Models that `device_map` has spread out: over several devices, or with a frozen base on the meta device."""

import pytest
import torch
from torch import nn

from tests import hardware
from tests.client.optim.learners import Learner, Loop, alone, assert_same, miss, mlp, train
from tests.hardware.settings import each_kind_of_codec, each_wrapper


class Offloaded(nn.Module):
    """It fetches its values for each forward pass."""

    def __init__(self, layer):
        super().__init__()
        self._values = layer.weight.detach(), layer.bias.detach()
        self.weight, self.bias = (nn.Parameter(value.to("meta"), requires_grad=False) for value in self._values)

    def forward(self, inputs):
        return nn.functional.linear(inputs, *self._values)

    def _apply(self, function):
        return self


class OnTheHost(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.cpu()

    def forward(self, inputs):
        return self.layer(inputs.cpu()).to(hardware.device)

    def _apply(self, function):
        return self


def adapted(*, is_offloaded):
    model = mlp()
    model[0] = Offloaded(model[0]) if is_offloaded else model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("offloaded", [(True, False), (False, True), (True, True)], ids=["senior", "junior", "both"])
def test_an_offloaded_base_trains_like_one_in_memory_and_causes_no_warning(swarm, caplog, offloaded):
    models = [adapted(is_offloaded=is_offloaded) for is_offloaded in offloaded]
    learners, reference = list(map(Learner, swarm.trainers(2), models)), Loop(adapted(is_offloaded=False))
    learners[0].optimizer.sync()
    learners[1].optimizer.param_groups[0]["lr"] = 5.0  # it must not win just because the senior's base is unknown
    train(learners, 2, reference=reference)

    for model in models:
        torch.testing.assert_close(model[2].state_dict(), reference.model[2].state_dict())
    assert caplog.messages == []


@each_wrapper(local_steps=1)
def test_a_newcomer_with_an_offloaded_base_resumes_and_catches_up(swarm, kind):
    veteran, newcomer = (alone(swarm, adapted(is_offloaded=True), kind=kind) for _ in range(2))
    miss(newcomer, [veteran], 4)
    newcomer.optimizer.load_state_dict(newcomer.optimizer.state_dict())
    newcomer.optimizer.sync()
    assert_same(newcomer.shared, veteran.shared)


@pytest.mark.devices("second", "cuda")
@each_kind_of_codec
@each_wrapper(local_steps=1)
def test_a_model_that_is_split_between_devices_trains_like_a_whole_one(swarm, kind, compression):
    split, whole = mlp(), mlp()
    split[0] = OnTheHost(split[0])
    for run, model in ("split", split), ("whole", whole):
        train([alone(swarm, model, kind=kind, compression=compression, run=run)], 3)
    torch.testing.assert_close(list(split.parameters()), list(whole.parameters()), check_device=False)
