"""A trainer's `checkpoint_dir`: a store, whose snapshots have the rest of the checkpoint as a second document.

Saving that fails is a warning, since the run itself is unharmed.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from averager.errors import ConfigError, MismatchError
from averager.replica.folding import is_foldable
from averager.replica.histories import history_from_tree
from averager.replica.replica import Replica, Tree
from averager.store import Damaged, Store
from averager.wire import pb
from averager.wire.history import rank_of
from averager_client._optim.state.edits import Excerpt, fingerprint
from averager_client._optim.state.parameters import Parameters

logger = logging.getLogger("averager")

_SECONDS_BETWEEN_SAVES = 60.0  # at the least
_LARGEST_SHARE_OF_TIME = 0.02  # that training spends on copying the state


class Saved(NamedTuple):
    snapshot: Tree
    rest: Tree  # of the checkpoint. A keeper saves none.


class Saver:
    """It does nothing until it is opened."""

    def __init__(
        self,
        trainable: Callable[[], Parameters],
        copy_state: Callable[[], Saved | None],
        restore: Callable[[Saved, Iterable[Tree]], None],
    ) -> None:
        """`copy_state` returns None while nothing is worth saving. `restore` also takes the steps after a snapshot."""
        self._trainable, self._copy_state, self._restore = trainable, copy_state, restore
        self.is_dormant = False  # from resuming until first use, the script may still move, cast or load its model
        self._store: Store | None = None
        self._as_resumed: object = None
        self._excerpt: Excerpt | None = None  # of the weights, as the optimizer last left them
        self._due_at = -math.inf
        self._writer: threading.Thread | None = None

    def open(self, root: Path, run: str) -> None:
        """Resumes from what the folder holds."""
        with ExitStack() as undo:
            store = Store(root, run)
            undo.callback(store.close)
            self._resume(store)
            self._store = store
            undo.pop_all()

    def resume_again_if_changed(self) -> bool:
        if not (self._store and self.is_dormant) or self._as_resumed == fingerprint(self._trainable()):
            return False
        self._resume(self._store)
        return True

    def note_loaded(self, history: pb.History) -> None:
        """Frameworks save and load the optimizer as they start, and that is no use of it."""
        self.is_dormant &= self._store is not None and history.id == self._store.contents.head.id

    def forget_replica(self) -> None:
        self._excerpt = None

    def note_step(self, replica: Replica) -> None:
        history = replica.history
        if self._store and history.step and not (self._excerpt and self._excerpt.history_id == history.id):
            self._excerpt = Excerpt(replica, self._excerpt)

    def has_other_weights(self) -> bool:
        """Whether the script has replaced or cast them since the last step."""
        return bool(self._excerpt and self._excerpt.has_changed())

    def save_if_due(self, replica: Replica) -> None:
        """It copies the state now, and writes it in the background."""
        store, history, started_at = self._store, replica.history, time.monotonic()
        if store is None:
            return
        self.note_step(replica)
        if not history.step or history.id == store.contents.head.id or started_at < self._due_at:
            return
        if not (self._writer and self._writer.is_alive()):
            saved, seconds = self._copy(store), time.monotonic() - started_at
            self._due_at = started_at + max(_SECONDS_BETWEEN_SAVES, seconds / _LARGEST_SHARE_OF_TIME)
            self._writer = threading.Thread(target=_write, args=[store, saved], name="averager-saver")
            self._writer.start()

    def save_now(self) -> None:
        if self._store:
            self._save(self._store)

    def rescue(self) -> str:
        """Saves the state, moves it out of the way of the history that is to follow, and says where to."""
        if (store := self._store) is None:
            return ""
        self._due_at, self._excerpt = -math.inf, None
        try:
            is_saved, folder = self._save(store), store.abandon(lambda _: True)
        except OSError as error:
            is_saved = False
            _warn(store, error.strerror)
        return f"They are saved in {folder}." if is_saved else "They could not be saved."

    def close(self) -> None:
        store, self._store = self._store, None
        if store is None:
            return
        with closing(store):
            self._join_writer()
            if self.has_other_weights():
                _warn(store, "the script has replaced or cast the weights since its last step")
            elif not self.is_dormant:
                self._save(store)

    def _resume(self, store: Store) -> None:
        if not store.contents.chain:
            return
        (snapshot, *steps), self.is_dormant = store.contents.chain, True
        try:
            first, *others = snapshot.read()
            saved = Saved(first["snapshot"], others[0]["checkpoint"] if others else {})
            self._restore(saved, (step.read()[0] for step in steps))
        except (Damaged, OSError) as error:
            raise ConfigError(f"Cannot resume from {store.folder}: {error}.") from None
        except MismatchError as error:
            raise MismatchError(f"Cannot resume from {store.folder}. {error} Choose another checkpoint_dir.") from None
        self._as_resumed = fingerprint(self._trainable())
        logger.info("Resumed at step %d from %s.", store.contents.head.step, store.folder)

    def _save(self, store: Store) -> bool:
        self._join_writer()
        return _write(store, self._copy(store))

    def _join_writer(self) -> None:
        if self._writer:
            self._writer.join()

    def _copy(self, store: Store) -> Saved | None:
        try:
            return self._copy_state()
        except ConfigError as error:
            _warn(store, str(error).rstrip("."))
            return None


def _write(store: Store, saved: Saved | None) -> bool:
    if saved is None:
        return False
    own, before = history_from_tree(saved.snapshot["history"]), store.contents.head
    trees = [{"snapshot": saved.snapshot}, {"checkpoint": saved.rest}]
    try:
        # The script has loaded something else. The next start would otherwise open at the old head.
        if folder := store.abandon(lambda other: other.origin != own.origin or rank_of(other) > rank_of(own)):
            logger.warning("Step %d takes the place of step %d, which is now in %s.", own.step, before.step, folder)
        store.add_snapshot(
            trees, own, bytes.fromhex(saved.snapshot["lineage"]), is_foldable=is_foldable(saved.snapshot)
        )
    except OSError as error:
        _warn(store, error.strerror)
        return False
    return True


def _warn(store: Store, cause: object) -> None:
    step = store.contents.head.step
    logger.warning("No checkpoint could be saved in %s, which stays at step %d: %s.", store.folder, step, cause)
