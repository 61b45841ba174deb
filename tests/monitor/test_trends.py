from averager.monitor.report import read_status
from averager.monitor.trends import KEPT_SECONDS, Trends
from averager.wire import pb
from tests.monitor.samples import busy_status, learning_status


def test_a_round_is_plotted_once_and_a_departure_shows():
    trends, status = Trends(), busy_status()
    trends.record(read_status(status), 100)
    trends.record(read_status(status), 102)
    status.runs[0].rounds += 1
    status.runs[0].last_round_seconds = 0.5
    del status.trainers[0]
    trends.record(read_status(status), 104)

    assert trends.points("gpt", "round_seconds") == [(-4, 0.25), (0, 0.5)]
    assert trends.points("gpt", "samples_per_second") == [(-4, 512), (-2, 512), (0, 0)]
    assert trends.points("gpt", "trainers") == [(-4, 2), (-2, 2), (0, 1)]


def test_old_samples_are_forgotten():
    trends = Trends()
    for now in (0, 10, KEPT_SECONDS + 5):
        trends.record(read_status(busy_status()), now)

    assert [at for at, _ in trends.points("gpt", "trainers")] == [5 - KEPT_SECONDS, 0]


def test_a_run_that_has_gone_stays_for_a_while():
    trends, empty = Trends(), read_status(pb.Status())
    trends.record(read_status(learning_status()), 0)
    trends.record(empty, 60)
    [ended] = trends.with_gone_runs(empty).ended_runs.values()
    assert (ended.step, ended.idle_seconds, ended.trainers, ended.metrics["loss"]) == (1200, 62, [], 2.25)

    trends.record(empty, KEPT_SECONDS + 1)
    assert trends.with_gone_runs(empty).ended_runs == {}


def test_of_many_runs_that_have_gone_the_latest_stay():
    trends, status = Trends(), busy_status()
    del status.trainers[1]
    for now, run in enumerate("abcdefghi"):
        status.trainers[0].trainer.run = run
        trends.record(report := read_status(status), now)

    assert list(trends.with_gone_runs(report).ended_runs) == list("cdefgh")
