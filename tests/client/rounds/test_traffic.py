"""Bytes on the wire, counted by a relay, against what the codec promises and what the product reports."""

import pytest

from tests.support import SECRET, average_together, free_address, noise

SHAPE = (600, 500)
VALUES = 600 * 500
PAYLOADS = {
    "fp32": 4 * VALUES,
    "fp16": 2 * VALUES,
    "bf16": 2 * VALUES,
    "int8": VALUES,
    "powersgd:16": 4 * 16 * sum(SHAPE),
    "powersgd:16+bf16": 2 * 16 * sum(SHAPE),
}
CONTROL_BYTES = 8_000  # plans, reports and a few heartbeats for each trainer


def traffic(relays):
    return sum(len(relay.up.seen) + len(relay.down.seen) for relay in relays)


def assert_accounts_agree(counted, reported, payload, trainers):
    assert reported == pytest.approx(payload, rel=0.03)  # scales and padding
    assert reported <= counted <= 1.01 * reported + trainers * CONTROL_BYTES


@pytest.mark.parametrize("codec", PAYLOADS)
def test_peers_send_what_the_codec_promises_and_report_it(swarm, relay_to, codec):
    listens = [free_address() for _ in range(3)]
    relays = [relay_to(listen) for listen in listens]
    trainers = [
        swarm.trainer(compression=codec, min_trainers=3, listen=listen, advertise=relay.address)
        for listen, relay in zip(listens, relays, strict=True)
    ]
    before = traffic(relays)

    results = average_together(trainers, [noise(*SHAPE, seed=seed) for seed in range(3)])

    # Each value goes to its reducer from the two other peers, and its mean comes back to both.
    reported = sum(result.bytes_sent for result in results)
    assert_accounts_agree(traffic(relays) - before, reported, 4 * PAYLOADS[codec], trainers=3)


@pytest.mark.parametrize("codec", PAYLOADS)
def test_only_encoded_values_pass_between_a_trainer_and_its_server(swarm, relay_to, codec):
    relay = relay_to(swarm.server().address)
    trainer = swarm.trainer(peer=relay.address, compression=codec, min_trainers=1)

    result = trainer.average([noise(*SHAPE)])

    for direction in (relay.up, relay.down):
        assert_accounts_agree(len(direction.seen), result.bytes_sent, PAYLOADS[codec], trainers=1)


def test_a_server_sums_its_own_trainers_with_those_of_other_peers(swarm, relay_to):
    relay = relay_to(listen := free_address())
    server = swarm.server(listen=listen, advertise=relay.address)
    trainers = [swarm.trainer(peer=listen, min_trainers=4) for _ in range(3)]
    trainers.append(swarm.trainer(join=server.address, outbound_only=True))
    tensors = [noise(*SHAPE) * scale for scale in (1, 2, 3, 4)]

    average_together(trainers, tensors, weights=[4, 3, 2, 1])

    assert all(tensor.allclose(2 * noise(*SHAPE)) for tensor in tensors)
    assert traffic([relay]) == pytest.approx(2 * PAYLOADS["fp32"], rel=0.03)


def test_weight_zero_uploads_nothing(swarm, relay_to):
    relay = relay_to((server := swarm.server()).address)
    trainers = [swarm.trainer(peer=server.address), swarm.trainer(peer=relay.address)]

    _, result = average_together(trainers, [noise(*SHAPE), noise(*SHAPE)], weights=[1, 0])

    assert result.bytes_sent == 0
    assert len(relay.up.seen) < CONTROL_BYTES


@pytest.mark.parametrize("secret", [None, SECRET], ids=["open", "secret"])
def test_with_a_secret_nothing_on_the_wire_is_readable(swarm, relay_to, secret):
    relay, tensor = relay_to(swarm.server(secret=secret).address), noise(100)

    swarm.trainer("private-run", peer=relay.address, secret=secret, min_trainers=1).average([tensor])

    for plain in (b"private-run", tensor[:4].numpy().tobytes()):
        assert (plain in relay.up.seen) == (secret is None)
    assert SECRET.encode() not in relay.up.seen + relay.down.seen
