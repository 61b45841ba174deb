"""Tells a trainer whenever steps are lost, its own or its run's, and first has its own saved."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from averager.replica.histories import history_from_tree, may_be_part_of
from averager.replica.replica import Replica
from averager.wire import pb

logger = logging.getLogger("averager")

Rescue = Callable[[], str]  # saves the replica apart from later checkpoints, and says where, if it has a folder


class Losses:
    def __init__(self, run: str, replica: Replica, rescue: Rescue) -> None:
        self._run, self._replica, self._rescue = run, replica, rescue
        self._head_step = 0  # as the leader last said. A keeper's snapshot may be older.
        self._told_id, self._is_outvoted = b"", False

    def on_status(self, status: pb.HeadStatus) -> None:
        self._head_step, self._is_outvoted = status.head.step, status.is_outvoted
        self.on_furthest(status.furthest, status.head if status.donors else self._replica.history)

    def on_furthest(self, furthest: pb.History, head: pb.History) -> None:
        if furthest.id not in (b"", self._told_id) and not self._replica.is_disowned:
            self._told_id = furthest.id
            logger.warning(
                "Run %r had come to step %d, but all who had that have left, so it goes on from step %d. To keep a run "
                "while its trainers come and go, start a server with `averager serve --keep`.",
                *(self._run, furthest.step, head.step),
            )

    def before_adopting(self, snapshot: Mapping[str, Any]) -> None:
        own, other = self._replica.history, history_from_tree(snapshot["history"])
        head_step = max(other.step, self._head_step)
        if not own.step and (self._is_outvoted or not other.step):
            logger.warning(
                "Run %r, at step %d, starts from other weights than this trainer's, at step 0, which are replaced. At "
                "the start the weights that most trainers hold win, and on a tie the first trainer's.",
                *(self._run, head_step),
            )
        elif self._is_lost(own, other, snapshot):
            fate = self._rescue() or "With a checkpoint_dir they would have been saved."
            logger.warning(
                "This trainer's weights, at step %d, are replaced by those of run %r, at step %d, which lack some of "
                "their steps. %s",
                *(own.step, self._run, head_step, fate),
            )
        if snapshot.get("drifted"):
            logger.warning(
                "The keeper's weights of run %r differ from those that its trainers had: their hardware rounds "
                "differently, or their script changes weights between steps.",
                self._run,
            )

    def _is_lost(self, own: pb.History, other: pb.History, snapshot: Mapping[str, Any]) -> bool:
        if self._replica.is_disowned:  # its id is made up
            return bool(own.origin and other.origin) and own.origin != other.origin
        return not may_be_part_of(own, snapshot)
