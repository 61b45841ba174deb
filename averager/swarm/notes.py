"""A step's note: the hyper-parameters that every trainer applies, as compressed JSON."""

import json
import zlib
from typing import Any

from averager.errors import ProtocolError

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


def is_sound(data: bytes) -> bool:
    """One trainer's NaN learning rate would destroy every replica."""
    try:
        return not holds_nan(read_note(data)["settings"])
    except (ProtocolError, RecursionError):
        return False


def holds_nan(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return any(map(holds_nan, tree.values() if isinstance(tree, dict) else tree))
    differs = tree != tree  # of a tensor, value by value
    return bool(differs if isinstance(differs, bool) else differs.any())
