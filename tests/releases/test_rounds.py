"""Old and new peers average in one run, each in every role."""

import functools

import pytest
import torch

from tests.releases.processes import raises_in_worker
from tests.releases.sides import assert_identical, leader_of, lines_of, peer_of
from tests.support import start, together, wait_until

# Relative to the largest value.
TOLERANCES = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2, "int8": 2e-2, "powersgd:4": 1e-3}


def tensors_of(place):
    """Enough values for every peer to get a share. All matrices span the same few columns, which PowerSGD can find."""
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + place)
    matrix = torch.randn(500, 4, generator=shared) @ torch.randn(4, 401, generator=own)
    return {"matrix": matrix, "bias": torch.randn(77, generator=own), "scalar": torch.randn((), generator=own)}


def average(trainers, inputs, weights):
    entries = zip(trainers, inputs, weights, strict=True)
    results = together(*(functools.partial(trainer.average, own, weight=weight) for trainer, own, weight in entries))
    for result in results:
        assert result["round"] == results[0]["round"]
        assert len(result["trainers"]) == len(trainers)
        assert result["weight"] == sum(weights)
        assert_identical(result["mean"], results[0]["mean"])
    return results[0]["mean"]


def weighted_mean(inputs, weights):
    entries = list(zip(inputs, weights, strict=True))
    return {name: sum(weight * own[name].double() for own, weight in entries) / sum(weights) for name in inputs[0]}


def assert_near(found, expected, tolerance=TOLERANCES["fp32"]):
    largest = max(float(tensor.abs().max()) for tensor in expected.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * largest, check_dtype=False)


def check_round(trainers, tolerance=TOLERANCES["fp32"]):
    inputs, weights = [tensors_of(place) for place in range(len(trainers))], range(1, len(trainers) + 1)
    assert_near(average(trainers, inputs, weights), weighted_mean(inputs, weights), tolerance)


def embedded(sides, **options):
    """A trainer of each of the sides. The first one's peer leads."""
    first = sides[0].trainer(min_trainers=len(sides), **options)
    return [first, *(side.trainer(join=first.address(), **options) for side in sides[1:])]


def check_until_all_have_reduced(trainers, check):
    """A peer gets no share until the leader has dialled it back, which the status does not show."""
    reducers = set()

    def all_have_reduced():
        check()
        for trainer in trainers:
            status = trainer.status()
            assert leader_of(status) == peer_of(trainers[0], status)
            if peer_of(trainer, status)["share"] > 0:
                reducers.add(trainer)
        return len(reducers) == len(trainers)

    wait_until(all_have_reduced, "each peer has had a share")


@pytest.mark.parametrize("compression", ["fp32", "fp16", "bf16", "int8"])
def test_embedded_peers_lead_and_reduce_for_each_other(pair, compression):
    one, other = pair
    trainers = embedded([one, other, one], compression=compression)
    check_until_all_have_reduced(trainers, lambda: check_round(trainers, TOLERANCES[compression]))


def test_they_do_so_without_a_secret(pair):
    trainers = embedded(pair, secret=None)
    check_until_all_have_reduced(trainers, lambda: check_round(trainers))


def test_powersgd_finds_the_mean(pair):
    trainers = embedded(pair, compression="powersgd:4")
    check_round(trainers, TOLERANCES["powersgd:4"])
    status = trainers[1].status()
    assert leader_of(status) == peer_of(trainers[0], status)


@pytest.mark.parametrize("compression", ["fp32", "powersgd:4"])
def test_an_old_trainer_comes_and_goes_among_new_ones_that_have_head_starts(old, new, compression):
    trainers = [new.trainer(compression=compression)]
    trainers.append(new.trainer(join=trainers[0].address(), compression=compression))
    for guest in None, old.trainer, None:
        guests = [guest(join=trainers[0].address(), compression=compression)] if guest else []
        count = len(trainers) + len(guests)
        wait_until(lambda count=count: len(lines_of(trainers[0].status())) == count, "the leader lists them")
        for _ in range(4):
            check_round(trainers + guests, TOLERANCES[compression])
        for visitor in guests:
            visitor.close()


def test_the_median_is_taken_by_reducers_of_both(pair):
    one, other = pair
    trainers, inputs = embedded([one, other, one], reduction="median"), [tensors_of(place) for place in range(3)]
    median = {name: torch.stack([own[name] for own in inputs]).median(dim=0).values for name in inputs[0]}
    check_until_all_have_reduced(trainers, lambda: assert_near(average(trainers, inputs, [1, 1, 1]), median))


def test_a_huge_contribution_is_clipped_by_reducers_of_both(pair):
    one, other = pair
    trainers, usual = embedded([one, other, one], reduction="clipped"), tensors_of(0)
    inputs = [{name: factor * tensor for name, tensor in usual.items()} for factor in (1, 1000, 1)]
    expected = {name: 4 / 3 * tensor for name, tensor in usual.items()}  # it is capped at twice the median norm
    check_until_all_have_reduced(trainers, lambda: assert_near(average(trainers, inputs, [1, 1, 1]), expected, 1e-4))


def test_a_server_hosts_and_leads_trainers_of_the_other_release(pair):
    host, guest = pair
    server = host.server()
    for compression in "fp32", "int8", "powersgd:4":
        trainer = functools.partial(guest.trainer, compression, compression=compression, min_trainers=4)
        remote = [trainer(peer=server.address), host.trainer(compression, compression=compression, peer=server.address)]
        trainers = [*remote, trainer(join=server.address), trainer(join=server.address, outbound_only=True)]
        check_round(trainers, TOLERANCES[compression])
        status = remote[0].status()
        assert leader_of(status)["name"] == f"{host.code.name}-server"
        assert [peer_of(trainer, status) for trainer in remote] == [leader_of(status)] * 2
        assert peer_of(trainers[-1], status)["outbound_only"]
        assert compression != "fp32" or leader_of(status)["share"] > 0  # the others' shares follow measured speeds


def test_servers_of_both_releases_form_one_swarm(pair):
    """Either may lead."""
    one, other = pair
    first = one.server()
    second = other.server("--join", first.address)
    trainers = [other.trainer(peer=first.address), one.trainer(peer=second.address)]
    check_round(trainers)

    def hosts():
        status = trainers[0].status()
        return len(lines_of(status)) == 2 and [peer_of(trainer, status)["address"] for trainer in trainers]

    assert wait_until(hosts, "both trainers are listed") == [first.address, second.address]


def test_the_other_release_takes_over_from_a_dead_leader_and_finishes_the_call(pair):
    dying, heir = pair
    victim = dying.trainer(worker=(doomed := dying.own_worker()))
    # The last is outbound-only, so that it cannot be the heir.
    survivors = [heir.trainer(join=victim.address()), dying.trainer(join=victim.address(), outbound_only=True)]
    check_round([victim, *survivors])
    before = survivors[0].status()
    assert leader_of(before) == peer_of(victim, before)

    call = start(check_round, survivors)
    wait_until(lambda: sum(bool(line["waiting"]) for line in lines_of(victim.status())) == 2, "both wait for it")
    doomed.kill()
    call.result()

    for survivor in survivors:
        after = survivor.status()
        assert leader_of(after) == peer_of(survivors[0], after)
        assert after["term"] > before["term"]


def test_a_volunteer_of_the_other_release_joins_by_invite_until_it_is_revoked(pair):
    host, guest = pair
    holder = host.trainer()
    volunteer = guest.trainer(join=holder.address(), secret=host.invite("ada"))
    check_until_all_have_reduced([holder, volunteer], lambda: check_round([holder, volunteer]))
    assert peer_of(volunteer, guest.status(holder.address()))["invite"] == "ada"

    guest.command("revoke", "ada", holder.address()).output()
    with raises_in_worker("AuthError"):
        volunteer.average(tensors_of(0))


def test_other_shapes_are_refused_by_a_leader_of_the_other_release(pair):
    trainers = embedded(pair)
    check_round(trainers)
    call = start(trainers[0].average, tensors_of(0))
    with raises_in_worker("MismatchError"):
        trainers[1].average({**tensors_of(1), "bias": torch.ones(78)})
    assert trainers[1].average(tensors_of(1))["round"] == call.result()["round"]
