from averager.monitor.report import read_status
from averager.monitor.trends import KEPT_SECONDS, Trends
from tests.monitor.samples import busy_status, kept_status


def test_a_round_is_plotted_once_and_a_departure_shows():
    trends, status = Trends(), busy_status()
    trends.record(read_status(status), 100)
    trends.record(read_status(status), 102)
    status.runs[0].rounds += 1
    status.runs[0].last_round_seconds = 0.5
    del status.trainers[0]
    trends.record(read_status(status), 104)

    plots = {name: {series.name: series.points for series in plot} for name, plot in trends.plots().items()}

    assert plots == {
        "round_seconds": {"gpt": [(4, 0.25), (0, 0.5)]},
        "samples_per_second": {"gpt": [(4, 512), (2, 512), (0, 0)]},
        "members": {"trainers": [(4, 2), (2, 2), (0, 1)], "peers": [(4, 2), (2, 2), (0, 2)]},
    }


def test_old_samples_are_forgotten():
    trends = Trends()
    for now in (0, 10, KEPT_SECONDS + 5):
        trends.record(read_status(busy_status()), now)

    assert [age for age, _ in trends.plots()["members"][0].points] == [KEPT_SECONDS - 5, 0]


def test_of_many_runs_the_latest_are_plotted():
    trends, status = Trends(), busy_status()
    del status.trainers[1]
    for now, run in enumerate("abcdefgh"):
        status.trainers[0].trainer.run = run
        trends.record(read_status(status), now)

    assert [series.name for series in trends.plots()["samples_per_second"]] == list("cdefgh")


def test_a_run_that_is_only_kept_is_not_plotted():
    trends = Trends()
    trends.record(read_status(kept_status()), 0)

    assert [series.name for series in trends.plots()["samples_per_second"]] == ["gpt"]
