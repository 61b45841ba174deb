"""What became of each call, and the guarantees that all of them must keep together."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Outcome:
    name: str
    key: str
    started_at: float  # On the monotonic clock, which all processes of a machine share.
    ended_at: float = 0.0
    error: str = ""
    flaw: str = ""  # A broken guarantee that the trainer could see by itself.
    round: str = ""
    trainers: list[str] = field(default_factory=list)
    contributions: list[str] = field(default_factory=list)  # As read from the mean.
    digest: str = ""
    attempts: int = 0
    missed: int = 0

    @property
    def seconds(self) -> float:
        return self.ended_at - self.started_at


class Journal:
    """A trainer's outcomes, in a file so that they outlast a kill and can be read during a freeze."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def append(self, outcome: Outcome) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(asdict(outcome)) + "\n")

    def read(self) -> list[Outcome]:
        *whole_lines, _ = self._path.read_text().split("\n")
        return [Outcome(**json.loads(line)) for line in whole_lines]


def violations(outcomes: Sequence[Outcome], was_cut_off: Callable[[Outcome], bool] = lambda _: False) -> list[str]:
    """Wrong means, rounds that differ between trainers, and contributions that counted twice.

    A peer that is cut off may commit an attempt that the others start again, since no majority is needed. So its
    rounds have to agree only with its own.
    """
    flaws = [f"{call.name}, round {call.round or 'none'}: {call.flaw}" for call in outcomes if call.flaw]
    histories = [[call for call in outcomes if not was_cut_off(call)]]
    histories += [[call for call in outcomes if call.name == name] for name in {call.name for call in outcomes}]
    return [*flaws, *_differing(outcomes), *sorted({found for calls in histories for found in _counted_twice(calls)})]


def _differing(outcomes: Iterable[Outcome]) -> list[str]:
    versions = defaultdict(set)
    for call in outcomes:
        versions[call.key, call.round].add((call.digest, *call.trainers))
    return [f"round {name} differs: {sorted(seen)}" for (_, name), seen in versions.items() if len(seen) > 1]


def _counted_twice(outcomes: Iterable[Outcome]) -> list[str]:
    rounds = defaultdict(set)
    for call in outcomes:
        for contribution in call.contributions:
            rounds[contribution].add(call.round)
    return [
        f"{contribution} counted in rounds {sorted(seen)}" for contribution, seen in rounds.items() if len(seen) > 1
    ]
