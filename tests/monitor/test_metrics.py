import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from averager.monitor.metrics import exposition
from averager.monitor.report import read_status
from averager.wire import pb
from tests.monitor.samples import ODD_NAME_SHOWN, busy_status, kept_status, learning_status, odd_status, steered

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"


def scrape(status):
    """Values by metric name and then label values, in the order of the labels' names."""
    families = text_string_to_metric_families(exposition(read_status(status)).decode())
    samples = [sample for family in families for sample in family.samples]
    values = {(s.name, *(s.labels[label] for label in sorted(s.labels))): s.value for s in samples}
    assert len(values) == len(samples), "a series appears twice"
    return values


def test_metrics_carry_the_status_in_base_units():
    values = scrape(busy_status())

    assert values["averager_is_leader",] == 1
    assert values["averager_last_failure_age_seconds",] == 7
    assert values["averager_peer_link_bytes_per_second", "h", "hub"] == 100e6
    assert values["averager_run_rounds_total", "gpt"] == 41
    assert values["averager_trainer_sent_bytes_total", "gpt", "fast"] == 3e6
    assert values["averager_trainer_awaited_seconds_total", "gpt", "slow"] == 28


def test_a_runs_metrics_credits_and_controls_are_there():
    values = scrape(steered(learning_status(), state=pb.RUN_STATE_PAUSED, lr_scale=0.5))

    assert values["averager_run_metric", "loss", "gpt"] == 2.25
    assert values["averager_run_credited_samples_total", "ada", "gpt"] == 24_000
    assert [values[f"averager_run_{name}", "gpt"] for name in ("step", "paused", "stopped", "lr_scale")] == [
        1200,
        1,
        0,
        0.5,
    ]


def test_a_keeper_that_is_stuck_or_behind_can_be_alerted_on():
    values = scrape(kept_status())

    def gauges(*labels):
        return {name.removeprefix("averager_keeper_"): v for (name, *own), v in values.items() if tuple(own) == labels}

    assert gauges("h", "hub", "gpt") == {"saved_step": 1199, "steps_behind": 1, "disk_bytes": 900e6, "stuck": 0}
    assert gauges("l", "laptop", "gpt") == {"saved_step": 1000, "steps_behind": 200, "disk_bytes": 300e6, "stuck": 1}
    assert gauges("h", "hub", "vit") == {"saved_step": 12, "steps_behind": 0, "disk_bytes": 5000, "stuck": 0}
    assert values["averager_run_trainers", "vit"] == 0


def test_what_is_unknown_is_left_out_and_not_zero():
    values = scrape(busy_status())

    assert ("averager_trainer_step", "gpt", "fast") in values
    assert ("averager_trainer_step", "gpt", "slow") not in values
    assert ("averager_peer_link_bytes_per_second", "l", "laptop") not in values


def test_a_peer_without_a_leader_can_be_alerted_on():
    values = scrape(pb.Status(asked="h"))
    assert values["averager_has_leader",] == values["averager_is_leader",] == 0


def test_names_stay_plain_text_in_labels():
    status = odd_status()
    status.trainers[1].trainer.name = ODD_NAME_SHOWN  # differs from the other trainer's, but prints alike

    assert ("averager_trainer_paused", ODD_NAME_SHOWN, ODD_NAME_SHOWN) in scrape(status)
    assert ("averager_keeper_stuck", "h", ODD_NAME_SHOWN, ODD_NAME_SHOWN) in scrape(status)
    assert all(line.isprintable() for line in exposition(read_status(status)).decode().split("\n"))


def test_the_manual_lists_exactly_the_metrics_that_are_served():
    documented = set(re.findall(r"`(averager_\w+)`", MANUAL.read_text(encoding="utf-8")))
    assert {name for name, *_ in scrape(learning_status())} == documented
