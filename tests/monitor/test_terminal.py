import io
import re

import pytest
from rich.console import Console

from averager import text
from averager.monitor.overview import overview_of
from averager.monitor.report import read_status
from averager.monitor.terminal import render
from averager.wire import pb
from tests.monitor.samples import (
    ODD_NAME_SHOWN,
    add_keeper,
    busy_status,
    kept_status,
    learning_status,
    odd_status,
    steered,
)


def shown(status, width=1000):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(render(overview_of(read_status(status))))
    return console.file.getvalue()


def lines_shown(status):
    return [re.sub(r"\s\s+", " | ", line.strip()) for line in shown(status).splitlines() if line]


def answers(status):
    return {answer.topic: answer for answer in overview_of(read_status(status)).runs["gpt"].answers}


def test_it_answers_four_questions_and_then_says_who_gave_what_who_leads_and_what_went_wrong():
    assert lines_shown(learning_status()) == [
        "2 peers and 2 trainers, led by hub in term 3",
        "Run gpt",
        "Learning | loss 2.25 | It was 5.5 at step 8.",
        "Moving | step 1,200 | 512 samples a second, last step 2 s ago.",
        "Held up by | 'slow' | Others have lately waited 28 s for it.",
        "On disk | step 1,199 | On 'hub', in 900 MB, 1 step behind.",
        "Also logged: accuracy 0.5",
        "Trainers: 2 (needs 2), 41 rounds under this leader, the last in 250 ms",
        "Trainer | Step | Samples/s | Waiting | Awaited | Dtype | Codec | Sent | Of fp32",
        "fast | 1,200 | 512 | 75% | 0 s | bfloat16 | int8 | 3 MB | 25%",
        "slow | - | 0 | - | 28 s | - | - | 0 B | -",
        "'fast' on key 'loss': waiting for 'slow'",
        "Credits: samples, self-reported",
        "Name | Samples | Part",
        "fast | 60,000 | 62%",
        "ada | 24,000 | 25%",
        "slow | 12,000 | 12%",
        "Keepers: none stuck",
        "Keeper | Run | Saved | Behind | Disk | Restorable steps",
        "hub | gpt | 1,199 | 1 | 900 MB | 1100 to 1199",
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

    assert lines[1] == "The keeper of run 'gpt' on 'laptop' is stuck: the disk is full"
    assert lines[15:22] == [
        'Held up by | no trainers | Join with Averager("vit", join="127.0.0.1:7700")',
        "On disk | step 12 | On 'hub', in 5 kB.",
        "Keepers: 1 of 3 stuck",
        "Keeper | Run | Saved | Behind | Disk | Restorable steps",
        "hub | gpt | 1,199 | 1 | 900 MB | 64, 1100 to 1199",
        "laptop (stuck) | gpt | 1,000 | 200 | 300 MB | 990 to 1000",
        "hub | vit | 12 | 0 | 5 kB | 1 to 12",
    ]


def test_an_empty_keeper_on_a_peer_that_no_roster_names_is_shown():
    status = pb.Status()
    add_keeper(status, "some-id", "gpt", at_head=False)

    assert lines_shown(status)[5:9] == [
        "On disk | nothing yet | On 'some-id', in 0 B.",
        "Keepers: none stuck",
        "Keeper | Run | Saved | Behind | Disk | Restorable steps",
        "some-id | gpt | - | 0 | 0 B | -",
    ]


def test_only_the_trainer_that_causes_most_waiting_is_marked():
    def marks(*awaited_seconds):
        status = busy_status()
        for line, seconds in zip(status.trainers, awaited_seconds, strict=True):
            line.awaited_seconds = seconds
        return [row[4].alarming for row in overview_of(read_status(status)).runs["gpt"].sections[0].rows]

    assert marks(2, 28) == [False, True]
    assert marks(20, 28) == [False, False]
    assert marks(0, 0.1) == [False, False]


def test_nobody_holds_up_trainers_that_compute_while_they_wait():
    (status := learning_status()).trainers[0].trainer.activity.waiting_share = 0.03
    assert answers(status)["Held up by"].text == "nobody"

    status.runs[0].is_overdue = True
    assert answers(status)["Held up by"].text == "'slow'"


def test_a_loss_that_climbs_is_alarming_and_a_single_spike_is_not():
    means = (status := learning_status()).runs[0].chronicle.curves[1].means
    means[-1] = 5
    assert not answers(status)["Learning"].alarming

    means[-20:] = [4] * 20
    assert answers(status)["Learning"].alarming
    assert answers(status)["Learning"].detail.startswith("Up from 2.26")


def test_a_run_that_its_organiser_holds_is_not_called_stalled():
    (status := learning_status()).runs[0].is_overdue = True
    assert (answers(status)["Moving"].text, answers(status)["Moving"].alarming) == ("stalled at step 1,200", True)

    shown = answers(steered(status, state=pb.RUN_STATE_PAUSED, lr_scale=0.5))
    assert (shown["Moving"].text, shown["Moving"].alarming) == ("paused at step 1,200", False)
    assert shown["Moving"].detail == "0 samples a second, last step 2 s ago, learning rate × 0.5."
    assert shown["Held up by"].text == "its organiser"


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


@pytest.mark.parametrize("name", ["Zürich 東京 🚀", "علی\u200cرضا", "山田\u3000太郎", "👩\u200d💻", "Jean\u00a0Luc"])
def test_names_in_any_script_are_left_alone(name):
    status = learning_status()
    status.trainers[1].trainer.name = status.roster.peers[1].name = name

    assert "\\" not in shown(status)
    assert shown(status).count(name) == 5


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
