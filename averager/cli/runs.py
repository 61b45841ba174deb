"""Finding one run in a swarm's status."""

from typing import NamedTuple

from averager.errors import PeerError
from averager.text import list_names, quoted, suggest
from averager.wire import pb


class Members(NamedTuple):
    keepers: list[pb.KeeperStatus]
    trainers: list[pb.TrainerStatus]

    @property
    def histories(self) -> list[pb.History]:
        """The furthest last."""
        histories = [line.keeper.history for line in self.keepers]
        histories += [line.trainer.training.history for line in self.trainers]
        return sorted(histories, key=lambda history: history.samples)


def members_of(status: pb.Status, run: str) -> Members:
    keepers = [line for line in status.keepers if line.keeper.run == run]
    return Members(keepers, [line for line in status.trainers if line.trainer.run == run])


def require_leader(status: pb.Status) -> None:
    if not status.roster.HasField("leadership"):
        raise PeerError(f"That peer has no leader just now: {'; '.join(status.troubles) or 'it is looking for one'}.")


def require_run(status: pb.Status, run: str) -> None:
    require_leader(status)
    runs = sorted({*(line.keeper.run for line in status.keepers), *(line.trainer.run for line in status.trainers)})
    if run not in runs:
        others = f" Its runs are {list_names(runs)}.{suggest(run, runs)}" if runs else ""
        raise PeerError(f"The swarm has no keeper and no trainer of run {quoted(run)}.{others}")
