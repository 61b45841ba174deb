"""A keeper follows its run, and gives newcomers what the trainers had."""

import functools
import os
import sys

import pytest
import torch
from torch import nn

from averager.keeper import agenda, chores
from averager_client import DiLoCo
from averager_client._optim.catch_up.donor import DonorService
from tests.client.optim.learners import WIDTH, assert_identical, assert_same, mlp, normed, seeded, sgd, train
from tests.client.optim.odd_optimizers import Lookahead, ScheduleFree
from tests.keeper.scenes import (
    KINDS,
    Homemade,
    contents_of,
    decay,
    keeping,
    learner,
    leave,
    pair,
    sync,
    wait_until_kept,
    warnings_in,
)
from tests.support import wait_until

CODECS = "fp32", "fp16", "bf16", "int8", "int4", "topk:3%", "powersgd:2"


def normed_mlp(seed):
    return seeded(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 4)), seed)


def state_of(own):
    shared = own.shared
    shared["inner"].pop("scheduler")  # it counts its own calls
    return shared, own.lr


@pytest.fixture
def uploads(monkeypatch):
    """Each request that a trainer answers."""
    requests, answer = [], DonorService._answer

    def record(service, request, pipe):
        requests.append(request)
        return answer(service, request, pipe)

    monkeypatch.setattr(DonorService, "_answer", record)
    return requests


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("kind", KINDS)
def test_strangers_go_on_from_what_the_keeper_has_applied(swarm, tmp_path, caplog, uploads, kind, compression):
    options = {"model": normed_mlp, "schedule": decay, "trainer": {"compression": compression}, **KINDS[kind]}
    server = keeping(swarm, tmp_path)
    veterans = pair(swarm, server, **options)
    train(veterans, 1)
    wait_until_kept(server, 1)
    train(veterans, 11, first=1)
    expected = state_of(veterans[0])
    leave(*veterans)
    server.close()

    server = keeping(swarm, tmp_path)
    strangers = pair(swarm, server, seed=7, **options)

    assert_same(state_of(strangers[0]), expected)
    assert len(uploads) == 1
    train(strangers, 2, first=12)
    assert_identical(*strangers)
    wait_until_kept(server, 14)
    advice = "Top-k is made for DiLoCo's changes, and learns poorly from gradients. Try int4 or PowerSGD."
    assert warnings_in(caplog) == ([advice] * 4 if (kind, compression) == ("swarm", "topk:3%") else [])


def muon_with_adamw(parameters):
    parameters = list(parameters)
    return [torch.optim.Muon(parameters[::2]), torch.optim.AdamW(parameters[1::2])]


NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
OPTIMIZERS = {name: functools.partial(getattr(torch.optim, name), lr=0.01) for name in NAMES.split()}
OPTIMIZERS |= {"fused": functools.partial(torch.optim.AdamW, fused=True), "Muon": muon_with_adamw}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_applies_the_steps_of_torchs_optimizers_bit_for_bit(swarm, tmp_path, monkeypatch, name):
    monkeypatch.setattr(agenda, "_LONGEST_UNFOLDED", 2)
    options = {"inner": OPTIMIZERS[name], "max_grad_norm": 0.1}
    server = keeping(swarm, tmp_path)
    veterans = pair(swarm, server, **options)
    train(veterans, 1)
    wait_until_kept(server, 1)
    for step in 3, 5:
        train(veterans, 2, first=step)
        wait_until(lambda step=step: contents_of(server).chain[0].history.step == step, "the keeper has folded")

    kept, own = contents_of(server).chain[0].read()[0]["snapshot"], veterans[0].shared

    assert_same(kept["weights"], own["weights"])
    assert_same(kept["inner"]["state"], own["inner"]["state"])


@pytest.mark.parametrize("compression", ["int8", "powersgd:2"])
def test_a_model_of_many_chunks_is_folded_in_parts_as_soon_as_its_trainers_have_left(swarm, tmp_path, compression):
    def wide(seed):
        layers = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1100), nn.Linear(1100, 1000), nn.Linear(1000, 1000)
        return seeded(lambda: nn.Sequential(*layers, nn.Linear(1000, 4)), seed)

    server = keeping(swarm, tmp_path)
    veteran = learner(
        swarm, server, model=wide, max_grad_norm=0.1, trainer={"compression": compression, "min_trainers": 1}
    )
    for step in range(3):
        train([veteran], 1, first=step)
        wait_until_kept(server, step + 1)
    expected = veteran.shared
    assert len(contents_of(server).journal) == 2

    leave(veteran)

    wait_until(lambda: not contents_of(server).journal, "the keeper has folded")
    kept = contents_of(server).chain[0].read()[0]["snapshot"]
    assert_same([kept["weights"], kept["buffers"]], [expected["weights"], expected["buffers"]])


def test_the_steps_of_another_optimizer_are_left_for_trainers_to_replay(swarm, tmp_path):
    server, options = keeping(swarm, tmp_path), {"inner": functools.partial(Homemade, lr=0.1, momentum=0.9)}
    veterans = pair(swarm, server, **options)
    train(veterans, 1)
    wait_until_kept(server, 1)
    train(veterans, 5, first=1)
    expected = veterans[0].shared
    leave(*veterans)

    sync(stranger := learner(swarm, server, 7, **options))

    assert [record.history.step for record in contents_of(server).snapshots] == [1]
    assert_same(stranger.shared, expected)


@pytest.mark.parametrize(("inner", "key"), [(ScheduleFree, "iterate"), (Lookahead, "slow")])
def test_under_diloco_an_optimizers_own_copy_of_the_weights_is_not_left_behind(swarm, tmp_path, inner, key):
    server, options = keeping(swarm, tmp_path), {"kind": DiLoCo, "local_steps": 2, "inner": inner, "model": normed_mlp}
    train(veterans := pair(swarm, server, **options), 2)
    wait_until_kept(server, 1)
    train(veterans, 10, first=2)
    leave(*veterans)

    sync(stranger := learner(swarm, server, 7, **options))

    for weight in stranger.model.parameters():
        assert_same(stranger.inner.state[weight][key], weight.detach())


def test_under_diloco_a_learning_rate_that_is_set_by_hand_stays(swarm, tmp_path):
    train(veterans := pair(swarm, server := keeping(swarm, tmp_path), **KINDS["diloco"]), 2)
    leave(*veterans)
    stranger = learner(swarm, server, 7, **KINDS["diloco"])
    stranger.optimizer.param_groups[0]["lr"] = 1e-4

    sync(stranger)

    assert (stranger.optimizer.swarm_step, stranger.lr) == (2, 1e-4)


class Late(nn.Module):
    """From its fourth batch on it keeps a mean of its inputs, or a frozen copy of its weight."""

    def __init__(self, seed, keeps):
        super().__init__()
        self.layers, self.batches, self.keeps = mlp(seed), 0, keeps
        self.copy = nn.Parameter(torch.zeros_like(self.layers[0].weight), requires_grad=False)
        self.register_buffer("mean", None)

    def forward(self, inputs):
        self.batches += 1
        if self.batches >= 4 and self.keeps == "mean":
            self.mean = inputs.mean(dim=0)
        elif self.batches >= 4:
            self.copy.copy_(self.layers[0].weight.detach())
        return self.layers(inputs)


@pytest.mark.parametrize("keeps", ["mean", "copy"])
def test_it_follows_a_tensor_that_joins_the_replica_after_its_first_snapshot(swarm, tmp_path, keeps):
    server = keeping(swarm, tmp_path)
    options = {"model": functools.partial(Late, keeps=keeps), "trainer": {"min_trainers": 1}}
    veteran = learner(swarm, server, **options)
    for step in range(6):
        train([veteran], 1, first=step)
        wait_until_kept(server, step + 1)
    wait_until(lambda: contents_of(server).chain[0].history.step >= 4, "the keeper has a new snapshot")
    leave(veteran)

    sync(stranger := learner(swarm, server, 7, **options))

    assert_same(stranger.model.state_dict(), veteran.model.state_dict())


def test_a_keeper_that_comes_late_or_was_away_catches_up(swarm, tmp_path):
    hub = swarm.server(name="hub")
    veterans = pair(swarm, hub, inner=sgd, model=normed)
    for first in 0, 3:
        train(veterans, 3, first=first)
        server = keeping(swarm, tmp_path, join=hub.address)
        wait_until_kept(server, first + 3)
        server.close()

    assert contents_of(server).head.id.hex() == veterans[0].shared["history"]["id"]


def test_one_keeper_fills_another_when_no_trainer_is_left(swarm, tmp_path):
    first = keeping(swarm, tmp_path / "first")
    train(veterans := pair(swarm, first), 4)
    expected = veterans[0].shared
    leave(*veterans)
    second = keeping(swarm, tmp_path / "second", join=first.address)
    wait_until_kept(second, 4)
    first.close()

    sync(stranger := learner(swarm, second, 7))

    assert_same(stranger.shared["weights"], expected["weights"])


def test_a_newcomer_costs_the_volunteers_no_upload(swarm, tmp_path, uploads):
    server = keeping(swarm, tmp_path)
    train(veterans := pair(swarm, server), 1)
    wait_until_kept(server, 1)
    train(veterans, 3, first=1)
    uploads.clear()

    sync(newcomer := learner(swarm, server, 7))

    assert (newcomer.optimizer.swarm_step, uploads) == (4, [])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere threads have no priority of their own")
def test_only_the_fold_runs_at_a_lower_priority(swarm, tmp_path, monkeypatch):
    niceness, fold, usual = [], chores.fold, os.nice(0)
    monkeypatch.setattr(chores, "fold", lambda *arguments: niceness.append(os.nice(0)) or fold(*arguments))
    train(veterans := pair(swarm, server := keeping(swarm, tmp_path)), 1)
    wait_until_kept(server, 1)
    train(veterans, 1, first=1)

    leave(*veterans)

    assert (wait_until(lambda: niceness), os.nice(0)) == ([min(usual + 10, 19)], usual)
