"""A history as a snapshot states it, and telling whether one history is part of another.

An *ancestry* is the start of each of a history's latest ids, in hex, with the newest last.
"""

from collections.abc import Mapping
from typing import Any

from averager.wire import pb
from averager.wire.checks import check_history

_DIGITS = 8  # of each id
_STEPS_REMEMBERED = 32_768


def history_as_tree(history: pb.History) -> dict[str, Any]:
    counts = {"samples": history.samples, "step": history.step, "era": history.era}
    return counts | {"id": history.id.hex(), "origin": history.origin.hex()}


def history_from_tree(tree: Mapping[str, Any]) -> pb.History:
    """The first release states no origin and no era."""
    history = pb.History(samples=tree["samples"], step=tree["step"], era=tree.get("era", 0))
    history.id, history.origin = bytes.fromhex(tree["id"]), bytes.fromhex(tree.get("origin", ""))
    check_history(history)
    return history


def ancestry_of(snapshot: Mapping[str, Any]) -> str:
    return bytes.fromhex(snapshot.get("ancestry", "")).hex()[-_DIGITS * _STEPS_REMEMBERED :]


def extended(ancestry: str, history: pb.History) -> str:
    return (ancestry + history.id.hex()[:_DIGITS])[-_DIGITS * _STEPS_REMEMBERED :]


def may_be_part_of(own: pb.History, snapshot: Mapping[str, Any]) -> bool:
    """False if the snapshot is known to lack some of these steps."""
    other, ancestry = history_from_tree(snapshot["history"]), ancestry_of(snapshot)
    if own.step >= other.step:
        return own.id == other.id or not own.step
    if own.step and (place := len(ancestry) - _DIGITS * (other.step - own.step + 1)) >= 0:
        return ancestry.startswith(own.id.hex()[:_DIGITS], place)
    return not (own.origin and other.origin and own.origin != other.origin)
