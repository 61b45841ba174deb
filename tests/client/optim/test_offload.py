"""`offload=True` moves tensors to the host, and changes no result beyond rounding."""

import functools

import pytest
import torch
from torch import nn

from averager.compression import crossing
from averager_client import ConfigError, DiLoCo, SwarmOptimizer
from tests import hardware
from tests.client.optim.learners import (
    BATCH,
    WIDTH,
    Dial,
    Learner,
    adamw,
    alone,
    assert_same,
    batch,
    loss_of,
    miss,
    mlp,
    normed,
    plain_sgd,
    seeded,
    through_a_file,
    train,
)
from tests.client.optim.odd_optimizers import Lookahead, ScheduleFree
from tests.hardware.settings import each_kind_of_codec, each_wrapper

decay = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that these small tensors are cut within their rows, and cross in several batches."""
    for name, size in {"_PIECE_ON_CPU": 200, "_PIECE_ON_DEVICE": 50, "_BATCH_BYTES": 1024}.items():
        monkeypatch.setattr(crossing, name, size)


def plain_and_offloaded(swarm, model, *arguments, **options):
    """Each in a run of its own."""
    return [alone(swarm, model(), *arguments, run=str(o), offload=o, **options) for o in (False, True)]


def assert_close(one, other, **tolerances):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), **tolerances)


@each_kind_of_codec
@each_wrapper(local_steps=2)
def test_it_trains_as_the_plain_path_does(swarm, kind, compression):
    plain, offloaded = plain_and_offloaded(swarm, normed, adamw, kind=kind, compression=compression, schedule=decay)
    for learner in plain, offloaded:
        train([learner], 6)
    assert_close(plain, offloaded, rtol=1e-4, atol=1e-5)
    assert plain.lr == offloaded.lr < 0.01


def strided():
    """One weight is not contiguous, and one gets no gradient."""

    class Strided(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(WIDTH // 4, 4, 2).to(memory_format=torch.channels_last)
            self.unused = nn.Parameter(torch.ones(3))

        def forward(self, inputs):
            return self.convolution(inputs.view(len(inputs), -1, 2, 2)).flatten(1)

    return seeded(Strided)


INNERS = {
    "fused": functools.partial(adamw, fused=True),
    "state made at once": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "wrapping": Lookahead,
}


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_so_it_does_with_other_layouts_optimizers_and_batches_that_add_up(swarm, inner, dtype):
    options = {"target_batch_size": 3 * BATCH}
    plain, offloaded = plain_and_offloaded(swarm, lambda: strided().to(dtype), INNERS[inner], **options)
    for learner in plain, offloaded:
        train([learner], 9)
    assert_close(plain, offloaded)
    assert offloaded.optimizer.swarm_step == 3


@each_wrapper(local_steps=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offloaded", [0, 1], ids=["donor", "newcomer"])
def test_offloaded_and_plain_trainers_share_a_run(swarm, caplog, kind, dtype, offloaded):
    def join(index):
        return alone(swarm, mlp().to(dtype), adamw, kind=kind, compression="powersgd:2", offload=index == offloaded)

    train([veteran := join(0)], 2)
    (newcomer := join(1)).optimizer.sync()
    train([veteran, newcomer], 4, first=2)
    miss(newcomer, [veteran], 2, first=6)
    newcomer.optimizer.sync()

    assert_close(veteran, newcomer)
    assert newcomer.optimizer.swarm_step == veteran.optimizer.swarm_step >= 4
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@each_wrapper(local_steps=2)
@pytest.mark.parametrize("saved", [False, True], ids=["from plain", "from offloaded"])
@pytest.mark.parametrize("loaded", [False, True], ids=["to plain", "to offloaded"])
def test_they_open_each_others_checkpoints(swarm, kind, saved, loaded):
    options = {"kind": kind, "compression": "powersgd:2", "schedule": decay}
    first = alone(swarm, mlp().bfloat16(), adamw, offload=saved, **options)
    second = alone(swarm, mlp(seed=1).bfloat16(), adamw, run="another", offload=loaded, **options)
    train([first], 3)

    second.optimizer.load_state_dict(state := through_a_file(first))

    assert_same(first.model.state_dict(), second.model.state_dict())
    assert {entry["exp_avg"].dtype for entry in state["shared"]["inner"]["state"].values()} == {torch.float32}
    for learner in first, second:
        train([learner], 3, first=3)
    assert_close(first, second, **({"rtol": 0, "atol": 0} if saved == loaded else {"rtol": 0.02, "atol": 0.005}))


def test_diloco_does_not_send_its_rounding_error_as_if_it_had_learnt_it(swarm):
    options = {"kind": DiLoCo, "local_steps": 1, "outer_lr": 1 / 3, "outer_momentum": 0, "offload": True}
    learner = alone(swarm, Dial(dtype=torch.bfloat16), plain_sgd, **options)
    learner.push(1.0)
    agreed = learner.shared["weights"]["value"]
    assert agreed != learner.model.value.float().cpu()

    learner.push(0.0)

    assert learner.shared["weights"]["value"] == agreed


@pytest.mark.parametrize("after_batch", [1, 2, 3])
def test_what_the_script_does_to_weights_between_steps_is_kept(swarm, after_batch):
    learner = alone(swarm, Dial(dtype=torch.bfloat16), plain_sgd, target_batch_size=2 * BATCH, offload=True)
    for index in range(1, 5):
        learner.push(1.0)
        if index == after_batch:
            learner.model.value.data.add_(10)
    assert learner.model.value.item() == 8


@each_wrapper(local_steps=2)
def test_an_optimizer_with_modes_shows_the_same_weights(swarm, kind):
    plain, offloaded = plain_and_offloaded(swarm, mlp, ScheduleFree, kind=kind)
    for learner in plain, offloaded:
        learner.optimizer.train()
        train([learner], 3)
        learner.optimizer.eval()
    assert_close(plain, offloaded)
    for learner in plain, offloaded:
        learner.optimizer.train()
        train([learner], 1, first=3)
    assert_close(plain, offloaded)


@each_wrapper(local_steps=1)
def test_a_scaler_and_clipping_find_the_models_gradients(swarm, kind):
    plain, offloaded = plain_and_offloaded(swarm, mlp, kind=kind)
    scaler = torch.amp.GradScaler(hardware.device, init_scale=1024.0)
    for step in range(3):
        plain.backward(batch(step))
        nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1)
        plain.optimizer.step()

        offloaded.optimizer.zero_grad()
        scaler.scale(loss_of(offloaded.model, batch(step))).backward()
        scaler.unscale_(offloaded.optimizer)
        nn.utils.clip_grad_norm_(offloaded.optimizer.param_groups[0]["params"], 0.1)
        scaler.step(offloaded.optimizer)
        scaler.update()
    assert_close(plain, offloaded)


def test_state_on_the_host_is_hidden_from_frameworks_that_would_move_it(swarm):
    train([learner := alone(swarm, mlp(), adamw, offload=True)], 1)
    assert not learner.optimizer.state
    assert {tensor.device.type for entry in learner.inner.state.values() for tensor in entry.values()} == {"cpu"}


def test_offload_is_true_or_false(swarm):
    with pytest.raises(ConfigError, match="offload must be true or false, found 'cpu'"):
        Learner(swarm.trainer(), kind=SwarmOptimizer, offload="cpu")
