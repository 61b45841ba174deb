"""An optimizer's checkpoint: the replica, this trainer's work since the last step, and the compressor's state."""

from collections.abc import Mapping
from typing import Any

from averager.compression.compressors.base import shapes_of
from averager.errors import ConfigError, MismatchError
from averager.replica.documents import plain_copy
from averager.replica.replica import Tree
from averager.wire.history import origin_of, revised
from averager_client._optim.state.names import with_plain_names
from averager_client._optim.work import Work
from averager_client._rounds.checkpoint import load_states, reading, require_format, save_states
from averager_client._rounds.context import OPTIMIZER_KEY
from averager_client._rounds.keys import KeyState

FORMAT = "averager.optimizer"
VERSION = 1


def save(kind: str, work: Work, key: KeyState, rank: int, *, is_evaluating: bool) -> Tree:
    with work.changed:
        return {
            "format": FORMAT,
            "version": VERSION,
            "kind": kind,
            "is_evaluating": is_evaluating,
            "shared": work.replica.snapshot(),
            "own": work.save(),
            "compressor": save_states(rank, {OPTIMIZER_KEY: key}),
        }


def of_other_rank(kind: str, rank: int) -> Tree:
    """What stands for the checkpoint on all ranks but the first. Frameworks ask each for one, and load it again."""
    return {"format": FORMAT, "version": VERSION, "kind": kind, "rank": rank}


def from_snapshot(snapshot: Tree, kind: str, rank: int) -> Tree:
    """The checkpoint of a trainer that has this replica, and no work of its own."""
    own = {"samples": 0, "used": [], "buffers": {}, "tensors": {}}
    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "shared": snapshot,
        "own": own,
        "compressor": save_states(rank, {}),
    }


class Checkpoint:
    """Making one and `check` raise for anything that would stop `load_into` halfway."""

    def __init__(self, state_dict: Mapping[str, Any], kind: str, rank: int) -> None:
        state = with_plain_names(require_format(state_dict, FORMAT, VERSION, kind))
        if "rank" in state:
            raise ConfigError(f"The state was saved on rank {state['rank']}, and only rank 0's holds anything.")
        if state.get("kind") != kind:
            raise MismatchError(f"The state was saved by {state.get('kind')}, and this is a {kind}.")
        self.is_evaluating = bool(state.get("is_evaluating"))
        with reading():
            self._shared, own = plain_copy(state["shared"]), state["own"]
            tensors = {part: {name: t.detach() for name, t in own[part].items()} for part in ("tensors", "buffers")}
            self._own = own | tensors | {"samples": int(own["samples"]), "used": set(own["used"])}
            self.shapes = shapes_of(self._shared["weights"])
        self._compressor = load_states(state.get("compressor"), rank, in_fragments="fragments" in own).get(
            OPTIMIZER_KEY
        )

    def check(self, work: Work) -> None:
        with reading():
            work.replica.check(self._shared)
            work.check(self._own)

    def load_into(self, work: Work, key: KeyState) -> None:
        with work.changing():
            work.replica.restore(self._shared)
            history = work.replica.history  # without an origin it could pass for part of any kept run
            work.replica.history = revised(history, origin=origin_of(history), era=history.era)
            work.forget()
            work.load(self._own)
            key.restore(self._compressor)
