"""PowerSGD between real trainers, and its state in checkpoints."""

import io

import pytest
import torch

from averager_client import ConfigError, MismatchError, NonFiniteError, RoundTimeout
from tests import hardware
from tests.client.rounds.gradients import SHAPE, assert_same_state, gradients, pending_error
from tests.support import Swarm, average_together, noise, wait_until_offered

RANK_2 = {"compression": "powersgd:2"}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run_steps(trainers, steps):
    """Returns the first trainer's means."""
    models = [[gradients(seed=10 * step + index) for index in range(len(trainers))] for step in steps]
    for step, own in zip(steps, models, strict=True):
        average_together(trainers, own, weights=[1 + step, 2])
    return [own[0] for own in models]


@pytest.fixture
def trained(swarm):
    """A lone trainer that has something to lose."""
    trainer = swarm.trainer(min_trainers=1, **RANK_2)
    trainer.average(gradients(seed=0))
    return trainer


@pytest.fixture(scope="module")
def saved():
    swarm = Swarm()
    trainer = swarm.trainer(min_trainers=1, **RANK_2)
    trainer.average(gradients(seed=9))
    swarm.close()
    return trainer.state_dict()


def test_nothing_is_lost_while_weights_change_and_trainers_come_and_go(any_swarm):
    trainers, owed = any_swarm.trainers(2, patience=1e6, **RANK_2), torch.zeros(SHAPE)

    def step(present, weights, seed):
        models = [gradients(seed + index) for index in range(len(present))]
        owed.add_(sum(weight * model["matrix"] for weight, model in zip(weights, models, strict=True)))
        average_together(present, models, weights)
        owed.sub_(sum(weights) * models[0]["matrix"])
        torch.testing.assert_close(models, [models[0]] * len(models), rtol=0, atol=0)

    step(trainers, [1, 3], seed=10)
    step(trainers, [5, 0], seed=20)
    trainers.append(any_swarm.trainer(**RANK_2))
    step(trainers, [1, 1, 0], seed=30)
    step(trainers, [0.5, 2, 4], seed=40)
    trainers[0].close()
    step(trainers[1:], [1, 1], seed=50)

    torch.testing.assert_close(sum(map(pending_error, trainers)), owed, rtol=0, atol=1e-4)


def test_vectors_and_matrices_smaller_than_the_rank_arrive_exactly(any_swarm):
    def model(scale):
        return [scale * noise(*shape) for shape in [(3, 500), (2000,), (), (400, 400)]]

    models = [model(1), model(3)]
    average_together(any_swarm.trainers(2, compression="powersgd:8"), models)

    torch.testing.assert_close(models[0][:3], model(2)[:3])
    assert torch.linalg.matrix_rank(models[0][3]) == 8


def test_a_rank_above_every_size_gives_the_exact_mean(swarm):
    tensors = [noise(*SHAPE), 3 * noise(*SHAPE)]
    average_together(swarm.trainers(2, compression="powersgd:1000"), tensors)
    torch.testing.assert_close(tensors[0], 2 * noise(*SHAPE))


def test_a_late_joiner_gets_a_low_rank_mean_whole(swarm):
    veteran, gradient = swarm.trainer(min_trainers=1, **RANK_2), noise(SHAPE[0], 2) @ noise(2, SHAPE[1])
    veteran.average([gradient.clone()])

    average_together([veteran, swarm.trainer(**RANK_2)], tensors := [gradient.clone(), 3 * gradient])

    torch.testing.assert_close(tensors, [2 * gradient] * 2, rtol=0, atol=1e-4)


def test_trainers_may_send_their_factors_in_different_codecs(any_swarm):
    trainers = [any_swarm.trainer(compression=f"powersgd:2{codec}") for codec in ("", "+bf16")]
    tensors = [torch.full(SHAPE, 1.0), torch.full(SHAPE, 3.0)]

    average_together(trainers, tensors)

    torch.testing.assert_close(tensors[0], torch.full(SHAPE, 2.0), rtol=2**-6, atol=0)
    assert torch.equal(*tensors)


@pytest.mark.parametrize(("codec", "words"), [("powersgd:4", "PowerSGD rank 4"), ("fp16", "no PowerSGD")])
def test_another_rank_is_a_mismatch_that_names_both(any_swarm, codec, words):
    earlier, later = any_swarm.trainer(**RANK_2), any_swarm.trainer(compression=codec)
    earlier.average_async(gradients(seed=0))

    with pytest.raises(MismatchError, match=f"{words} here, and PowerSGD rank 2 there"):
        later.average(gradients(seed=1))


def test_the_state_changes_on_commit_only(any_swarm):
    partner, trainer = trainers = any_swarm.trainers(2, **RANK_2)
    run_steps(trainers, [0])
    before, model = trainer.state_dict(), gradients(seed=1)

    with pytest.raises(RoundTimeout):
        trainer.average(model, timeout=0.05)
    with pytest.raises(NonFiniteError, match="'matrix' holds inf"):
        trainer.average(model | {"matrix": torch.full(SHAPE, torch.inf)})
    with pytest.raises(NonFiniteError, match="product with tensor 'matrix'"):
        trainer.average(model | {"matrix": 3e38 * noise(*SHAPE).sign()})
    partner.average_async(gradients(seed=2))
    with pytest.raises(MismatchError):
        trainer.average(model | {"matrix": noise(100, 100)})

    assert_same_state(trainer.state_dict(), before)
    torch.testing.assert_close(model, gradients(seed=1), rtol=0, atol=0)


def test_each_key_has_its_own_state(trained):
    before = pending_error(trained)
    trained.average(gradients(seed=1), key="other")
    assert torch.equal(pending_error(trained), before)


def test_async_rounds_equal_blocking_ones(swarm):
    blocking, background = (swarm.trainer(run, min_trainers=1, **RANK_2) for run in ("one", "two"))
    for seed in range(3):
        blocking.average(expected := gradients(seed))
        pending = background.average_async(found := gradients(seed))
        found["matrix"].zero_()
        pending.result()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_five_steps_a_restart_and_five_more_equal_ten(any_swarm):
    def start_run(run):
        return [any_swarm.trainer(run, name=name, **RANK_2) for name in "ab"]

    straight = start_run("straight")
    run_steps(straight, range(5))
    states = [through_a_file(trainer.state_dict()) for trainer in straight]
    expected = run_steps(straight, range(5, 10))

    resumed = start_run("resumed")
    for trainer, state in zip(resumed, states, strict=True):
        trainer.load_state_dict(state)

    torch.testing.assert_close(run_steps(resumed, range(5, 10)), expected, rtol=0, atol=0)


def test_a_state_shares_no_memory_with_the_trainer(trained):
    state = trained.state_dict()
    copy = through_a_file(state)

    trained.average(gradients(seed=1))
    trained.load_state_dict(state)
    trained.average(gradients(seed=2))

    assert_same_state(state, copy)


def test_a_trainer_that_has_only_received_can_be_saved_and_resumed(swarm):
    _, receiver = trainers = swarm.trainers(2, **RANK_2)
    average_together(trainers, [gradients(seed=0), gradients(seed=1)], weights=[1, 0])
    state = through_a_file(receiver.state_dict())

    receiver.load_state_dict(state)

    assert_same_state(receiver.state_dict(), state)
    run_steps(trainers, [1])


def test_a_dense_codec_has_a_state_too_so_that_checkpoint_code_need_not_care(swarm):
    trainer = swarm.trainer(min_trainers=1, compression="fp16")
    trainer.average(gradients(seed=0))
    trainer.load_state_dict(through_a_file(trainer.state_dict()))
    assert trainer.state_dict()["keys"] == {}


@pytest.mark.parametrize(("codec", "words"), [("powersgd:4", "PowerSGD rank 4"), ("fp32", "no PowerSGD")])
def test_a_state_of_another_rank_is_refused(swarm, saved, codec, words):
    with pytest.raises(MismatchError, match=f"saved with PowerSGD rank 2, and this Averager uses {words}"):
        swarm.trainer(compression=codec).load_state_dict(saved)


def test_a_state_of_another_model_is_refused_as_soon_as_the_model_is_known(swarm, saved):
    fresh, used = (swarm.trainer(run, min_trainers=1, **RANK_2) for run in ("fresh", "used"))
    other_model, difference = gradients(seed=0) | {"matrix": noise(90, 90)}, r"another model: tensor 'matrix' has shape"
    used.average(other_model)
    fresh.load_state_dict(saved)

    with pytest.raises(MismatchError, match=difference):
        used.load_state_dict(saved)
    with pytest.raises(MismatchError, match=difference):
        fresh.average(other_model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.clear(), r"Averager\.state_dict\(\)"),
        (lambda state: state.update(version=99), "version 99"),
        (lambda state: state.pop("keys"), "damaged"),
        (lambda state: state["keys"][""]["errors"]["matrix"].fill_(torch.nan), "not finite"),
        (lambda state: state["keys"][""]["bases"].update(matrix=torch.ones(2, 2)), "do not fit"),
    ],
    ids=["foreign", "newer", "truncated", "nan", "misshapen"],
)
def test_a_damaged_state_is_refused_and_the_old_one_kept(trained, saved, damage, message):
    before, state = trained.state_dict(), through_a_file(saved)
    damage(state)

    with pytest.raises(ConfigError, match=message):
        trained.load_state_dict(state)

    assert_same_state(trained.state_dict(), before)


def test_no_state_is_loaded_under_a_round_in_flight(swarm, saved):
    trainer = swarm.trainer(**RANK_2)
    trainer.average_async(gradients(seed=0))
    wait_until_offered(trainer)

    with pytest.raises(ConfigError, match="in flight"):
        trainer.load_state_dict(saved)


@pytest.mark.devices("second", "cuda")
def test_a_state_moves_between_cpu_and_gpu(trained, saved):
    trained.load_state_dict(saved)
    trained.average(on_cpu := gradients(seed=1))
    error = pending_error(trained)

    trained.load_state_dict(saved)
    trained.average(on_gpu := {name: tensor.to(hardware.device) for name, tensor in gradients(seed=1).items()})

    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-4, check_device=False)
    torch.testing.assert_close(pending_error(trained), error, rtol=0, atol=1e-4)
