"""Finding the swarm: in any order, through any peer, and with a reason where that fails."""

import socket

import pytest

from averager_client import Averager, ConfigError
from tests.support import average_together, filled, free_address, together, wait_until_told


def assert_they_average(trainers):
    tensors = filled(*range(len(trainers)))
    average_together(trainers, tensors)
    assert [tensor[0].item() for tensor in tensors] == pytest.approx([(len(trainers) - 1) / 2] * len(trainers))


def test_by_default_a_peer_listens_on_loopback_only(swarm):
    assert swarm.trainer().address.startswith("127.0.0.1:")


def test_any_peer_lets_a_newcomer_in(swarm):
    first, second = swarm.trainers(2, min_trainers=3)
    assert_they_average([first, second, swarm.trainer(join=second.address)])


def test_a_joiner_may_start_before_the_peer_that_it_joins(swarm):
    early = swarm.trainer(join=(address := free_address()))
    wait_until_told(early, "nothing listens")
    assert_they_average([early, swarm.trainer(listen=address, join=())])


def test_a_trainer_may_start_before_its_server(swarm):
    early = swarm.trainer(peer=(address := free_address()))
    swarm.server(listen=address)
    assert_they_average([early, swarm.trainer(peer=address)])


def test_everyone_may_share_one_join_list_with_a_dead_entry(swarm, dead_address):
    listens = [free_address() for _ in range(3)]
    join = ", ".join([dead_address, *listens])
    assert_they_average(together(*(lambda a=a: swarm.trainer(listen=a, join=join, min_trainers=3) for a in listens)))


def test_outbound_only_trainers_average_through_one_reachable_peer(swarm):
    swarm.server()
    trainers = swarm.trainers(2, outbound_only=True)

    assert [trainer.address for trainer in trainers] == [None, None]
    assert_they_average(trainers)


def test_without_a_reachable_peer_they_are_told_that_one_is_needed(swarm, dead_address):
    wait_until_told(swarm.trainer(join=dead_address, outbound_only=True), "needs one reachable peer")


def test_a_trainer_that_advertises_an_undialable_address_still_takes_part(swarm, dead_address):
    assert_they_average([swarm.trainer(), swarm.trainer(advertise=dead_address)])


def test_trainers_of_a_server_and_embedded_ones_average_together(swarm):
    first = swarm.server()
    second = swarm.server(join=first.address)
    attached = [swarm.trainer(peer=server.address, min_trainers=4) for server in (first, second, second)]
    assert_they_average([*attached, swarm.trainer(join=attached[1].address)])


@pytest.mark.parametrize("option", ["join", "peer"])
def test_an_undialable_address_is_named(swarm, dead_address, option):
    wait_until_told(swarm.trainer(**{option: dead_address}), dead_address, "nothing listens on that port")


def test_a_port_that_another_peer_or_program_holds_is_refused(swarm):
    with socket.create_server(("127.0.0.1", 0)) as program:
        for address in (swarm.server().address, f"127.0.0.1:{program.getsockname()[1]}"):
            with pytest.raises(ConfigError, match=f"{address}: the port is taken"):
                Averager(listen=address)


def test_a_port_can_be_used_again_right_after_closing(swarm):
    first, second = swarm.trainers(2)
    assert_they_average([first, second])
    first.close()

    assert_they_average([swarm.trainer(listen=first.address), second])
