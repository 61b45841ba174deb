"""Controls, credits and the sampler, in a swarm that has members of a release without them."""

import pytest

from tests.releases.processes import WorkerError
from tests.releases.sides import assert_identical, lines_of
from tests.releases.test_keeping import wait_until_saved
from tests.releases.test_training import KINDS, train
from tests.releases.trainer import BATCH_SIZE, Warnings
from tests.support import start, together, wait_until


def steer(new, server, *arguments):
    return new.command("run", *arguments, server.address, "--run", "default").output()


def join(side, server, kind="SwarmOptimizer", **options):
    trainer = side.trainer(join=server.address, min_trainers=1)
    trainer.build(kind, **options)
    trainer.sync()
    return trainer


def test_an_older_trainer_is_credited_paused_and_stopped(old, new):
    server = new.server()
    train(trainers := [join(side, server) for side in (old, new)], 2)
    assert new.status(server.address)["runs"]["default"]["credits"] == {own.name(): 2 * BATCH_SIZE for own in trainers}

    steer(new, server, "pause")
    waiting = start(trainers[0].train_until, 3)
    wait_until(lambda: "has paused" in str([line["waiting"] for line in lines_of(trainers[1].status())]))
    steer(new, server, "stop")
    with pytest.raises(WorkerError, match=r"RunEnded: .*stopped by its organiser at step 2"):
        waiting.result()


@pytest.mark.parametrize("flags", [(), ("--keep", "default")], ids=["from a trainer", "from a keeper"])
def test_an_older_trainer_is_named_while_the_rate_is_scaled_and_then_catches_up_without_diverging(old, new, flags):
    server = new.server(*flags)
    train([older := join(old, server), newer := join(new, server)], 1)

    assert f"cannot scale its learning rate: {older.name()!r}" in steer(new, server, "lr-scale", "--factor", "0.5")
    with pytest.raises(WorkerError, match=rf"PeerError: .*'controls', which trainer '{older.name()}' lacks"):
        older.train_until(2)
    saved = older.save()
    older.close()
    expected = newer.train_until(3)
    assert expected["applied_rates"][1] < 0.51 * expected["applied_rates"][0]

    steer(new, server, "lr-scale", "--factor", "1")
    if flags:
        wait_until_saved(new, server, 3)
    returning = old.trainer(join=server.address, min_trainers=1)
    returning.build("SwarmOptimizer")
    returning.load(saved)
    assert_identical(returning.sync()["model"], expected["model"])


def test_an_older_trainer_can_fetch_the_model_of_a_scaled_run_that_has_stopped(old, new):
    newer = join(new, server := new.server())
    steer(new, server, "lr-scale", "--factor", "0.5")
    expected = newer.train_until(2)
    steer(new, server, "stop")

    assert_identical(join(old, server).state()["model"], expected["model"])


def test_the_commands_name_an_older_leader(old, new):
    join(new, server := old.server())
    with pytest.raises(AssertionError, match=r"'controls', which .* lacks"):
        steer(new, server, "pause")


@pytest.mark.parametrize("place", ["join", "peer"])
@pytest.mark.parametrize("kind", KINDS)
def test_under_an_older_leader_a_trainer_logs_in_vain_and_shuffles_by_itself(old, new, kind, place):
    server, warnings = old.server(), new.worker.make(Warnings)
    trainers = [new.trainer(**{place: server.address}) for _ in range(2)]
    for trainer in trainers:
        trainer.build(kind)
        trainer.log(loss=1.0)
    together(*(trainer.sync for trainer in trainers))
    train(trainers, 1)

    one, other = (trainer.draw(300) for trainer in trainers)
    assert one != other
    assert sorted(one) == sorted(other) == list(range(300))
    assert sum("shuffles it by itself" in text for text in warnings.finish()) == 2


def test_an_invite_with_directions_still_lets_an_older_trainer_in(old, new):
    server = new.server()
    invite = new.invite("ada", "--join", server.address, "--run", "elsewhere")

    assert lines_of(old.trainer(join=server.address, secret=invite).status())[0]["invite"] == "ada"
