"""Curves, credits and the data's order, through a night with nobody online."""

import itertools
import json
import shutil

import pytest

from averager.cli.run_commands import go_back
from averager_client import ConfigError, SwarmSampler
from tests.client.optim.learners import BATCH
from tests.keeper.scenes import RUN, address_of, keeping, learner, leave, wait_until_kept, warnings_in
from tests.security.test_invites import invite
from tests.support import SECRET

VERSION_1 = {
    "history": {"samples": "24", "step": "3"},
    "metrics": [{"name": "loss", "mean": 7.0, "samples": 8.0}],
    "curves": [{"name": "loss", "width": "1", "steps": ["1", "3"], "means": [9.0, 7.0], "counts": ["1", "1"]}],
    "credits": {"grace": "24"},
    "cursors": [{"length": "1000", "position": "62", "seed": "5"}],
    "usual_seconds": 2.5,
}


def volunteer(swarm, server, name="ada"):
    own = learner(swarm, server, trainer={"secret": invite(name), "min_trainers": 1})
    own.optimizer.sync()
    return own


def log_steps(own, server, *losses):
    for loss in losses:
        own.optimizer.log(loss=loss)
        own.push(1.0)
        wait_until_kept(server, own.optimizer.swarm_step)


def run_of(own):
    return own.averager.status()["runs"][RUN]


@pytest.fixture
def evening(swarm, tmp_path):
    """The chronicle's file, after three steps and a clean end."""
    server = keeping(swarm, tmp_path, secret=SECRET)
    log_steps(ada := volunteer(swarm, server), server, 3, 2, 1)
    leave(ada)
    server.close()
    return next(tmp_path.glob("runs/*/chronicle-*.json"))


def test_they_go_on_in_the_morning(swarm, tmp_path, evening):
    server = keeping(swarm, tmp_path, secret=SECRET)
    ada = volunteer(swarm, server, "ada")
    assert run_of(ada)["metrics"] == ada.optimizer.metrics == {"loss": 1}
    log_steps(ada, server, 4)
    leave(ada)
    log_steps(bob := volunteer(swarm, server, "bob"), server, 5)

    assert run_of(bob)["credits"] == {"ada": 4 * BATCH, "bob": BATCH}
    assert run_of(bob)["curves"] == {"loss": {"steps": [1, 2, 3, 4, 5], "means": [3, 2, 1, 4, 5]}}


def test_steps_that_a_crash_kept_out_of_the_file_are_added_from_their_own(swarm, tmp_path, evening):
    shutil.copy(evening, stale := tmp_path / "stale")
    server = keeping(swarm, tmp_path, secret=SECRET)
    log_steps(ada := volunteer(swarm, server), server, 4, 5)
    leave(ada)
    server.close()
    stale.replace(evening)

    run = run_of(volunteer(swarm, keeping(swarm, tmp_path, secret=SECRET)))
    assert (run["credits"], run["curves"]["loss"]["means"]) == ({"ada": 5 * BATCH}, [3, 2, 1, 4, 5])


def test_version_1_of_the_file_opens(swarm, tmp_path, evening):
    chronicle = VERSION_1 | {"history": json.loads(evening.read_text())["chronicle"]["history"]}
    evening.write_text(
        json.dumps({"format": "averager.chronicle", "version": 1, "stepped_at": 0, "chronicle": chronicle})
    )

    run = run_of(volunteer(swarm, keeping(swarm, tmp_path, secret=SECRET)))
    assert (run["credits"], run["metrics"]) == ({"grace": 24}, {"loss": 7})
    assert run["curves"] == {"loss": {"steps": [1, 3], "means": [9, 7]}}
    assert run["idle_seconds"] > 1e9


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "chronicle": {"credits": 3}}'])
def test_a_damaged_file_is_set_aside_and_the_model_is_unharmed(swarm, tmp_path, evening, caplog, text):
    evening.write_text(text)

    assert volunteer(swarm, keeping(swarm, tmp_path, secret=SECRET)).optimizer.swarm_step == 3
    assert evening.with_suffix(".json.damaged").read_text() == text
    assert any(f"{evening} is damaged" in warning for warning in warnings_in(caplog))


def test_a_later_version_is_refused(swarm, tmp_path, evening):
    evening.write_text('{"version": 2}')
    with pytest.raises(ConfigError, match="version 2 of the format"):
        keeping(swarm, tmp_path, secret=SECRET)


def test_a_rollback_cuts_the_curve_and_a_reset_starts_all_anew(swarm, tmp_path):
    server = keeping(swarm, tmp_path, secret=SECRET)
    log_steps(ada := volunteer(swarm, server), server, 3, 2, 99)
    go_back(address_of(server), RUN, 2, SECRET)
    ada.optimizer.sync()
    log_steps(ada, server, 1)
    assert (run_of(ada)["curves"]["loss"]["means"], run_of(ada)["credits"]) == ([3, 2, 1], {"ada": 4 * BATCH})

    leave(ada)
    go_back(address_of(server), RUN, None, SECRET)
    log_steps(bob := volunteer(swarm, server, "bob"), server, 7)
    assert (run_of(bob)["curves"]["loss"]["means"], run_of(bob)["credits"]) == ([7], {"bob": BATCH})


def test_a_stranger_draws_nothing_in_the_morning_that_the_evening_has_learnt(swarm, tmp_path):
    drawn = []
    for name in "ada", "bob":
        server = keeping(swarm, tmp_path, secret=SECRET)
        own = learner(swarm, server, trainer={"secret": invite(name), "min_trainers": 1})
        drawn += itertools.islice(SwarmSampler(1000, own.averager), 400)
        own.optimizer.sync()
        log_steps(own, server, 1, 1)
        leave(own)
        server.close()

    assert len(set(drawn)) == 800
