"""Files that appear whole or not at all, and names that are safe to give them."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_SUFFIX = ".draft"
_READABLE_CHARACTERS = 40


def file_name_for(name: str) -> str:
    """Readable, and different for different names on any file system. It never leads out of its folder."""
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:_READABLE_CHARACTERS]
    return f"{readable or 'run'}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


@contextmanager
def writing_whole(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the path's place once it is on the disk."""
    draft = path.with_name(f".{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    draft.touch()
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """A new name outlasts a power cut only after this. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
