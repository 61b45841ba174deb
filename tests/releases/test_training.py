"""Old and new optimizers train one model, and catch up from each other."""

import functools
import math

import pytest

from tests.releases.processes import WorkerError
from tests.releases.sides import assert_identical, leader_of, peer_of
from tests.releases.trainer import BATCH_SIZE, Warnings, make_model
from tests.support import together, wait_until

KINDS = ["SwarmOptimizer", "DiLoCo"]
SHARED = ["model", "step", "samples", "scheduled", "lr"]


@pytest.fixture(autouse=True)
def _no_drift(sides):
    """A trainer that drifts reloads the others' weights, which would hide that it had computed different ones."""
    listeners = [side.worker.make(Warnings) for side in sides]
    yield
    assert [message for listener in listeners for message in listener.finish() if "drift" in message] == []


def start_run(sides, kind, *, compression="fp32", **options):
    """A trainer of each of the sides, with its own data and weight. The first one's peer leads."""
    first = sides[0].trainer(compression=compression, min_trainers=len(sides))
    trainers = [first, *(side.trainer(compression=compression, join=first.address()) for side in sides[1:])]
    for place, trainer in enumerate(trainers):
        trainer.build(kind, data_seed=place, batch_size=(1 + place) * BATCH_SIZE, **options)
    return trainers


def train(trainers, step):
    states = together(*(functools.partial(trainer.train_until, step) for trainer in trainers))
    for state in states:
        assert state["step"] == step
        assert state["last_trainers"] == sorted(trainer.name() for trainer in trainers)
        assert_same_replica(state, states[0])
    return states


def assert_same_replica(one, other):
    assert_identical({part: one[part] for part in SHARED}, {part: other[part] for part in SHARED})


def assert_moved_alike(found, expected, tolerance):
    for name, outset in make_model(0).state_dict().items():
        moved, gap = ((expected["model"][name] - other).double().norm() for other in (outset, found["model"][name]))
        assert gap < tolerance * moved, name


@pytest.mark.parametrize(("compression", "tolerance"), [("fp32", 1e-4), ("powersgd:2", 1e-2), ("int8", 0.1)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixed_run_trains_as_the_release_does_alone(pair, old, kind, compression, tolerance):
    trainers = start_run(pair, kind, compression=compression)
    states = [train(trainers, step)[0] for step in range(1, 5)]
    status = trainers[1].status()
    assert leader_of(status) == peer_of(trainers[0], status)

    expected = train(start_run([old, old], kind, compression=compression), 4)[0]
    assert_moved_alike(states[-1], expected, tolerance)
    assert [states[-1][part] for part in SHARED[1:]] == [expected[part] for part in SHARED[1:]]


def test_a_mixed_run_gathers_a_target_batch(pair):
    state = train(start_run(pair, "SwarmOptimizer", target_batch_size=10 * BATCH_SIZE), 3)[0]
    assert state["samples"] >= 3 * 10 * BATCH_SIZE


def test_a_constant_table_needs_no_feature_and_one_that_changes_names_the_machine_to_upgrade(new, old):
    trainers = start_run([new, old], "SwarmOptimizer")
    for trainer in trainers:
        trainer.set_table(1.0)
    train(trainers, 2)
    trainers[0].set_table(2.0)
    with pytest.raises(
        WorkerError, match=f"PeerError: .*'changing-tables', which trainer '{trainers[1].name()}' lacks"
    ):
        trainers[0].train_until(3)


def check_catching_up(donor, join_newcomer, kind, way):
    """The donor has trained alone, so there is no other that the newcomer could ask."""
    donor.build(kind)
    given = donor.train_until(3)
    newcomer = join_newcomer()
    newcomer.build(kind, data_seed=1, weights_seed=0 if way == "replay" else 1)
    taken = newcomer.sync()
    assert_same_replica(taken, given)

    # Only a replay steps SwarmOptimizer's inner optimizer, and only a snapshot brings DiLoCo's its state.
    is_replay = way == "replay"
    assert taken["applied_rates"] == (given["applied_rates"] if is_replay and kind == "SwarmOptimizer" else [])
    assert_identical(taken["inner"], {} if is_replay and kind == "DiLoCo" else given["inner"])
    train([donor, newcomer], 5)
    return newcomer


@pytest.mark.parametrize("way", ["snapshot", "replay"])
@pytest.mark.parametrize("compression", ["powersgd:2+bf16", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_newcomer_catches_up_from_the_other_release(pair, kind, compression, way):
    giving, taking = pair
    options = {"compression": compression, "min_trainers": 1}
    donor = giving.trainer(**options)
    check_catching_up(donor, lambda: taking.trainer(join=donor.address(), **options), kind, way)


def test_trainers_catch_up_and_train_through_a_server_of_the_other_release(pair):
    host, guest = pair
    server = host.server()
    for kind, compression, way in ("SwarmOptimizer", "powersgd:2", "replay"), ("DiLoCo", "int8", "snapshot"):
        trainer = functools.partial(guest.trainer, kind, peer=server.address, compression=compression, min_trainers=1)
        donor = trainer()
        newcomer = check_catching_up(donor, trainer, kind, way)
        status = newcomer.status()
        assert peer_of(donor, status)["name"] == peer_of(newcomer, status)["name"] == f"{host.code.name}-server"


def test_the_leader_passes_on_a_snapshot_from_a_donor_that_cannot_be_dialled(pair):
    leading, following = pair
    leader = leading.trainer("another run")
    trainer = functools.partial(following.trainer, join=leader.address(), outbound_only=True, min_trainers=1)
    status = check_catching_up(trainer(), trainer, "SwarmOptimizer", "snapshot").status()
    assert leader_of(status) == peer_of(leader, status)


def followers(leading, sides, **options):
    """Trainers under a leader that is not in their run, so that its release and theirs can be chosen apart."""
    leader = leading.trainer("another run")
    trainers = [side.trainer(join=leader.address(), min_trainers=len(sides), **options) for side in sides]
    status = trainers[-1].status()
    assert leader_of(status) == peer_of(leader, status)
    return trainers


@pytest.fixture(params=["old-leads", "new-leads"])
def leading(request, old, new):
    return old if request.param == "old-leads" else new


@pytest.mark.parametrize(
    ("reduction", "rates", "chosen"),
    [
        pytest.param("mean", [0.02, 0.005, 0.005], 0.02, id="the longest-standing trainer's"),
        pytest.param("mean", [math.inf, 0.02, 0.005], 0.02, id="the first that is finite"),
        pytest.param("median", [0.02, 0.005, 0.005], 0.005, id="the majority's under a robust reduction"),
    ],
)
def test_all_apply_the_same_of_the_proposed_learning_rates(leading, pair, reduction, rates, chosen):
    one, other = pair
    trainers = followers(leading, [one, other, one], reduction=reduction)
    for place, (trainer, rate) in enumerate(zip(trainers, rates, strict=True)):
        trainer.build("SwarmOptimizer", data_seed=place)
        trainer.sync()  # first, since trainers that start with different settings fetch a snapshot instead
        trainer.set_learning_rate(rate)
    assert [state["applied_rates"] for state in train(trainers, 1)] == [[chosen]] * 3


def test_all_apply_the_longest_standing_trainers_outer_learning_rate(leading, pair, old):
    trainers = followers(leading, pair)
    for place, (trainer, rate) in enumerate(zip(trainers, [0.3, 0.9], strict=True)):
        trainer.build("DiLoCo", data_seed=place, batch_size=(1 + place) * BATCH_SIZE, outer_lr=rate)
    expected = train(start_run([old, old], "DiLoCo", outer_lr=0.3), 1)[0]
    assert_moved_alike(train(trainers, 1)[0], expected, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_with_overlap_shares_a_run_with_the_release(old, new, kind):
    veteran = old.trainer()
    overlapping = new.trainer(join=veteran.address())
    veteran.build(kind)
    overlapping.build(kind, data_seed=1, overlap=True)
    together(*(functools.partial(trainer.train_on, range(6)) for trainer in (veteran, overlapping)))
    states = overlapping.sync(), veteran.sync()
    assert states[0]["step"] == (2 if kind == "DiLoCo" else 6)
    assert_same_replica(*states)


@pytest.mark.parametrize(
    ("compression", "fragments", "feature"),
    [("int4", 1, "codec int4"), ("topk:3%", 1, "codec topk:3%"), ("fp32", 2, "fragments")],
)
@pytest.mark.parametrize("role", ["leader", "fellow"])
def test_a_trainer_is_told_who_lacks_what_it_needs(old, new, role, compression, fragments, feature):
    server = (old if role == "leader" else new).server()
    if role == "fellow":
        fellow = old.trainer(join=server.address)
        wait_until(lambda: fellow.status()["runs"], "the fellow has joined")
    trainer = new.trainer(join=server.address, compression=compression, min_trainers=1)
    trainer.build("DiLoCo", fragments=fragments)
    with pytest.raises(
        WorkerError, match=f"PeerError: .*the feature '{feature}', which (peer|trainer) '{old.code.name}"
    ):
        trainer.train_until(1)
