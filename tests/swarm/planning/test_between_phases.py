"""A trainer stops between PowerSGD's phases, while its peer stays alive."""

from averager.v1 import swarm_pb2 as pb
from tests.swarm.scenes import average, finish, reason, start_swarm


def stop_after_first_phase(trainer):
    """Returns the function that lets it go on."""
    held = []
    trainer.on_mean = lambda *arguments: held.append(arguments)
    trainer.on_refusal = lambda _: None  # between the phases no call waits for an answer

    def resume():
        del trainer.on_mean, trainer.on_refusal
        assert [plan.phase for plan, *_ in held] == [pb.PHASE_P]
        trainer.on_mean(*held[0])

    return resume


def test_the_others_finish_the_round_after_patience_and_it_joins_a_later_one(world):
    a, b, c = start_swarm(world, "abc", rank=1)
    resume = stop_after_first_phase(c)
    *calls, stopped = a.average(), b.average(), c.average()
    world.run(9)
    assert reason(a) == "waiting up to 10 s for 'c' to compute the round's next phase"

    assert [call.names for call in finish(world, *calls, within=2)] == 2 * [["a", "b"]]
    assert average(world, a, b, within=2)[0].names == ["a", "b"]
    resume()
    world.run(1)
    finish(world, stopped, a.average(), b.average(), within=2)
    assert stopped.names == ["a", "b", "c"]


def test_the_round_starts_again_if_a_latecomer_can_take_its_place(world):
    a, b, c = start_swarm(world, "abc", rank=1)
    c.pause()
    stop_after_first_phase(b)
    call, _ = a.average(), b.average()
    world.run(1)

    finish(world, call, c.average(), within=12)
    assert call.names == ["a", "c"]


def test_a_round_that_cannot_do_without_it_waits_and_says_so(world):
    a, b = start_swarm(world, "ab", rank=1, patience_seconds=0)
    resume = stop_after_first_phase(b)
    calls = a.average(), b.average()
    world.run(60)
    assert reason(a) == "the round's next phase is being computed by 'b'"

    resume()
    assert [(call.names, call.failures) for call in finish(world, *calls, within=1)] == 2 * [(["a", "b"], 0)]
