"""Today's keeper, with trainers and peers of a release that knows none."""

import pytest
import safetensors.torch

from tests.releases.processes import WorkerError
from tests.releases.sides import assert_identical
from tests.releases.test_training import KINDS, assert_same_replica, train
from tests.support import together, wait_until


def wait_until_saved(side, server, step):
    def saved_steps():
        runs = side.status(server.address)["runs"].values()
        return [keeper["saved_step"] for run in runs for keeper in run["keepers"]]

    wait_until(lambda: saved_steps() == [step], f"the keeper has saved step {step}")


def start(side, server, kind, weights_seed=0):
    trainers = [side.trainer(join=server.address, compression="powersgd:2") for _ in range(2)]
    for place, trainer in enumerate(trainers):
        trainer.build(kind, data_seed=place, weights_seed=weights_seed)
    return trainers, together(*(trainer.sync for trainer in trainers))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_kept_for_the_other_release_and_rolled_back(pair, new, kind, tmp_path):
    server = new.server("--keep", "default")
    veterans, _ = start(pair[0], server, kind)
    train(veterans, 1)
    wait_until_saved(new, server, 1)
    at_two, at_three, at_four = (train(veterans, step)[0] for step in (2, 3, 4))
    wait_until_saved(new, server, 4)
    new.command("pull", server.address, "--output", str(path := tmp_path / "model.safetensors")).output()
    together(*(trainer.close for trainer in veterans))

    strangers, taken = start(pair[1], server, kind, weights_seed=1)

    if kind == "DiLoCo" and pair[1] is not new:  # it brings its schedule up to date only at an outer step
        taken |= {part: at_four[part] for part in ("scheduled", "lr")}
    assert_same_replica(taken, at_four)
    assert_identical(safetensors.torch.load_file(path), dict(at_four["model"]))
    train(strangers, 5)
    new.command("run", "rollback", server.address, "--run", "default", "--step", "2").output()
    for trainer in strangers:
        assert_identical(trainer.sync()["model"], at_two["model"])
    assert train(strangers, 3)[0]["lr"] == at_three["lr"]
    wait_until_saved(new, server, 3)


def test_a_keeper_takes_the_lead_from_an_older_server(old, new):
    hub = old.server()
    train(start(old, hub, "SwarmOptimizer")[0], 2)

    server = new.server("--keep", "default", "--join", hub.address)

    wait_until_saved(new, server, 2)


def test_waiting_alone_names_the_server_that_cannot(old, new):
    trainer = new.trainer(peer=old.server().address, min_trainers=1)
    trainer.build("SwarmOptimizer", when_alone="wait")

    with pytest.raises(WorkerError, match=r"PeerError: .*'waiting-alone', which .* lacks"):
        trainer.train_until(1)
