"""Inner optimizers and schedulers of every kind follow one machine, or are refused by name."""

import contextlib
import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from averager_client import ConfigError, DiLoCo, MismatchError, SwarmOptimizer
from tests.client.optim import odd_optimizers as odd
from tests.client.optim.learners import (
    BATCH,
    Learner,
    Loop,
    adamw,
    alone,
    assert_follows,
    assert_identical,
    assert_same,
    batch,
    loss_of,
    miss,
    mlp,
    sgd,
    through_a_file,
    train,
)
from tests.support import start, together

halving = functools.partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)


class Delayed(lr_scheduler.LRScheduler):
    """It holds another scheduler, as warm-up schedulers from outside torch do."""

    def __init__(self, optimizer):
        self.later = lr_scheduler.CosineAnnealingLR(optimizer, 8)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.later.step()


class HandWritten:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.steps


@pytest.mark.parametrize(
    ("inner", "schedule"),
    [
        (odd.CountsInState, halving),
        (odd.CountsInAttribute, halving),
        (odd.CountsInGroups, halving),
        (odd.CountsInSecret, halving),
        (odd.CountsInObjects, halving),
        (odd.KeepsOddTensors, halving),
        (odd.Lookahead, halving),
        (odd.Lookahead, lambda outer: halving(outer.base)),
        (sgd, Delayed),
        (sgd, HandWritten),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")  # the reference's, about the nested scheduler
def test_state_reaches_a_late_joiner_and_survives_a_restart_wherever_it_is_kept(swarm, inner, schedule):
    make = functools.partial(alone, swarm, inner=inner, schedule=schedule)
    veteran, reference = make(mlp()), Loop(mlp(), inner, schedule=schedule)
    train([veteran], 2, reference=reference)
    newcomer = make(mlp(seed=1))
    newcomer.optimizer.sync()
    train([veteran, newcomer], 2, first=2, reference=reference)
    assert_identical(veteran, newcomer)

    restarted = make(mlp(seed=2), run="restarted")
    restarted.optimizer.load_state_dict(through_a_file(newcomer))
    train([restarted], 3, first=4, reference=reference)
    assert_follows(reference, restarted)
    assert restarted.lr == reference.lr


@pytest.mark.devices("cpu", "cuda")
def test_an_optimizer_that_adds_noise_adds_the_same_everywhere_and_leaves_the_scripts_generators_alone(swarm):
    learners, before = [alone(swarm, inner=odd.Noisy) for _ in range(3)], torch.get_rng_state()
    miss(learners[2], learners[:2], 3)
    learners[2].optimizer.sync()
    assert_identical(*learners)
    assert torch.get_rng_state().equal(before)


def test_state_keeps_its_layout_since_products_with_it_round_by_that(swarm):
    veteran = alone(swarm, inner=odd.KeepsColumns)
    train([veteran], 1)
    newcomer = alone(swarm, mlp(seed=1), odd.KeepsColumns)
    newcomer.optimizer.sync()
    assert_identical(veteran, newcomer)
    assert newcomer.inner.state[newcomer.model[0].weight]["first"][0].stride() == (1, 32)


def test_an_earlier_checkpoint_takes_attributes_back_to_their_first_values(swarm):
    learner, reference = alone(swarm, inner=odd.CountsInAttribute), Loop(inner=odd.CountsInAttribute)
    train([learner], 3, reference=reference)
    state = through_a_file(learner)
    train([learner], 1)
    learner.optimizer.load_state_dict(state)
    train([learner], 1, reference=reference)
    assert_follows(reference, learner)


@pytest.mark.parametrize("inner", [odd.KeepsObjects, odd.MakesObjectsLater])
def test_objects_in_the_state_train_but_are_never_dropped(swarm, caplog, inner):
    learner, reference = alone(swarm, inner=inner), Loop(inner=inner)
    train([learner], 2, reference=reference)
    assert_follows(reference, learner)
    assert caplog.text.count("Projector, which cannot be saved or sent. Checkpoints and late joiners") == 1
    with pytest.raises(ConfigError, match=f"{inner.__name__} holds a value of type Projector"):
        learner.optimizer.state_dict()
    with pytest.raises(ConfigError, match=f"{inner.__name__} holds a value of type Projector"):
        alone(swarm, mlp(seed=1), inner).optimizer.sync()


def test_a_value_that_changes_and_cannot_be_looked_into_is_refused(swarm):
    learner = alone(swarm, inner=odd.CountsInAnIterator)
    train([learner], 1)
    with pytest.raises(ConfigError, match="holds a value of type count"):
        learner.optimizer.state_dict()


def test_optimizers_whose_generators_start_differently_do_not_count_as_equal(swarm):
    learners = [Learner(averager, inner=odd.Unseeded) for averager in swarm.trainers(2)]
    train(learners, 2)
    assert_identical(*learners)


@pytest.mark.parametrize(
    "damage",
    [
        lambda inner: inner["layouts"].update({"0.weight": {0: [7, 7]}}),
        lambda inner: inner["state"]["0.weight"].update(other=("<parameter>", "unknown")),
        lambda inner: inner["state"]["0.weight"].update(other=("<python generator>", 1)),
        lambda inner: inner["optimizers"][0]["attributes"].update(own=1),
    ],
)
def test_a_state_that_is_damaged_deep_inside_changes_nothing(swarm, damage):
    learner = alone(swarm)
    train([learner], 1)
    damaged = through_a_file(learner)
    damage(damaged["shared"]["inner"])
    train([learner], 1)
    before = learner.optimizer.state_dict()
    with pytest.raises(ConfigError, match="damaged"):
        learner.optimizer.load_state_dict(damaged)
    assert_same(learner.optimizer.state_dict(), before)


def test_an_optimizer_that_needs_a_closure_is_refused_before_it_moves_a_weight(swarm):
    learner = alone(swarm, inner=odd.TwoPasses)
    with pytest.raises(ConfigError, match="TwoPasses cannot be the inner optimizer"):
        learner.step(batch(0))
    assert_same(learner.model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eval_shows_the_weights_to_score_and_leaves_the_replica_alone(swarm, dtype):
    learners = [alone(swarm, mlp().to(dtype), odd.ScheduleFree) for _ in range(2)]
    train(learners, 3)
    trained, shared = copy.deepcopy(learners[0].model), learners[0].shared
    for _ in range(2):
        learners[0].optimizer.eval()

    for name, scored in learners[0].model.named_parameters():
        average = 2 * shared["weights"][name] - shared["inner"]["state"][name]["iterate"]
        torch.testing.assert_close(scored.cpu(), average.to(dtype))
    assert_same(learners[0].shared, shared)
    with pytest.raises(ConfigError, match=r"Call train\(\) first"):
        learners[0].step(batch(0))
    learners[0].optimizer.train()
    assert_same(learners[0].model.state_dict(), trained.state_dict())
    train(learners, 1)
    assert_identical(*learners)


@pytest.mark.parametrize("switched", ["optimizer", "inner"])
def test_an_evaluator_in_eval_mode_holds_the_weights_to_score_after_each_sync(swarm, switched):
    veteran, reference = alone(swarm, inner=odd.ScheduleFree), Loop(inner=odd.ScheduleFree)
    evaluator = alone(swarm, mlp(seed=1), odd.ScheduleFree)
    getattr(evaluator, switched).eval()
    with evaluator.averager.paused():
        for first in (0, 3):  # a snapshot, and then replay
            for optimizer in (getattr(veteran, switched), reference.optimizer):
                optimizer.train()
            train([veteran], 3, first=first, reference=reference)
            for optimizer in (getattr(veteran, switched), reference.optimizer):
                optimizer.eval()
            evaluator.optimizer.sync()
            assert_follows(reference, veteran, evaluator)


def test_a_model_and_an_optimizer_that_were_saved_in_eval_mode_load_in_either_order(swarm):
    learner, restarted = alone(swarm, inner=odd.ScheduleFree), alone(swarm, mlp(1), odd.ScheduleFree, run="restarted")
    train([learner], 3)
    learner.optimizer.eval()
    restarted.optimizer.load_state_dict(through_a_file(learner))
    restarted.model.load_state_dict(learner.model.state_dict())
    for own in learner, restarted:
        own.optimizer.train()
        own.step(batch(3))
    assert_same(restarted.model.state_dict(), learner.model.state_dict())


class TwoOptimizers:
    def __init__(self, averager=None, seed=0, kind=SwarmOptimizer):
        self.model, self.averager = mlp(seed), averager
        matrices, vectors = ([p for p in self.model.parameters() if p.dim() == dim] for dim in (2, 1))
        self.steppers = [sgd(matrices), adamw(vectors)]
        self.schedulers = [halving(self.steppers[0]), lr_scheduler.ExponentialLR(self.steppers[1], 0.9)]
        if averager:
            self.optimizer = kind(self.model, self.steppers, averager, batch_size=BATCH, scheduler=self.schedulers)
            self.steppers, self.schedulers = [self.optimizer], []

    def step(self, inputs):
        loss_of(self.model, inputs).backward()
        for stepper in self.steppers + self.schedulers:
            stepper.step()
        for stepper in self.steppers:
            stepper.zero_grad()


def test_a_list_of_optimizers_is_one_run_with_one_round_a_step(swarm):
    learners, reference = [TwoOptimizers(a) for a in swarm.trainers(2)], TwoOptimizers()
    train(learners, 3, reference=reference)
    learners.append(TwoOptimizers(swarm.trainer(), seed=1))
    learners[-1].optimizer.sync()
    train(learners, 2, first=3, reference=reference)
    assert_follows(reference, *learners)
    assert learners[0].optimizer.last_result.round.startswith("5:")

    restarted = TwoOptimizers(swarm.trainer("restarted", min_trainers=1), seed=2)
    restarted.optimizer.load_state_dict(through_a_file(learners[0]))
    train([restarted], 2, first=5, reference=reference)
    assert_follows(reference, restarted)
    assert [group["lr"] for group in restarted.optimizer.param_groups] == pytest.approx([0.1 / 8, 0.01 * 0.9**7])
    assert [len(restarted.optimizer.state[parameter]) for parameter in restarted.model.parameters()] == [1, 3, 1, 3]
    assert [len(optimizer.state) for optimizer in restarted.optimizer._optimizers] == [2, 2]


def test_diloco_takes_a_list_of_optimizers_too(swarm):
    kind = functools.partial(DiLoCo, local_steps=2, outer_lr=1.0, outer_momentum=0.0)
    learner, reference = TwoOptimizers(swarm.trainer(min_trainers=1), kind=kind), TwoOptimizers()
    train([learner], 4, reference=reference)
    assert_follows(reference, learner)


def test_a_parameter_may_be_in_only_one_optimizer(swarm):
    model = mlp()
    with pytest.raises(ConfigError, match="in two of the inner optimizers"):
        SwarmOptimizer(model, [sgd(model.parameters()), adamw(model[0].parameters())], swarm.trainer(), batch_size=1)


def in_two_groups(order):
    def inner(parameters):
        parameters = list(parameters)
        return sgd([{"params": parameters[:2], "lr": 0.1}, {"params": parameters[2:], "lr": 0.01}][::order])

    return inner


def test_groups_in_another_order_are_refused_before_they_get_the_wrong_rates(swarm):
    senior, junior = (alone(swarm, inner=in_two_groups(order)) for order in (1, -1))
    together(senior.optimizer.sync, junior.optimizer.sync)
    stepped = start(senior.step, batch(0))
    with pytest.raises(MismatchError, match=r"group 0 holds other parameters here, such as \['2.bias'"):
        junior.step(batch(0))
    stepped.result()
    assert_same(junior.model.state_dict(), mlp().state_dict())
    with pytest.raises(MismatchError, match="group 0 holds other parameters"):
        junior.optimizer.load_state_dict(through_a_file(senior))


def test_the_groups_of_a_majority_win_over_those_of_the_longest_standing_trainer(swarm):
    odd_one, *others = learners = [alone(swarm, inner=in_two_groups(order)) for order in (-1, 1, 1)]
    together(*(learner.optimizer.sync for learner in learners))
    refused = start(odd_one.step, batch(0))
    train(others, 1)
    with pytest.raises(MismatchError, match="group 0 holds other parameters"):
        refused.result()


def test_a_checkpoint_that_no_model_could_load_after_pruning_is_refused(swarm):
    learner = alone(swarm)
    train([learner], 1)
    prune.identity(learner.model[0], "weight")
    with pytest.raises(ConfigError, match=r"'0\.weight' has been renamed or replaced"):
        learner.optimizer.state_dict()


def add_a_group(learner):
    learner.inner.add_param_group({"params": learner.model[0].parameters()})


def widen_a_bias(learner):
    learner.model[2].bias.data = learner.model[2].bias.new_zeros(1, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [(add_a_group, "parameter groups have changed"), (widen_a_bias, r"'2\.bias' was \(4,\) .* and is \(1, 4\)")],
)
def test_parameters_that_change_in_mid_run_are_refused_before_any_step(swarm, change, message):
    learner = alone(swarm, inner=lambda parameters: sgd(list(parameters)[2:]))
    learner.step(batch(0))
    change(learner)
    before = copy.deepcopy(learner.model.state_dict())
    with pytest.raises(ConfigError, match=message):
        learner.step(batch(1))
    assert_same(learner.model.state_dict(), before)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy, copy.copy])
def test_the_optimizer_cannot_be_copied_and_says_what_to_do(swarm, duplicate):
    with pytest.raises(ConfigError, match=r"cannot be pickled or copied\. Save its state_dict"):
        duplicate(alone(swarm).optimizer)


@pytest.mark.parametrize("count", [torch.tensor, lambda n: torch.tensor(float(n))], ids=["integer", "float"])
def test_a_count_of_tokens_may_be_a_tensor_and_a_masked_batch_adds_nothing(swarm, caplog, count):
    learners, reference = [Learner(averager) for averager in swarm.trainers(2)], Loop()
    for learner, inputs in zip(learners, [batch(0), batch(0) * torch.nan], strict=True):  # a mean of no tokens is NaN
        learner.backward(inputs)
    together(
        *(functools.partial(own.optimizer.step, batch_size=count(n)) for own, n in zip(learners, (5, 0), strict=True))
    )
    reference.step(batch(0))

    assert_follows(reference, *learners)
    assert learners[1].optimizer.samples_seen == 5
    assert "dropped" not in caplog.text


@pytest.mark.parametrize("wrong", [-1, 1.5, True, float("nan"), torch.ones(2), "8"])
def test_any_other_count_is_refused(swarm, wrong):
    with pytest.raises(ConfigError, match="batch_size must be a whole number from 0"):
        alone(swarm).optimizer.step(batch_size=wrong)


def test_a_warning_that_a_script_shows_once_is_shown_once(swarm):
    learner = alone(swarm, schedule=halving)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for step in range(3):
            warnings.warn("the script's own", stacklevel=1)
            learner.step(batch(step))
    assert [str(warning.message) for warning in shown] == ["the script's own"]


@pytest.mark.parametrize("watcher", ["hook", "global hook", "replaced step", None])
def test_whoever_watches_the_inner_step_sees_one_although_others_go_in_parts(swarm, monkeypatch, watcher):
    monkeypatch.setattr("averager.replica.parts._SMALLEST_PART", 1)
    learner, calls, step = alone(swarm), [], torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda inner: (calls.append(inner), step(inner)))
    with contextlib.ExitStack() as hooks:
        if watcher == "hook":
            hooks.enter_context(learner.inner.register_step_post_hook(lambda *_: None))
        elif watcher == "global hook":
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: None))
        elif watcher:
            learner.inner.step = functools.partial(torch.optim.SGD.step, learner.inner)
        train([learner], 1)
    assert len(calls) == (1 if watcher else 3)
