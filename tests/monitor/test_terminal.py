import io
import re

import pytest
from rich.console import Console

from averager import text
from averager.monitor.overview import overview_of
from averager.monitor.report import read_status
from averager.monitor.terminal import render
from averager.v1 import peer_pb2 as pb
from tests.monitor.samples import ODD_NAME_SHOWN, add_keeper, busy_status, kept_status, odd_status


def shown(status, width=1000):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(render(overview_of(read_status(status))))
    return console.file.getvalue()


def lines_shown(status):
    return [re.sub(r"\s\s+", " | ", line.strip()) for line in shown(status).splitlines() if line]


def test_the_tables_say_who_leads_who_is_slow_and_what_went_wrong():
    assert lines_shown(busy_status()) == [
        "2 peers and 2 trainers, led by hub in term 3",
        "Run gpt: 2 trainers (needs 2), 41 rounds, the last in 250 ms",
        "Trainer | Dtype | Codec | Step | Samples/s | Sent | Of fp32 | Waiting | Awaited",
        "fast | bfloat16 | int8 | 1,200 | 512 | 3 MB | 25% | 75% | 0 s",
        "slow | - | - | - | 0 | 0 B | - | - | 28 s",
        "'fast' on key 'loss': waiting for 'slow'",
        "Peers: 1 of 2 reachable",
        "Peer | Address | Trainers | Mbit/s | Share",
        "hub (leader) | 127.0.0.1:7700 | fast | 800 (saturated) | 100%",
        "laptop | none (outbound-only) | slow | 20 (declared) | 0%",
        "'laptop' is outbound-only: no answer",
        "Recent failures: the latest first",
        "Ago | Reason",
        "7 s | a newer one",
        "5 min | an older one",
    ]


def test_the_tables_say_what_is_kept_and_a_stuck_keeper_comes_first():
    lines = lines_shown(kept_status())

    assert lines[1:3] == [
        "The keeper of run 'gpt' on 'laptop' is stuck: the disk is full",
        "Run gpt: 2 trainers (needs 2), 41 rounds, the last in 250 ms, kept at step 1,199",
    ]
    assert lines[7:13] == [
        "Run vit: kept at step 12, no trainers now",
        "Keepers: 1 of 3 stuck",
        "Keeper | Run | Saved | Behind | Disk | Restorable steps",
        "hub | gpt | 1,199 | 1 | 900 MB | 64, 1100 to 1199",
        "laptop (stuck) | gpt | 1,000 | 200 | 300 MB | 990 to 1000",
        "hub | vit | 12 | 0 | 5 kB | 1 to 12",
    ]


def test_an_empty_keeper_on_a_peer_that_no_roster_names_is_shown():
    status = pb.Status()
    add_keeper(status, "some-id", "gpt", at_head=False)

    assert lines_shown(status)[1:5] == [
        "Run gpt: nothing kept yet, no trainers now",
        "Keepers: none stuck",
        "Keeper | Run | Saved | Behind | Disk | Restorable steps",
        "some-id | gpt | - | 0 | 0 B | -",
    ]


def test_only_the_trainer_that_causes_most_waiting_is_marked():
    def marks(*awaited_seconds):
        status = busy_status()
        for line, seconds in zip(status.trainers, awaited_seconds, strict=True):
            line.awaited_seconds = seconds
        return [row[-1].alarming for row in overview_of(read_status(status)).sections[0].rows]

    assert marks(2, 28) == [False, True]
    assert marks(20, 28) == [False, False]
    assert marks(0, 0.1) == [False, False]


def test_a_peer_without_a_leader_says_so_and_why():
    assert shown(pb.Status(troubles=["nobody answers"])).splitlines()[:2] == [
        "No leader just now: this is only what one peer knows",
        "nobody answers",
    ]


def test_names_stay_plain_text():
    output = shown(odd_status())

    assert f"led by {ODD_NAME_SHOWN} in term 3" in output
    assert f"is stuck: {ODD_NAME_SHOWN}" in output
    assert output.count("[red]:smile:[/nothing]") == output.count("<img") > 10
    assert all(line.isprintable() and not line.startswith("ERROR") for line in output.split("\n"))


def test_a_narrow_terminal_folds_cells_and_cuts_nothing():
    assert "…" not in shown(busy_status(), width=50)


def test_names_in_any_script_are_left_alone():
    assert text.printable("Zürich 東京 🚀") == "Zürich 東京 🚀"


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (text.size, 999_700, "1 MB"),
        (text.size, 4.2e15, "4,200 TB"),
        (text.duration, 0.0042, "4.2 ms"),
        (text.duration, 9000, "2.5 h"),
        (text.percent, 0.0042, "0.42%"),
        (text.number, 99.99, "100"),
        (text.number, 0.00001, "0"),
    ],
)
def test_numbers_are_short_and_have_no_exponent(show, value, expected):
    assert show(value) == expected
