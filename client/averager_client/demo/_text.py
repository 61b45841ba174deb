"""The text to learn, as bytes: a model of bytes needs no tokenizer and takes any language."""

import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Self

MIN_BYTES = 1_000  # so that the held-out tenth is longer than the model's context
MAX_BYTES = 16_000_000  # more than a run gets through, and little enough to copy to each trainer


class TextError(Exception):
    """The user's file cannot be trained on."""


@dataclass(frozen=True)
class Text:
    source: str
    training: bytes
    held_out: bytes

    @classmethod
    def split(cls, source: str, content: bytes) -> Self:
        cut = len(content) * 9 // 10
        return cls(source, training=content[:cut], held_out=content[cut:])


def python_reference() -> Text:
    """The pages that `help()` shows, which ship with CPython."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    # Topics quote each other, and a paragraph that was trained on is not held out.
    distinct = dict.fromkeys(paragraphs)
    return Text.split("the Python language reference", "\n\n".join(distinct).encode())


def read_text(path: Path) -> Text:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    if (encoding := json.detect_encoding(content)) != "utf-8":  # any 8-bit encoding is learnt as it is
        content = content.decode(encoding, errors="replace").encode()
    if len(content) < MIN_BYTES:
        found = f"is too short, at {len(content)} bytes" if content else "is empty"
        raise TextError(f"{path} {found}; give a file with at least {MIN_BYTES:,} bytes of text")
    return Text.split(str(path), content)
