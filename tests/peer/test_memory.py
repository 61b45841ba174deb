"""What a peer holds for a round does not outlive it."""

from tests.support import average_together, filled


def test_means_that_were_delivered_do_not_fill_a_servers_budget(swarm):
    server = swarm.server(memory="8MB")
    trainers = [swarm.trainer(peer=server.address) for _ in range(2)]

    for step in range(40):
        average_together(trainers, tensors := filled(1, 3, shape=(100_000,)), key=f"grads-{step}")
        assert [tensor.unique().item() for tensor in tensors] == [2, 2]
