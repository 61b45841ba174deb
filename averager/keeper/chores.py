"""Folding a store, and obeying a directive. Like fetching, they block, and run one at a time on a worker thread."""

import logging
import threading

from averager.replica.folding import Folding
from averager.replica.histories import history_as_tree
from averager.store import Damaged, Store
from averager.store.excerpts import unread_step
from averager.wire import pb

logger = logging.getLogger("averager")


class CannotFold(Exception):
    """The steps do not fit what the keeper knows of the model."""


class CannotRestore(Exception):
    """The store lacks the step of a rollback."""


def fold(store: Store, stopping: threading.Event) -> bool:
    """Adds a snapshot of the head. Returns whether its weights have drifted from the trainers'."""
    contents = store.contents  # read once, since another thread adds steps
    head, (base, *journal) = contents.head, contents.chain
    try:
        folding = Folding(base.read()[0]["snapshot"])
        for record in journal:
            if stopping.is_set():
                return False
            folding.apply(unread_step(record))
        snapshot = folding.snapshot() | {"history": history_as_tree(head)}
    except (Damaged, OSError):
        raise
    except Exception as error:  # volunteers have chosen the shapes and hyper-parameters, and torch may refuse any
        raise CannotFold(f"{type(error).__name__}: {error}") from error
    store.add_snapshot([{"snapshot": snapshot}], head, base.lineage, is_foldable=True)
    return folding.has_drifted


def obey(store: Store, directive: pb.Directive) -> None:
    """For a directive of a later era than the head's. If it is cut short, doing it again completes it."""
    contents, era, target = store.contents, directive.era, pb.History()
    if directive.HasField("rollback_step") and contents.head.origin not in directive.ended_origins:
        if (record := contents.held(directive.rollback_id)) is None:
            raise CannotRestore(f"it does not hold step {directive.rollback_step}")
        contents.verify_up_to(record)
        target = record.history

    def is_given_up(history: pb.History) -> bool:
        is_later = history.samples >= target.samples or history.era > target.era
        return history.era < era and is_later and history.id != target.id

    if folder := store.abandon(is_given_up, era):
        went = f"rolled back to step {target.step}" if target.step else "reset"
        logger.warning(
            "Run %r was %s. What it had at step %d is in %s.", directive.run, went, contents.head.step, folder
        )
