import functools
import itertools

import pytest
from torch.utils.data import DataLoader

from averager import limits
from averager_client import ConfigError, PeerError, RoundTimeout, SwarmSampler
from tests.client.optim.learners import alone, through_a_file
from tests.support import free_address, together, wait_until


def draw(averager, length, count):
    return list(itertools.islice(SwarmSampler(length, averager), count))


def assert_distinct(*draws):
    everything = list(itertools.chain(*draws))
    assert len(set(everything)) == len(everything)


@pytest.mark.parametrize("length", [1000, 10**9])
def test_trainers_of_any_speed_draw_different_samples(any_swarm, length):
    calls = zip(any_swarm.trainers(3), [600, 300, 50], strict=True)
    draws = together(*(functools.partial(draw, trainer, length, count) for trainer, count in calls))

    assert_distinct(*draws)
    assert all(type(index) is int and 0 <= index < length for index in itertools.chain(*draws))
    assert max(draws[0]) > 0.9 * length


@pytest.mark.parametrize("length", [1, 7, 300])
def test_a_lone_trainer_gets_whole_passes_through_any_number_of_samplers(swarm, length):
    trainer = swarm.trainer()
    passes = [draw(trainer, length, length) for _ in range(3)]

    assert [sorted(each) for each in passes] == [list(range(length))] * 3
    assert length == 1 or passes[0] != passes[1]


def test_each_run_and_each_dataset_has_its_own_order(swarm):
    one, other = swarm.trainer("one"), swarm.trainer("other")
    first_half = draw(one, 100, 50)

    assert sorted(draw(one, 60, 60)) == list(range(60))
    assert sorted(first_half + draw(one, 100, 50)) == list(range(100))
    assert sorted(theirs := draw(other, 100, 100)) == list(range(100))
    assert theirs[:50] != first_half


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")
def test_loaders_with_workers_share_out_the_data(swarm):
    def load(trainer):
        loader = DataLoader(range(1000), 10, sampler=SwarmSampler(1000, trainer), num_workers=2)
        return [index for batch in itertools.islice(loader, 40) for index in batch.tolist()]

    assert_distinct(*map(load, swarm.trainers(2)))


def test_a_latecomer_and_a_new_leader_go_on_where_the_others_were(swarm):
    leader, second = swarm.trainers(2, min_trainers=1)
    draws = [draw(leader, 1000, 300), draw(second, 1000, 200)]
    leader._leave(clean=False)
    draws += [draw(second, 1000, 200), draw(swarm.trainer(min_trainers=1), 1000, 200)]

    assert_distinct(*draws)


def test_a_restarted_server_hands_out_nothing_twice(swarm):
    server = swarm.server(listen=(address := free_address()))
    trainer = swarm.trainer(peer=address, min_trainers=1)
    before = draw(trainer, 1000, 500)
    server.close()
    swarm.server(listen=address)

    assert_distinct(before, draw(trainer, 1000, 400))


def test_a_run_that_resumes_from_a_checkpoint_goes_on_beyond_its_samples(swarm):
    learner = alone(swarm)
    before = draw(learner.averager, 1000, 500)
    learner.push(1.0)
    saved = through_a_file(learner)
    resumed = alone(swarm, run="resumed")
    resumed.optimizer.load_state_dict(saved)

    assert_distinct(before, draw(resumed.averager, 1000, 450))


def test_a_trainer_that_has_yet_to_reach_its_swarm_waits_and_says_why(swarm):
    early = swarm.trainer(join=(address := free_address()), timeout=0.5)
    indices = iter(SwarmSampler(1000, early))
    with pytest.raises(RoundTimeout, match="the sampler needs the leader to hand out data: cannot join"):
        next(indices)

    others = draw(late := swarm.trainer(listen=address, join=()), 1000, 500)
    wait_until(lambda: len(late.status()["runs"]["default"]["trainers"]) == 2)
    early._trainer.timeout_seconds = 60
    assert_distinct(others, list(itertools.islice(indices, 400)))


def test_a_closed_averager_has_no_more(swarm):
    sampler = SwarmSampler(1000, trainer := swarm.trainer())
    trainer.close()
    with pytest.raises(PeerError, match="closed"):
        next(iter(sampler))


def test_bad_arguments_are_named(swarm):
    trainer = swarm.trainer()
    for length in 0, -1, 2.5, "9", [1, 2], limits.DATASET_LENGTH + 1:
        with pytest.raises(ConfigError, match="length must be a whole number"):
            SwarmSampler(length, trainer)
    with pytest.raises(ConfigError, match="must be an Averager"):
        SwarmSampler(5, None)
    for length in range(1, limits.DATASETS + 1):
        SwarmSampler(length, trainer)
    with pytest.raises(ConfigError, match="8 datasets"):
        SwarmSampler(100, trainer)


def test_the_last_trainer_can_draw_until_it_is_told_that_the_run_has_ended(swarm):
    first, last = swarm.trainers(2)
    first.close()
    wait_until(lambda: last.status()["troubles"], "it misses its join address")

    assert len(draw(last, 1000, 600)) == 600
