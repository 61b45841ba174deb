import dataclasses
import json
import math
import re
from pathlib import Path

import pytest

from averager.monitor import report
from averager.monitor.report import read_status
from averager.monitor.site import Site
from averager.v1 import peer_pb2 as pb
from tests.monitor.samples import add_keeper, busy_status, kept_status, learning_status, steered

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"
NOTHING_LEARNT = {
    "state": "running",
    "stalled": False,
    "step": 0,
    "samples": 0,
    "idle_seconds": None,
    "lr_scale": 1,
    "metrics": {},
    "curves": {},
    "credits": {},
    "lost": [],
}


def test_the_public_fields_keep_their_names_and_values():
    status = read_status(busy_status()).as_dict()
    fast, slow = status["runs"]["gpt"].pop("trainers")
    hub, laptop = status.pop("peers")
    run = status["runs"].pop("gpt")

    assert status == {
        "version": 1,
        "asked": "h",
        "leader": "h",
        "term": 3,
        "runs": {},
        "ended_runs": {},
        "failures": [{"age_seconds": 300, "reason": "an older one"}, {"age_seconds": 7, "reason": "a newer one"}],
        "troubles": [],
    }
    assert run == {"min_trainers": 2, "rounds": 41, "last_round_seconds": 0.25, "keepers": [], **NOTHING_LEARNT}
    assert hub == {
        "id": "h",
        "name": "hub",
        "invite": None,
        "address": "127.0.0.1:7700",
        "standalone": True,
        "outbound_only": False,
        "unreachable_reason": None,
        "declared_mbps": None,
        "measured_mbps": 800,
        "saturated": True,
        "share": 1,
    }
    assert fast == {
        "name": "fast",
        "invite": None,
        "peer": "h",
        "paused": False,
        "waiting": {"loss": "waiting for 'slow'"},
        "dtypes": ["bfloat16"],
        "compression": "int8",
        "step": 1200,
        "rounds": 40,
        "samples_per_second": 512,
        "awaited_seconds": 0,
        "recently_awaited_seconds": 0,
        "clipped": False,
        "clipped_rounds": 0,
        "bytes_sent": 3_000_000,
        "encoded_bytes": 2_000_000,
        "fp32_bytes": 8_000_000,
        "communication_seconds": 30,
        "compute_seconds": 10,
        "waiting_share": 0.75,
    }
    assert (laptop["address"], laptop["outbound_only"], laptop["declared_mbps"]) == (None, True, 20)
    assert (slow["step"], slow["compression"], slow["awaited_seconds"]) == (None, None, 28)


def test_the_public_fields_of_a_keeper_keep_their_names_and_values():
    sound, stuck = read_status(kept_status()).as_dict()["runs"]["gpt"]["keepers"]

    assert sound == {
        "peer": "h",
        "step": 1200,
        "saved_step": 1199,
        "at_head": True,
        "restorable": [{"first": 64, "last": 64}, {"first": 1100, "last": 1199}],
        "disk_bytes": 900_000_000,
        "trouble": None,
    }
    assert (stuck["at_head"], stuck["trouble"]) == (False, "the disk is full")


def test_a_run_with_only_a_keeper_is_listed():
    run = read_status(kept_status()).as_dict()["runs"]["vit"]

    assert [keeper["saved_step"] for keeper in run.pop("keepers")] == [12]
    assert run == {"min_trainers": 0, "rounds": 0, "last_round_seconds": None, "trainers": [], **NOTHING_LEARNT}


def test_a_keeper_that_misses_steps_is_behind_the_trainers():
    status = busy_status()
    add_keeper(status, "h", "gpt", [(1, 1000)], at_head=False)
    run = read_status(status).runs["gpt"]

    assert (run.kept_step, run.steps_behind(run.keepers[0])) == (1000, 200)


def test_after_a_rollback_the_steps_beyond_the_head_do_not_count():
    status = busy_status()
    add_keeper(status, "h", "gpt", [(1, 64)])
    add_keeper(status, "l", "gpt", [(1, 1200)], at_head=False)
    run = read_status(status).runs["gpt"]

    assert (run.kept_step, [run.steps_behind(keeper) for keeper in run.keepers]) == (64, [0, 0])


def test_a_peer_without_a_leader_reports_its_own_trainers():
    status = pb.Status(troubles=["nobody answers"])
    status.trainers.add(trainer={"run": "gpt", "name": "alone", "min_trainers": 3})

    plain = read_status(status).as_dict()

    assert (plain["leader"], plain["term"], plain["troubles"]) == (None, None, ["nobody answers"])
    assert plain["runs"]["gpt"]["min_trainers"] == 3
    assert plain["runs"]["gpt"]["last_round_seconds"] is None


@pytest.mark.parametrize("number", [math.nan, math.inf, -1.0, 1.7e308])
def test_nonsense_from_one_trainer_leaves_valid_json(number):
    status = busy_status()
    activity = status.trainers[0].trainer.activity
    activity.samples_per_second = number
    activity.source_dtypes.append(99)

    trainer = json.loads(json.dumps(read_status(status).as_dict(), allow_nan=False))["runs"]["gpt"]["trainers"][0]

    assert trainer["samples_per_second"] == 0
    assert trainer["dtypes"] == ["bfloat16", "unknown"]


def test_nonsense_from_the_leader_leaves_valid_json_and_a_page():
    status = steered(learning_status(), lr_scale=math.nan)
    status.roster.directives.add(directive=b"\xff")
    chronicle = status.runs[0].chronicle
    chronicle.metrics[1].mean = chronicle.curves[1].means[0] = status.runs[0].idle_seconds = math.nan
    chronicle.curves.add(name="uneven", steps=[1, 2], means=[1])

    run = json.loads(json.dumps(read_status(status).as_dict(), allow_nan=False))["runs"]["gpt"]
    (site := Site()).show(read_status(status), 0)

    assert (run["lr_scale"], run["metrics"], run["curves"]["loss"]["steps"][0]) == (1, {"accuracy": 0.5}, 16)
    assert b"NaN" not in site.routes["/dashboard.json"]().body


@pytest.mark.parametrize("record", [value for value in vars(report).values() if dataclasses.is_dataclass(value)])
def test_every_field_is_in_the_manual(record):
    documented = set(re.findall(r"`(\w+)`", MANUAL.read_text(encoding="utf-8")))
    assert {field.name for field in dataclasses.fields(record)} <= documented
