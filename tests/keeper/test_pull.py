"""`averager pull`."""

import functools

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

from averager.cli.pull_command import pull_model
from averager.replica.documents import Document
from averager_client import ConfigError, PeerError
from tests.client.optim.learners import WIDTH, assert_same, mlp, normed, seeded, train
from tests.keeper.scenes import KINDS, RUN, Homemade, address_of, keeping, learner, leave, pair, wait_until_kept


def tied(seed):
    def build():
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
        model[2].weight = model[0].weight
        return nn.Sequential(model, nn.Linear(WIDTH, 4))

    return seeded(build, seed)


class Nested(nn.Module):
    """Its own child has the name that DataParallel gives its."""

    def __init__(self, seed):
        super().__init__()
        self.module = normed(seed)

    def forward(self, inputs):
        return self.module(inputs)


def pulled(server, folder):
    pull_model(address_of(server), RUN, path := folder / "model.safetensors", None)
    with safetensors.safe_open(path, "pt") as file:
        return safetensors.torch.load_file(path), file.metadata()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["keeper", "trainer"])
def test_the_file_loads_into_a_fresh_model(swarm, tmp_path, capsys, source, kind):
    server = keeping(swarm, tmp_path / "state") if source == "keeper" else swarm.server()
    train(learners := pair(swarm, server, model=tied, **KINDS[kind]), 5)
    if source == "keeper":
        leave(*learners)

    tensors, metadata = pulled(server, tmp_path)

    (fresh := tied(7)).load_state_dict(tensors)
    assert_same(fresh.state_dict(), learners[0].model.state_dict())
    assert metadata == {"format": "pt", "run": RUN, "step": "5", "samples": "80"}
    assert capsys.readouterr().out.startswith("Wrote step 5 of run 'default' to ")


@pytest.mark.parametrize(
    ("bare", "wrap"),
    [(normed, nn.DataParallel), (normed, functools.partial(torch.compile, backend="eager")), (Nested, lambda m: m)],
    ids=["parallel", "compiled", "nested"],
)
def test_the_names_are_those_of_the_bare_model(swarm, tmp_path, bare, wrap):
    server = swarm.server()
    learners = pair(swarm, server, model=lambda seed: wrap(bare(seed)), trainer={"min_trainers": 1})
    learners[0].push(1.0)

    assert pulled(server, tmp_path)[0].keys() == bare(0).state_dict().keys()


def test_it_says_that_frozen_tensors_are_missing(swarm, tmp_path, capsys):
    def half_frozen(seed):
        (model := mlp(seed))[0].requires_grad_(False)
        return model

    train(pair(swarm, server := swarm.server(), model=half_frozen), 1)

    assert pulled(server, tmp_path)[0].keys() == {"2.weight", "2.bias"}
    assert "lacks '0.weight', '0.bias'. Load it into the base model with strict=False" in capsys.readouterr().err


def test_it_says_when_the_keeper_cannot_apply_the_latest_steps(swarm, tmp_path, capsys):
    server = keeping(swarm, tmp_path / "state")
    train(learners := pair(swarm, server, inner=functools.partial(Homemade, lr=0.1)), 1)
    wait_until_kept(server, 1)
    train(learners, 2, first=1)
    assert pulled(server, tmp_path)[1]["step"] == "3"  # from a trainer
    leave(*learners)

    assert pulled(server, tmp_path)[1]["step"] == "1"
    assert "The run is at step 3, but only a trainer can apply the later steps" in capsys.readouterr().err


def test_weights_that_a_keeper_could_not_follow_come_from_a_trainer_or_with_a_warning(swarm, tmp_path, capsys, caplog):
    server = keeping(swarm, tmp_path / "state")
    own = learner(swarm, server, trainer={"min_trainers": 1})
    for step in range(17):  # every 16th has a sketch
        train([own], 1, first=step)
        wait_until_kept(server, step + 1)
        own.model[0].weight.data.clamp_(-0.1, 0.1)

    assert_same(pulled(server, tmp_path)[0], dict(own.model.state_dict()))
    leave(own)
    assert pulled(server, tmp_path)[0]["0.weight"].max() > 0.1
    assert capsys.readouterr().err.count("These weights differ from those that the trainers had") == 1
    learner(swarm, server, 7).optimizer.sync()
    assert "differ from those that its trainers had" in caplog.text


def test_a_download_that_breaks_off_leaves_the_old_file_alone(swarm, tmp_path, monkeypatch):
    train(pair(swarm, server := swarm.server()), 1)
    (path := tmp_path / "model.safetensors").write_text("last week's")
    pieces = Document.pieces
    monkeypatch.setattr(Document, "pieces", lambda document, size: [b"".join(pieces(document, size))[:-100]][:1])

    with pytest.raises(PeerError, match="Pulling from 'trainer0' failed"):
        pull_model(address_of(server), RUN, path, None)

    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "last week's")


def test_what_cannot_be_pulled_or_written_is_named(swarm, tmp_path):
    server, path = keeping(swarm, tmp_path / "state"), tmp_path / "model.safetensors"

    with pytest.raises(PeerError, match="Nobody holds a model of run 'default'"):
        pull_model(address_of(server), RUN, path, None)
    with pytest.raises(PeerError, match=r"no trainer of run 'other'\. Its runs are 'default'"):
        pull_model(address_of(server), "other", path, None)
    with pytest.raises(ConfigError, match="No such file or directory"):
        pull_model(address_of(server), RUN, tmp_path / "nowhere" / "model.safetensors", None)
    with pytest.raises(ConfigError, match="is a folder"):
        pull_model(address_of(server), RUN, tmp_path, None)
    assert [each.name for each in tmp_path.iterdir()] == ["state"]
