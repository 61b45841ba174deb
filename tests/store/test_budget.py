"""However long a run is, its store stays within the budget."""

from pathlib import Path

from averager.store import Contents, Record
from averager.store.budget import KEEPERS_PERIODS, surplus
from averager.wire import pb

GB = 10**9
HOUR = 3600


def record_of(step, size_bytes, *, is_snapshot):
    history = pb.History(step=step, samples=step, id=b"%d" % step)
    parent = b"" if is_snapshot else b"%d" % (step - 1)
    return Record(Path(f"{step}-{is_snapshot}"), history, parent, saved_at=step * HOUR / 6, bounds=[size_bytes])


def test_two_weeks_of_steps_keep_to_ten_snapshots_worth_and_always_reach_two_days_back():
    records, largest, oldest_hours = [], 0, []
    for step in range(1, 14 * 24 * 6):
        records.append(record_of(step, GB // 4, is_snapshot=False))
        if step % 4 == 1:
            records.append(record_of(step, GB, is_snapshot=True))
        records = [*set(records) - set(surplus(Contents(records), KEEPERS_PERIODS))]
        contents = Contents(records)
        assert contents.head.step == step
        largest = max(largest, contents.size_bytes)
        oldest_hours.append((step - contents.snapshots[0].history.step) / 6)

    assert 9 * GB <= largest <= 10 * GB
    assert 47 <= min(oldest_hours[3 * 24 * 6 :]) < max(oldest_hours) <= 73
    assert len(contents.held_steps[-1]) > 4


def test_the_steps_that_lead_to_the_head_are_never_surplus():
    records = [record_of(1, GB, is_snapshot=True), *(record_of(step, GB, is_snapshot=False) for step in range(2, 9))]

    assert surplus(Contents(records), KEEPERS_PERIODS) == []
