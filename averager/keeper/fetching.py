"""The chore of bringing a store to the run's head, from a donor's answer."""

import functools
import logging

from averager.errors import ProtocolError
from averager.replica.answers import checking, read_answer
from averager.replica.documents import Reader
from averager.replica.folding import is_foldable
from averager.replica.histories import history_as_tree, history_from_tree, may_be_part_of
from averager.replica.local_state import drop_local_state
from averager.replica.replica import Tree, require_no_nan
from averager.replica.steps import CommittedStep
from averager.store import Contents, Store
from averager.wire import pb
from averager.wire.history import rank_of, revised

logger = logging.getLogger("averager")


def fetch(store: Store, reader: Reader, status: pb.HeadStatus) -> None:
    """Takes in a donor's answer, until it meets the steps that the keeper has received itself."""
    before, head, is_continued = store.contents, status.head, True
    try:
        for document in read_answer(reader, functools.partial(_preview, status)):
            if "snapshot" in document:
                with checking():
                    is_continued = may_be_part_of(before.head, document["snapshot"])
                _adopt(store, document.pop("snapshot"), status)
            else:
                with checking():
                    step = CommittedStep.from_tree(document["step"])
                store.add_step(step, is_fetched=True)
            if _has_reached(store.contents, head) and not store.contents.has_gap:
                break
    finally:  # an answer that breaks off may have replaced the head too
        if not is_continued and before.head.era == head.era and store.contents.steps_after(before.head.id) is None:
            _abandon_fork(store, before)
    if not _has_reached(store.contents, head):
        raise ProtocolError("it has not reached the head itself")
    store.enter_era(head.era)


def _preview(status: pb.HeadStatus, snapshot: Tree) -> None:
    if snapshot.get("lineage") not in (None, status.lineage.hex()):  # the first release states none
        raise ProtocolError("its buffers get new shapes only with the next step")
    drop_local_state(snapshot)


def _adopt(store: Store, snapshot: Tree, status: pb.HeadStatus) -> None:
    with checking():
        require_no_nan(snapshot, snapshot["buffers"])
        stated, head, can_fold = history_from_tree(snapshot["history"]), status.head, is_foldable(snapshot)
    if not stated.step or stated.origin not in (b"", head.origin):
        raise ProtocolError("its snapshot is of another history than the head")
    history = stated if stated.origin else revised(stated, origin=head.origin, era=head.era)
    snapshot["history"], before = history_as_tree(history), store.contents.head
    store.add_snapshot([{"snapshot": snapshot}], history, status.lineage, is_foldable=can_fold)
    if before.era < head.era:  # a rollback that this store could not follow
        store.abandon(
            lambda other: other.era < head.era and other.id != history.id and rank_of(other) >= rank_of(history)
        )


def _has_reached(contents: Contents, head: pb.History) -> bool:
    return contents.head.id == head.id or rank_of(contents.head) > rank_of(head)


def _abandon_fork(store: Store, before: Contents) -> None:
    """The budget would soon delete it."""
    after = store.contents
    forked = {record.history.id for record in before.records} - {record.history.id for record in after.chain}
    folder = store.abandon(lambda history: history.id in forked)
    logger.warning(
        "The run has forked. Its head, at step %d, replaces this keeper's step %d, which is now in %s.",
        *(after.head.step, before.head.step, folder),
    )
