"""What a release saved resumes in today's code exactly as it does in that release."""

import pickle

import pytest
import torch

from averager_client import RoundResult
from tests.releases.sides import assert_identical
from tests.releases.trainer import BATCH_SIZE, LOCAL_STEPS
from tests.support import together

# Either takes a step after every LOCAL_STEPS batches.
OPTIMIZERS = {"SwarmOptimizer": {"target_batch_size": LOCAL_STEPS * BATCH_SIZE}, "DiLoCo": {}}
RESUMED = ["model", "step", "samples", "scheduled", "lr", "inner"]


def resumable(trainer):
    state = trainer.state()
    return {part: state[part] for part in RESUMED}


@pytest.mark.parametrize(("compression", "dtype"), [("powersgd:2", torch.float32), ("fp32", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("batches", [2 * LOCAL_STEPS, 2 * LOCAL_STEPS + 2], ids=["between-steps", "in-mid-step"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_resumes_exactly(old, new, kind, batches, compression, dtype):
    def alone(side, weights_seed):
        trainer = side.trainer(compression=compression, min_trainers=1)
        trainer.build(kind, weights_seed=weights_seed, dtype=dtype, **OPTIMIZERS[kind])
        return trainer

    writer = alone(old, weights_seed=0)
    writer.train_on(range(batches))
    checkpoint, saved = writer.save(), resumable(writer)
    assert saved["step"] == 2

    readers = [alone(side, weights_seed=1) for side in (old, new)]
    for reader in readers:
        reader.load(checkpoint)
        assert_identical(resumable(reader), saved)
    for trainer in writer, *readers:
        trainer.train_on(range(batches, 5 * LOCAL_STEPS))
    assert resumable(writer)["step"] == 5
    for reader in readers:
        assert_identical(resumable(reader), resumable(writer))


def test_a_checkpoint_with_a_wrapper_in_its_names_resumes_exactly(old, new):
    writer, reader = trainers = [side.trainer(compression="powersgd:2", min_trainers=1) for side in (old, new)]
    for seed, trainer in enumerate(trainers):
        trainer.build("SwarmOptimizer", weights_seed=seed, checkpointed=True, **OPTIMIZERS["SwarmOptimizer"])
    writer.train_on(range(LOCAL_STEPS + 1))
    reader.load(writer.save())
    for trainer in trainers:
        trainer.train_on(range(LOCAL_STEPS + 1, 3 * LOCAL_STEPS))
    assert_identical(resumable(reader), resumable(writer))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_goes_on_exactly_when_one_of_its_trainers_is_upgraded(old, new, kind):
    def run(*sides):
        first = sides[0].trainer(compression="powersgd:2")
        trainers = [first, sides[1].trainer(compression="powersgd:2", join=first.address())]
        for place, trainer in enumerate(trainers):
            trainer.build(kind, data_seed=place)
        return trainers

    def train(trainers, step):
        together(lambda: trainers[0].train_until(step), lambda: trainers[1].train_until(step))
        return [resumable(trainer) for trainer in trainers]

    writers, readers = run(old, old), run(new, old)
    train(writers, 2)
    for writer, reader in zip(writers, readers, strict=True):
        reader.load(writer.save())
    assert_identical(train(readers, 4), train(writers, 4))


def test_powersgd_goes_on_exactly_from_its_saved_state(old, new):
    def rounds(trainer, seeds):
        generators = [(key, torch.Generator().manual_seed(seed)) for seed in seeds for key in ("", "second key")]
        return [
            trainer.average([torch.randn(40, 30 + len(key), generator=generator)], weight=3, key=key)["mean"][0]
            for key, generator in generators
        ]

    writer, *readers, fresh = (side.trainer(compression="powersgd:2", min_trainers=1) for side in (old, old, new, new))
    rounds(writer, [0, 1])
    for reader in readers:
        reader.load_compressor(writer.save_compressor())
    expected = rounds(writer, [2, 3])
    for reader in readers:
        assert_identical(rounds(reader, [2, 3]), expected)
    assert not any(map(torch.equal, rounds(fresh, [2, 3]), expected)), "the state makes no difference"


def test_a_pickled_result_opens(old):
    result = pickle.loads(old.trainer(min_trainers=1).pickled_result(weight=3))
    assert isinstance(result, RoundResult)
    assert (result.trainers, result.total_weight) == ((f"{old.code.name}-0",), 3)
