import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from averager_client import ConfigError, DiLoCo, MismatchError, PeerError, SwarmOptimizer
from averager_client._optim.checkpoint import VERSION
from tests.client.optim import old_checkpoints
from tests.client.optim.learners import (
    BATCH,
    WIDTH,
    Learner,
    adamw,
    alone,
    assert_identical,
    assert_same,
    batch,
    mlp,
    seeded,
    sgd,
    through_a_file,
    train,
)

cosine = functools.partial(lr_scheduler.CosineAnnealingLR, T_max=12)


def network(seed=0):
    return seeded(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), *mlp(seed)), seed)


def assert_resumes_exactly(make_learners):
    """5 steps, save, restart everything and 5 steps equal 10 steps straight."""
    straight = make_learners("straight", seed=0)
    train(straight, 5)
    states = [through_a_file(learner) for learner in straight]
    train(straight, 5, first=5)

    resumed = make_learners("resumed", seed=1)
    for learner, state in zip(resumed, states, strict=True):
        learner.optimizer.load_state_dict(state)
    train(resumed, 5, first=5)

    for pair in zip(straight, resumed, strict=True):
        assert_same(*(learner.model.state_dict() for learner in pair))
        ends = [learner.optimizer.state_dict() for learner in pair]
        for state in ends:
            del state["shared"]["history"]["id"], state["shared"]["ancestry"]  # these follow from random round ids
        assert_same(*ends)


@pytest.mark.parametrize(
    ("compression", "dtype", "kind"),
    [
        ("fp32", torch.float32, SwarmOptimizer),
        ("powersgd:2", torch.bfloat16, SwarmOptimizer),
        ("powersgd:2", torch.bfloat16, functools.partial(DiLoCo, local_steps=2)),
    ],
    ids=["fp32", "PowerSGD with master weights", "DiLoCo in mid-period"],
)
def test_a_run_resumes_exactly(swarm, received, compression, dtype, kind):
    def make_learners(run, seed):
        averagers = swarm.trainers(2, run, compression=compression)
        return [Learner(a, network(seed).to(dtype), adamw, schedule=cosine, kind=kind) for a in averagers]

    assert_resumes_exactly(make_learners)
    assert received == []


def test_a_trainer_resumes_exactly_with_half_a_target_batch_gathered(swarm):
    options = {"compression": "powersgd:2", "schedule": cosine, "target_batch_size": 3 * BATCH}
    assert_resumes_exactly(lambda run, seed: [alone(swarm, network(seed), adamw, run=run, **options)])


def test_a_run_restarts_from_checkpoints_of_different_ages_and_goes_on_from_the_newest(swarm):
    original, states = alone(swarm, inner=adamw, run="before", compression="powersgd:2"), []
    for first in (0, 2):
        train([original], 2, first=first)
        states.append(through_a_file(original))

    old, new, fresh = learners = [Learner(a, mlp(1), adamw) for a in swarm.trainers(3, compression="powersgd:2")]
    old.optimizer.load_state_dict(states[0])
    new.optimizer.load_state_dict(states[1])
    train(learners, 1, first=4)
    original.step(batch(4, 1))  # only the newest had a gradient that counts

    assert_identical(old, new, fresh)
    assert old.optimizer.swarm_step == 5
    assert_same(old.shared["weights"], original.shared["weights"])


def test_a_state_is_a_copy_and_can_be_loaded_twice(swarm):
    learner = alone(swarm, inner=adamw, compression="powersgd:2")
    train([learner], 1)
    state, kept = learner.optimizer.state_dict(), through_a_file(learner)
    for _ in range(2):
        train([learner], 2)
        learner.optimizer.load_state_dict(state)
        assert_same(learner.optimizer.state_dict(), kept)
    assert_same(state, kept)


def test_a_fresh_state_can_be_loaded_before_the_weights_are(swarm):
    learner = alone(swarm)
    learner.optimizer.load_state_dict(learner.optimizer.state_dict())
    learner.model.bfloat16().load_state_dict(mlp(seed=1).state_dict())
    learner.optimizer.sync()
    assert_same(learner.shared["weights"]["0.weight"], mlp(seed=1)[0].weight.data.bfloat16().float())


def test_an_optimizer_keeps_its_state_once_it_is_replaced_or_closed(swarm):
    old = alone(swarm)
    train([old], 2)
    state = old.optimizer.state_dict()
    new = Learner(old.averager, old.model)
    new.optimizer.load_state_dict(old.optimizer.state_dict())
    new.averager.close()
    assert_same(new.optimizer.state_dict(), state)


def test_a_closed_trainer_refuses_a_state_before_it_changes_anything(swarm):
    learner = alone(swarm)
    train([learner], 1)
    state = learner.optimizer.state_dict()
    train([learner], 1)
    learner.averager.close()
    with pytest.raises(PeerError, match="closed"):
        learner.optimizer.load_state_dict(state)
    assert learner.optimizer.swarm_step == 2


def test_a_state_that_does_not_fit_is_refused_by_name_and_changes_nothing(swarm):
    def state_of(*arguments, **options):
        other = Learner(dense, *arguments, **options)
        train([other], 1)
        return other.optimizer.state_dict()

    def damaged(part, key):
        state = state_of(inner=adamw)
        del {"own": state["own"], "shared": state["shared"], "inner": state["shared"]["inner"]}[part][key]
        return state

    def in_two_groups(parameters):
        first, *rest = parameters
        return adamw([{"params": [first]}, {"params": rest}])

    dense = swarm.trainer("others", min_trainers=1)
    learner = alone(swarm, mlp(seed=1), adamw)
    train([learner], 1)
    before = learner.optimizer.state_dict()
    refusals = [
        (ConfigError, r"Expected what SwarmOptimizer\.state_dict\(\) returns", learner.inner.state_dict()),
        (ConfigError, "Upgrade Averager", before | {"version": VERSION + 1}),
        (MismatchError, "saved by DiLoCo", state_of(inner=adamw, kind=DiLoCo)),
        (MismatchError, r"'0\.bias' has shape \(64,\) here, and \(65,\) there", state_of(mlp(hidden=65), adamw)),
        (MismatchError, "inner optimizer SGD, and this one is AdamW", state_of(inner=sgd)),
        (MismatchError, "2 parameter groups", state_of(inner=in_two_groups)),
        (MismatchError, "PowerSGD rank 2", before | {"compressor": before["compressor"] | {"rank": 2}}),
        (ConfigError, "damaged: KeyError: 'used'", damaged("own", "used")),
        (ConfigError, "damaged: KeyError: 'buffers'", damaged("shared", "buffers")),
        (ConfigError, "damaged: KeyError: 'scheduler'", damaged("inner", "scheduler")),
    ]
    for error, message, state in refusals:
        with pytest.raises(error, match=message):
            learner.optimizer.load_state_dict(state)
        assert_same(learner.optimizer.state_dict(), before)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("kind", old_checkpoints.KINDS)
def test_checkpoints_of_every_format_version_load_and_resume(swarm, kind, version):
    saved = torch.load(old_checkpoints.FOLDER / f"{kind}-{version}.pt", weights_only=True)
    learner = old_checkpoints.make_learner(swarm.trainer(min_trainers=1, compression="powersgd:2"), kind)
    learner.optimizer.load_state_dict(saved["state"])
    assert (learner.optimizer.swarm_step, learner.optimizer.samples_seen) == (2, 4 * BATCH)

    old_checkpoints.take_steps(learner, range(5, 8))
    resumed, expected = dict(learner.model.state_dict()), saved["three batches later"]
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-4, check_device=False)


def test_a_trainer_that_has_loaded_a_state_donates_that_state(any_swarm):
    veteran = alone(any_swarm)
    train([veteran], 1)
    state = veteran.optimizer.state_dict()
    train([veteran], 1)
    veteran.optimizer.load_state_dict(state)
    veteran.optimizer.sync()

    newcomer = alone(any_swarm, mlp(seed=1))
    newcomer.optimizer.sync()
    assert_same(newcomer.shared, state["shared"])
