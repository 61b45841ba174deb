"""Each rank draws samples of its own, and logs values of its own."""

import itertools

import pytest

from averager_client import PeerError, SwarmSampler
from tests.client.optim.learners import BATCH
from tests.ranks.machines import step


def draw(here, counts):
    return list(itertools.islice(SwarmSampler(1000, here.averager), counts[here.group.rank()]))


def log(here, losses):
    here.optimizer.log(loss=losses[here.group.rank()])


def draw_after_closing(here):
    here.averager.close()
    with pytest.raises(PeerError, match=r"closed|has left"):
        draw(here, [1000, 1000])


def test_ranks_and_a_plain_trainer_draw_different_samples_each_at_its_own_pace(swarm, machine):
    plain = swarm.trainer()
    two = machine("ddp", trainer={"join": plain.address})

    draws = [*two.call(draw, [0, 300]), *two.call(draw, [200, 100]), itertools.islice(SwarmSampler(1000, plain), 300)]

    assert len(set(itertools.chain(*draws))) == 900
    two.call(draw_after_closing)


@pytest.mark.parametrize("wrapping", ["ddp", "fsdp"])
def test_all_ranks_get_the_mean_of_their_values_by_samples(machine, wrapping):
    two = machine(wrapping)
    two.call(log, [1.0, 5.0])
    two.call(step, two.batches(0, [BATCH, 3 * BATCH]))
    assert two.ask("optimizer.metrics") == [{"loss": 4}] * 2

    two.call(step, two.batches(1))
    assert two.ask("optimizer.metrics") == [{}] * 2
