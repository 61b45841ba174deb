"""A step's note: the hyper-parameters that all apply, and now and then sketches of the weights. Compressed JSON."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from averager.errors import ProtocolError

DRIFT = 1e-5  # of the weights' norm: about a hundred roundings
_MOST_CANDIDATES = 16
_LONGEST_NOTE = 4 * 2**20


def write_note(note: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(note).encode())


def read_note(data: bytes) -> dict[str, Any]:
    try:
        note: dict[str, Any] = json.loads(zlib.decompressobj().decompress(data, _LONGEST_NOTE))
        match note:
            case {"settings": dict(), "counters": dict()}:
                return note
    except (zlib.error, ValueError, RecursionError) as error:
        raise ProtocolError(f"A step's hyper-parameters cannot be read: {error}.") from None
    raise ProtocolError("A step's hyper-parameters are missing.")


def choose_note(notes: Sequence[bytes], *, by_vote: bool) -> bytes:
    """The first that is sound, and whose sketch most trainers bear out. With `by_vote`, its settings as well.

    Else one trainer's NaN learning rate, or its damaged weights, would become everyone's.
    """
    sound = {data: note for data in dict.fromkeys(notes) if (note := _if_sound(data))}
    votes = Counter(data for data in notes if data in sound)

    def is_borne_out(note: dict[str, Any]) -> bool:
        return 2 * sum(count for data, count in votes.items() if _agree(note, sound[data], by_vote)) > votes.total()

    candidates = list(sound)[:_MOST_CANDIDATES]
    return next((data for data in candidates if is_borne_out(sound[data])), candidates[0] if sound else notes[0])


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Estimates the norm of the difference between two sketched sets of weights, relative to their own."""
    gap = math.dist(one[1:], other[1:]) / math.sqrt(len(one) - 1)
    return gap and gap / max(one[0], other[0], 1e-30)


def _if_sound(data: bytes) -> dict[str, Any] | None:
    try:
        note = read_note(data)
        settings = note["settings"]
        rates = [group.get("lr") or 0.0 for group in settings.get("groups", [settings])]
        if "sketch" in note:
            distance(note["sketch"], note["frozen"])  # only to see that they are well-formed
        return note if settings and math.isfinite(sum(rates)) and not holds_nan(settings) else None
    except (ProtocolError, RecursionError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None


def _agree(one: dict[str, Any], other: dict[str, Any], in_settings: bool) -> bool:
    ours, theirs = one.get("sketch", ()), other.get("sketch", ())
    is_near = len(ours) == len(theirs) and (not ours or distance(ours, theirs) <= DRIFT)
    return is_near and not (in_settings and one["settings"] != other["settings"])


def holds_nan(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return any(map(holds_nan, tree.values() if isinstance(tree, dict) else tree))
    differs = tree != tree  # of a tensor, value by value
    return bool(differs if isinstance(differs, bool) else differs.any())
