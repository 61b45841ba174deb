"""What the table's medians cannot show. Each study prints its own few lines."""

import statistics

from benchmarks.rounds.fleet import fleet_for
from benchmarks.rounds.rows import Row
from benchmarks.rounds.systems import OURS


def changing_link() -> None:
    print("3.2M values at 100 Mbit/s, while the last link slows down and recovers. A line a round:")
    with fleet_for(OURS, Row("changing", "", values=3_200_000, links=(100,) * 4)) as fleet:
        for mbit, rounds in (100, 30), (20, 8), (100, 12):
            fleet.hosts[-1].shape(mbit)
            for _ in range(rounds):
                seconds, peers = fleet.round(), fleet.ask("peers")[0]
                shares = " ".join(f"{peer['share']:4.0%}" for peer in peers)
                speeds = " ".join(f"{peer['measured_mbps'] or 0:3.0f}{' *'[peer['saturated']]}" for peer in peers)
                print(f"  {mbit:3} Mbit/s  {seconds:5.2f} s  shares {shares}  measured {speeds}")


def overlap() -> None:
    """Two trainers, so that each has a core of its own on a machine with two."""
    for mbit in 100, 1000:
        with fleet_for(OURS, Row("overlap", "", values=9_500_000, links=(mbit,) * 2)) as fleet:
            blocking = statistics.median(fleet.round() for _ in range(5))
            found = [one for _ in range(5) for one in fleet.ask("overlap")]
        seconds = statistics.median(one.round_seconds for one in found)
        lost = statistics.median(one.round_seconds - one.compute_seconds for one in found)
        print(
            f"9.5M values at {mbit} Mbit/s: `average` takes {blocking:.2f} s. With `average_async` a round takes "
            f"{seconds:.2f} s, of which training loses {lost:.2f} s."
        )


STUDIES = {"changing": changing_link, "overlap": overlap}
