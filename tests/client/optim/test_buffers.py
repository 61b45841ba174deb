"""Buffers and frozen tensors that change follow one machine, or are refused by name."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.ao import quantization

from averager_client import ConfigError, DiLoCo, MismatchError, SwarmOptimizer
from averager_client._optim.stepper import Stepper
from tests import hardware
from tests.client.optim.learners import (
    BATCH,
    WIDTH,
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
    seeded,
    sgd,
    step_together,
    through_a_file,
    train,
)
from tests.support import start, together

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")

every_batch_diloco = functools.partial(DiLoCo, local_steps=1, outer_lr=1.0, outer_momentum=0.0)


class Remembering(nn.Module):
    """Its output depends on `memory`, which `learn` then moves. Subclasses say what that is."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 4)
        self.make_memory()

    def make_memory(self):
        self.register_buffer("memory", torch.randn(2, 4))

    def forward(self, inputs):
        outputs = self.layer(inputs) + self.recall()
        if self.training:
            with torch.no_grad():
                self.learn(inputs[:, :8].mean(dim=0).view(2, 4), inputs)
        return outputs

    def recall(self):
        return self.memory.sum(dim=0)

    def learn(self, seen, inputs):
        self.memory.data.lerp_(seen, 0.3)  # through `.data`, which no version counter sees


class Replacing(Remembering):
    def learn(self, seen, inputs):
        self.memory = self.memory.lerp(seen, 0.3)


class InFrozenParameter(Remembering):
    def make_memory(self):
        self.memory = nn.Parameter(torch.randn(2, 4), requires_grad=False)


class InReplacedParameter(InFrozenParameter):
    def learn(self, seen, inputs):
        self.memory = nn.Parameter(self.memory.lerp(seen, 0.3), requires_grad=False)


class BesideByteMask(Remembering):
    def make_memory(self):
        super().make_memory()
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8))


class SizedLate(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.empty(0))

    def learn(self, seen, inputs):
        if not self.memory.numel():
            self.memory.resize_(2, 4).zero_()
        super().learn(seen, inputs)


class MadeLate(Remembering):
    def make_memory(self):
        self.register_buffer("memory", None)

    def recall(self):
        return 0 if self.memory is None else self.memory.sum()

    def learn(self, seen, inputs):
        self.memory = seen if self.memory is None else self.memory.lerp(seen, 0.3)


class Masked(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.tensor([0.0, -torch.inf, 1.0, torch.inf]))

    def recall(self):
        return self.memory.sigmoid()

    def learn(self, seen, inputs):
        self.memory += seen[0]


class MaskedByMinimum(Masked):
    def make_memory(self):
        self.register_buffer("memory", torch.tensor([0.0, torch.finfo(torch.float32).min, 1.0, 2.0]))


class Rotating(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.arange(8).view(2, 4))

    def learn(self, seen, inputs):
        self.memory = self.memory.roll(1)


class LargeCounts(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.tensor([2**40 + 1, 5]))

    def recall(self):
        return self.memory[0] % 3

    def learn(self, seen, inputs):
        self.memory += 1


class Lazy(Remembering):
    """Its lazy layer starts from ones, so that it is the same wherever it is first run."""

    class Ones(nn.LazyLinear):
        def reset_parameters(self):
            if not self.has_uninitialized_params():
                for parameter in self.parameters():
                    nn.init.constant_(parameter, 0.1)

    def make_memory(self):
        super().make_memory()
        self.layer = self.Ones(4)


@pytest.mark.parametrize("kind", [SwarmOptimizer, every_batch_diloco], ids=["swarm", "diloco"])
@pytest.mark.parametrize(
    "build",
    [
        Remembering,
        Replacing,
        InFrozenParameter,
        InReplacedParameter,
        BesideByteMask,
        SizedLate,
        MadeLate,
        Masked,
        MaskedByMinimum,
        Rotating,
        LargeCounts,
        Lazy,
    ],
)
def test_what_a_forward_pass_learns_follows_one_machine_everywhere(swarm, build, kind):
    def make(seed=0, run="default"):
        return alone(swarm, seeded(build, seed), functools.partial(sgd, momentum=0), kind=kind, run=run)

    learners, reference, evaluator = [make(), make()], Loop(seeded(build), functools.partial(sgd, momentum=0)), make(1)
    with evaluator.averager.paused():
        for first in (0, 2):  # a snapshot, and then replay
            train(learners, 2, first=first, reference=reference, sizes=[4, 12])
            evaluator.optimizer.sync()
            assert_follows(reference, *learners, evaluator)
    train([*learners, evaluator], 1, first=4, reference=reference)
    assert_identical(*learners, evaluator)

    restarted = make(2, "restarted")
    restarted.optimizer.load_state_dict(through_a_file(evaluator))
    train([restarted], 1, first=5, reference=reference)
    assert_follows(reference, restarted)


class Sometimes(Remembering):
    """Only a batch of more than BATCH samples moves it, as only some batches reach an expert."""

    def learn(self, seen, inputs):
        if len(inputs) > BATCH:
            self.memory += 4.0


@pytest.mark.parametrize("compression", ["fp32", "powersgd:1"])
@pytest.mark.parametrize("kind", [SwarmOptimizer, every_batch_diloco], ids=["swarm", "diloco"])
def test_a_table_travels_only_while_some_trainer_changes_it(any_swarm, compression, kind):
    learners = [Learner(a, seeded(Sometimes), kind=kind) for a in any_swarm.trainers(2, compression=compression)]
    encoded = [0]
    for step, size in enumerate([4, 12, 4, 4]):
        step_together(learners, [batch(step, size=size), batch(step, 1, size=4)])
        encoded.append(learners[1].averager._trainer.activity.encoded_bytes)

    assert_identical(*learners)
    torch.testing.assert_close(learners[1].model.memory, seeded(Sometimes).memory + 4.0)
    before, changed, _, after = (total - earlier for earlier, total in itertools.pairwise(encoded))
    assert before == after < changed


def test_trainers_that_change_different_tables_agree_on_them_in_one_exchange(any_swarm, monkeypatch):
    def changing(name):
        model = mlp()
        for table in "ab":
            model.register_buffer(table, torch.zeros(2, 2, device=hardware.device))
        model.register_forward_pre_hook(lambda *_: (getattr(model, name).add_(2.0), None)[1])
        return model

    offers, begin = [], Stepper.begin
    monkeypatch.setattr(Stepper, "begin", lambda *arguments: offers.append(1) or begin(*arguments))
    learners = [Learner(averager, changing(name)) for averager, name in zip(any_swarm.trainers(2), "ab", strict=True)]
    train(learners, 1)
    assert_identical(*learners)
    assert [table.unique().item() for table in learners[0].model.buffers()] == [2.0, 2.0]
    assert len(offers) <= 4


def test_a_constant_table_costs_no_traffic(swarm):
    def bytes_sent(run, model):
        learners = [Learner(averager, model()) for averager in swarm.trainers(2, run)]
        train(learners, 2)
        return learners[0].optimizer.last_result.bytes_sent

    def with_mask():
        model = mlp()
        model.register_buffer("mask", torch.ones(256, 256, device=hardware.device).tril().log())
        return model

    assert bytes_sent("masked", with_mask) == bytes_sent("plain", mlp)


def test_what_an_optimizers_hook_does_to_a_buffer_is_part_of_the_step(swarm):
    def hooked(loop):
        def rebalance(*_):
            loop.model.memory.mul_(0.5).add_(loop.model.layer.bias.detach())

        loop.inner.register_step_post_hook(rebalance)
        return loop

    learners, reference = (
        [hooked(alone(swarm, seeded(Remembering))) for _ in range(3)],
        hooked(Loop(seeded(Remembering))),
    )
    with learners[2].averager.paused():
        for first in (0, 2):
            train(learners[:2], 2, first=first, reference=reference)
            learners[2].optimizer.sync()
    assert_follows(reference, *learners)


def test_a_mask_that_the_script_sets_is_not_blurred_by_a_trainer_that_missed_that_moment(swarm):
    learners = [Learner(averager, seeded(Sometimes)) for averager in swarm.trainers(3)]
    train(learners, 1)
    for learner in learners[:2]:
        learner.model.memory.fill_(1.0)
    train(learners, 1, sizes=[3, 5, 7])
    assert_identical(*learners)
    assert learners[2].model.memory.unique().tolist() == [1.0]


@pytest.mark.parametrize(("sizes", "gain"), [([12, 12, 4], 4.0), ([12, 4, 4], 0.0)], ids=["two of three", "one"])
def test_under_a_robust_reduction_a_table_takes_the_median_of_all_trainers(swarm, sizes, gain):
    learners = [Learner(averager, seeded(Sometimes)) for averager in swarm.trainers(3, reduction="median")]
    learners[0].model.learn = lambda *_: learners[0].model.memory.add_(9.0)
    train(learners, 1, sizes=sizes)
    assert_identical(*learners)
    torch.testing.assert_close(learners[0].model.memory, seeded(Sometimes).memory + gain)


def test_a_masked_batch_does_not_poison_a_buffer(swarm):
    learner, reference = alone(swarm, seeded(Remembering), target_batch_size=BATCH), Loop(seeded(Remembering))
    learner.backward(batch(0) * torch.nan)
    learner.optimizer.step(batch_size=0)
    train([learner], 1, reference=reference)
    assert_follows(reference, learner)


def test_a_constant_buffer_may_hold_nan(swarm):
    def build(seed):
        model = mlp(seed)
        model.register_buffer("missing", torch.tensor([[1.0, torch.nan]], device=hardware.device))
        return model

    veteran, newcomer = alone(swarm, build(0)), alone(swarm, build(1))
    miss(newcomer, [veteran], 1)
    newcomer.optimizer.sync()
    assert_identical(veteran, newcomer)


def test_an_evaluator_that_lacks_a_table_is_told_so_when_that_starts_to_change(swarm):
    veteran, evaluator = alone(swarm, seeded(Sometimes)), alone(swarm, seeded(Sometimes))
    del evaluator.model.memory
    with evaluator.averager.paused():
        train([veteran], 1)
        evaluator.optimizer.sync()
        train([veteran], 1, sizes=[12])
        with pytest.raises(MismatchError, match="buffer 'memory' is missing here"):
            evaluator.optimizer.sync()


def test_a_dropped_batch_does_not_undo_what_the_script_has_set(swarm):
    learner = alone(swarm, seeded(Sometimes))
    train([learner], 1)
    learner.model.memory.fill_(1.0)
    learner.step(batch(0) * torch.nan)
    assert learner.model.memory.unique().tolist() == [1.0]


def with_teacher(loop):
    """A frozen copy of the layer, which a hook moves by less than bf16 could tell."""
    student, teacher = loop.model.layer.weight, loop.model.teacher
    loop.inner.register_step_post_hook(lambda *_: teacher.data.lerp_(student.detach().to(teacher.dtype), 0.01))
    return loop


def taught(seed=0):
    model = seeded(Sometimes, seed)
    model.teacher = nn.Parameter(model.layer.weight.detach().clone(), requires_grad=False)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_teacher_that_a_hook_moves_reaches_a_late_joiner_and_costs_no_traffic(swarm, dtype):
    veteran, joiner = (with_teacher(alone(swarm, taught(seed).to(dtype))) for seed in (0, 1))
    with joiner.averager.paused():
        train([veteran], 3)
        joiner.optimizer.sync()
    assert_identical(veteran, joiner)
    train([veteran, joiner], 2)
    assert_identical(veteran, joiner)
    assert not veteran.optimizer._life.started[0].expected_tables


@pytest.mark.parametrize("hooked", [(0, 1), (0,), (1,)], ids=["local knowledge", "the senior only", "the junior only"])
def test_hooks_that_change_a_buffer_differently_on_each_trainer_are_refused(swarm, hooked):
    learners = [Learner(averager, seeded(Sometimes)) for averager in swarm.trainers(2)]
    for index in hooked:
        learner = learners[index]
        learner.inner.register_step_post_hook(lambda *_, own=learner, index=index: own.model.memory.add_(index + 1))
    train(learners, 1)
    stepped = start(learners[0].step, batch(1))
    with pytest.raises(ConfigError, match=r"changes ('memory'|a buffer) differently on each trainer"):
        learners[1].step(batch(1))
    stepped.result()


def test_weights_that_a_hook_clamps_are_clamped_in_replay_too(swarm):
    def clamping(loop):
        loop.inner.register_step_post_hook(lambda *_: loop.model[0].weight.data.clamp_(-0.1, 0.1))
        return loop

    learner, evaluator, reference = clamping(alone(swarm)), clamping(alone(swarm)), clamping(Loop())
    with evaluator.averager.paused():
        train([learner], 3, reference=reference)
        evaluator.optimizer.sync()
    assert_follows(reference, learner, evaluator)


def quantization_aware(seed=0):
    model = mlp(seed).train()
    model.qconfig = quantization.QConfig(
        activation=quantization.default_fake_quant, weight=quantization.default_per_channel_weight_fake_quant
    )
    return quantization.prepare_qat(model)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("syncs_first", [False, True])
def test_observers_get_their_shapes_from_a_snapshot_or_a_checkpoint(swarm, syncs_first):
    learners = [alone(swarm, quantization_aware(), adamw) for _ in range(2)]
    if syncs_first:
        together(*(learner.optimizer.sync for learner in learners))
    train(learners, 4)
    evaluator, restarted = (
        alone(swarm, quantization_aware(seed=1), adamw, run=run) for run in ("default", "restarted")
    )
    evaluator.optimizer.sync()
    restarted.optimizer.load_state_dict(through_a_file(learners[0]))

    assert learners[0].model[0].weight_fake_quant.activation_post_process.min_val.isfinite().tolist() == [True] * 64
    assert_identical(*learners, evaluator, restarted)
    train([*learners, evaluator], 1)
    assert_identical(*learners, evaluator)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("cause", ["other weights", "a dropped batch"])
def test_a_trainer_whose_first_batch_does_not_count_still_offers_the_observers_shapes(swarm, cause):
    seeds = (0, 1) if cause == "other weights" else (0, 0)
    learners = [Learner(a, quantization_aware(seed)) for a, seed in zip(swarm.trainers(2), seeds, strict=True)]
    learners[1].loss = lambda model, inputs: loss_of(model, inputs) * (1 if seeds[1] else torch.nan)
    train(learners, 1)
    assert learners[1].optimizer.samples_seen == BATCH
    assert_identical(*learners)


def test_the_first_statistics_of_a_lazy_norm_are_averaged_too(swarm):
    def build():
        return nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(WIDTH, 4))

    learners = [Learner(averager, seeded(build)) for averager in swarm.trainers(2)]
    train(learners, 1)
    assert_identical(*learners)
    torch.testing.assert_close(learners[0].model[0].running_mean, torch.cat([batch(0), batch(0, 1)]).mean(dim=0) / 10)


def test_diloco_keeps_its_own_momentum_when_only_the_first_buffers_differ(swarm):
    def build():
        return nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(WIDTH, 4))

    learners = [Learner(averager, seeded(build), kind=DiLoCo) for averager in swarm.trainers(2)]
    for index, learner in enumerate(learners):
        learner.step(batch(0, index))
    reference = Loop(seeded(build))
    reference.step(batch(0, 1))
    assert_same(learners[1].inner.state_dict()["state"], reference.inner.state_dict()["state"])


def test_a_lazy_model_stays_lazy_if_there_is_nothing_to_take_its_shapes_from(swarm):
    other = alone(swarm, seeded(Lazy), adamw, run="other")
    train([other], 1)
    learner, reference = alone(swarm, seeded(Lazy)), Loop(seeded(Lazy))
    learner.optimizer.sync()
    with pytest.raises(MismatchError, match="inner optimizer AdamW"):
        learner.optimizer.load_state_dict(through_a_file(other))
    train([learner], 1, reference=reference)
    assert_follows(reference, learner)


class Counting(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.zeros(2, 4, dtype=torch.long))

    def learn(self, seen, inputs):
        self.memory += (100 * seen).long()


def test_integers_that_each_trainer_changes_in_its_own_way_are_refused(swarm):
    learners = [Learner(averager, seeded(Counting)) for averager in swarm.trainers(2)]
    for stepped in [start(learner.step, batch(0, index)) for index, learner in enumerate(learners)]:
        with pytest.raises(ConfigError, match="'memory' holds integers that each trainer changes in its own way"):
            stepped.result()
    assert_same(learners[0].model.state_dict(), seeded(Counting).state_dict())


class Growing(Remembering):
    def make_memory(self):
        self.register_buffer("memory", torch.zeros(4))

    def learn(self, seen, inputs):
        self.memory = torch.cat([self.memory, seen[0]])


class WithExtraState(Remembering):
    batches = 0

    def learn(self, seen, inputs):
        self.batches += 1

    def get_extra_state(self):
        return {"batches": self.batches}


class Rotary(Remembering):
    def make_memory(self):
        super().make_memory()
        self.register_buffer("turns", torch.ones(4, dtype=torch.complex64))

    def learn(self, seen, inputs):
        self.turns *= 1j


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Growing, "'memory' has changed shape"),
        (WithExtraState, "extra state of module 'WithExtraState' has changed"),
        (Rotary, "'turns' changes during training, and only real ones"),
    ],
)
def test_state_that_cannot_be_merged_is_refused_before_a_step(swarm, build, message):
    learner = alone(swarm, seeded(build))
    learner.optimizer.sync()
    with pytest.raises(ConfigError, match=message):
        learner.step(batch(0))
    assert_same(learner.model.layer.state_dict(), seeded(build).layer.state_dict())


class Caching(Remembering):
    def recall(self):
        return 0

    def learn(self, seen, inputs):
        self.memory = inputs.new_ones(len(inputs), 4)


def test_a_table_that_is_rebuilt_to_fit_the_inputs_stays_each_trainers_own(swarm, caplog):
    learners, reference = [Learner(averager, seeded(Caching)) for averager in swarm.trainers(2)], Loop(seeded(Caching))
    train(learners, 2, reference=reference, sizes=[4, 12])
    assert [len(learner.model.memory) for learner in learners] == [4, 12]
    torch.testing.assert_close(learners[0].model.layer.weight, reference.model.layer.weight)
    assert caplog.text.count("'memory' has changed shape, so it is taken for a cache") == 2


def test_a_cache_may_start_empty(swarm):
    learner = alone(swarm, seeded(Caching))
    learner.model.memory = learner.model.memory[:0]
    for size in (4, 4, 12, 8):
        learner.step(batch(0, size=size))
    assert (learner.optimizer.swarm_step, len(learner.model.memory)) == (4, 8)


def only_the_head(parameters):
    return sgd(list(parameters)[2:])


def test_a_parameter_that_another_optimizer_steps_on_local_gradients_is_refused(swarm):
    learner = alone(swarm, inner=only_the_head)
    learner.step(batch(0))
    outside = sgd(learner.model[0].parameters())
    learner.backward(batch(1))
    outside.step()
    outside.zero_grad()
    with pytest.raises(ConfigError, match=r"'0\.bias' is trained by an optimizer that is not part of the run"):
        learner.optimizer.step()


def test_two_runs_may_still_train_two_parts_of_one_model(swarm):
    head = alone(swarm, inner=only_the_head, run="head")
    body, reference = alone(swarm, head.model, lambda parameters: sgd(list(parameters)[:2]), run="body"), Loop()
    for step in range(3):
        body.optimizer.zero_grad()
        head.step(batch(step))
        body.optimizer.step()
        reference.step(batch(step))
    assert_follows(reference, head)
    assert head.shared["buffers"] == {}


def test_a_part_that_a_finished_run_trained_is_frozen_like_any_other(swarm):
    finished = alone(swarm, run="finished")
    finished.averager.close()
    learner = alone(swarm, finished.model, only_the_head)
    base = learner.model[0].requires_grad_(False)
    learner.step(batch(0))
    base.bias.add_(1.0)
    learner.step(batch(1))
    assert list(learner.shared["buffers"]) == ["0.bias"]


def test_a_frozen_base_does_not_travel_because_an_adapter_was_merged_and_taken_out_again(swarm):
    learner = alone(swarm, inner=only_the_head)
    base = learner.model[0].requires_grad_(False).weight
    learner.step(batch(0))
    assert not base.add_(0.1).sub_(0.1).equal(mlp()[0].weight)
    learner.step(batch(1))
    assert learner.shared["buffers"] == {}


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"model": lambda: mlp(hidden=65)}, r"'0\.bias' has shape \(65,\) here, and \(64,\) there"),
        ({"model": lambda: seeded(Lazy)}, r"'0\.bias' of shape \(64,\) is missing here"),
        ({"inner": adamw}, "inner optimizer SGD, and this one is AdamW"),
        ({"kind": DiLoCo}, "the other one of SwarmOptimizer and DiLoCo"),
        ({"target_batch_size": BATCH}, "target_batch_size=8"),
    ],
    ids=["shapes", "lazy", "inner optimizer", "kind", "target"],
)
def test_an_evaluator_that_does_not_fit_its_run_is_told_so(swarm, odd, message):
    train([alone(swarm)], 1)
    evaluator = alone(swarm, **odd | {"model": odd.get("model", mlp)()})
    with evaluator.averager.paused(), pytest.raises(MismatchError, match=message):
        evaluator.optimizer.sync()
    assert evaluator.optimizer.swarm_step == 0


@pytest.mark.parametrize(
    ("memory", "message"), [(torch.zeros(3, 4), r"has shape \(3, 4\) here, and \(2, 4\) there"), (None, "is missing")]
)
def test_a_table_that_has_learned_is_never_dropped_by_a_model_that_has_no_place_for_it(swarm, memory, message):
    veteran, other = alone(swarm, seeded(Remembering)), seeded(Remembering, seed=1)
    train([veteran], 1)
    del other.memory
    if memory is not None:
        other.register_buffer("memory", memory.to(hardware.device))
    evaluator = alone(swarm, other)
    for load in evaluator.optimizer.sync, lambda: evaluator.optimizer.load_state_dict(through_a_file(veteran)):
        with pytest.raises(MismatchError, match=f"buffer 'memory' {message}"):
            load()


def test_an_evaluator_that_starts_from_a_checkpoint_and_does_not_fit_is_told_so_too(swarm):
    veteran, evaluator = alone(swarm), alone(swarm, target_batch_size=BATCH)
    with evaluator.averager.paused():
        train([veteran], 1)
        evaluator.optimizer.load_state_dict(through_a_file(veteran))
        train([veteran], 1)
        with pytest.raises(MismatchError, match="target_batch_size=8"):
            evaluator.optimizer.sync()


def test_an_evaluator_that_is_left_over_from_an_earlier_optimizer_keeps_nobody_out(swarm, caplog):
    stale = alone(swarm, inner=only_the_head)
    train([stale], 3)
    with stale.averager.paused():
        newcomer = alone(swarm)
        newcomer.optimizer.sync()
    assert "is further on, with a model of its own" in caplog.text


def test_a_trainer_that_has_unfrozen_a_layer_before_the_others_is_not_mismatched_by_sync(swarm):
    learners = [Learner(averager, inner=only_the_head) for averager in swarm.trainers(2)]
    train(learners, 1)
    unfrozen = Learner(learners[0].averager, learners[0].model)
    unfrozen.optimizer.sync()
    train([unfrozen, Learner(learners[1].averager, learners[1].model)], 1)
    assert unfrozen.optimizer.swarm_step == 1
