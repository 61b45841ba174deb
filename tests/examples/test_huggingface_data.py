"""Which batches a `SwarmTrainer` draws."""

import random

import pytest
import torch
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from averager_client import Averager
from averager_client.huggingface import SwarmTrainer
from tests.examples.line import BATCHES_A_STEP, diloco, gathering

STRATEGIES = ["random", "group_by_length", "batch_rebalance"]


def sample(number):
    return {"input_ids": torch.tensor([number])}


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(sample, range(self.length))


class RandomStream(IterableDataset):
    def __iter__(self):
        while True:
            yield sample(random.randrange(10**6))


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = []

    def forward(self, input_ids):
        self.seen += input_ids.flatten().tolist()
        return {"loss": self.weight.sum()}


@pytest.fixture
def drawn(tmp_path):
    """Trains for four steps in a run of its own, and returns the numbers of the samples."""

    def train(dataset, wrap=gathering, *, resume=False, **options):
        model = Reader()
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, max_steps=4, save_steps=2, per_device_train_batch_size=1, **options
        )
        with Averager(min_trainers=1) as averager:
            trainer = SwarmTrainer(model, arguments, optimizer=wrap(model, averager), train_dataset=dataset)
            assert trainer.train(str(tmp_path / "checkpoint-2") if resume else None).global_step == 4
        return model.seen

    return train


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_trainers_draw_different_batches_unless_given_one_data_seed(drawn, strategy):
    def order(**options):
        return drawn([*Stream(50)], train_sampling_strategy=strategy, **options)

    assert order() != order()
    assert order(data_seed=7) == order(data_seed=7) != order(data_seed=8)


def test_trainers_draw_different_batches_from_a_stream_that_uses_the_global_generators(drawn):
    assert drawn(RandomStream()) != drawn(RandomStream())


def test_the_trainers_of_a_run_share_out_the_data_also_when_they_resume_from_one_checkpoint(tmp_path):
    def train(averager, steps, resume=None):
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, max_steps=steps, save_steps=2, per_device_train_batch_size=2
        )
        optimizer = gathering(model := Reader(), averager)
        SwarmTrainer(model, arguments, optimizer=optimizer, train_dataset=[*Stream(64)]).train(resume)
        return model.seen

    with Averager(min_trainers=1) as first:
        seen = train(first, 2)
    with (
        Averager(min_trainers=1, patience=0) as second,
        Averager(min_trainers=1, join=second.address, patience=0) as third,
    ):
        for averager, steps in (second, 3), (third, 5):
            seen += train(averager, steps, str(tmp_path / "checkpoint-2"))

    assert len(set(seen)) == len(seen) >= 5 * 2 * BATCHES_A_STEP


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_trainers_that_resume_from_one_checkpoint_draw_different_batches(drawn, strategy):
    def order(**options):
        return drawn([*Stream(50)], train_sampling_strategy=strategy, **options)

    order()
    assert order(resume=True) != order(resume=True)


def test_trainers_that_resume_from_one_checkpoint_have_different_global_generators(drawn):
    drawn(RandomStream())
    one, other = (drawn(RandomStream(), resume=True) for _ in range(2))
    assert one[-3:] != other[-3:]  # the first are drawn before Trainer would restore its generators


@pytest.mark.parametrize("wrap", [gathering, diloco])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_stream_is_read_on_past_max_steps_batches(drawn, wrap, accumulated):
    seen = drawn(Stream(1000), wrap, gradient_accumulation_steps=accumulated)
    assert seen == list(range(4 * BATCHES_A_STEP * accumulated))


def test_a_stream_that_ends_starts_again(drawn):
    assert drawn(Stream(5)) == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize(("length", "accumulated"), [(1000, 1), (1000, 2), (5, 1), (6, 1), (5, 2)])
def test_a_resumed_stream_goes_on_where_it_was(drawn, length, accumulated):
    whole = drawn(Stream(length), gradient_accumulation_steps=accumulated)
    rest = drawn(Stream(length), gradient_accumulation_steps=accumulated, resume=True)
    assert rest == whole[len(whole) // 2 :]


@pytest.mark.parametrize("strategy", [*STRATEGIES, "sequential"])
@pytest.mark.parametrize("length", [5, 6])
def test_with_a_data_seed_a_resumed_trainer_draws_what_it_would_have(drawn, strategy, length):
    options = {"train_sampling_strategy": strategy, "data_seed": 7}
    whole = drawn([*Stream(length)], **options)
    assert drawn([*Stream(length)], resume=True, **options) == whole[2 * BATCHES_A_STEP :]


def test_ignore_data_skip_starts_a_resumed_stream_again(drawn):
    drawn(Stream(1000))
    assert drawn(Stream(1000), resume=True, ignore_data_skip=True) == list(range(2 * BATCHES_A_STEP))


def test_a_small_dataset_is_read_in_whole_passes(drawn):
    seen = drawn([*Stream(4)])
    assert [sorted(seen[first : first + 4]) for first in (0, 4, 8)] == [[0, 1, 2, 3]] * 3
