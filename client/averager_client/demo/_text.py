"""The text to learn, as bytes: a model of bytes needs no tokenizer and takes any language."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Self

MIN_BYTES = 1_000  # so that the held-out tenth is longer than the model's context
MAX_BYTES = 16_000_000  # more than a run gets through, and little enough to copy to each trainer

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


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
            content = _narrow(file.read(MAX_BYTES))
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    if len(content) < MIN_BYTES:
        found = f"is too short, at {len(content)} bytes" if content else "is empty"
        raise TextError(f"{path} {found}; give a file with at least {MIN_BYTES:,} bytes of text")
    return Text.split(str(path), content)


def _narrow(content: bytes) -> bytes:
    """Turn text with a byte order mark into plain UTF-8. Any other encoding is learnt as it is."""
    for mark, encoding in _ENCODING_BY_MARK.items():
        if content.startswith(mark):
            return content.decode(encoding, errors="replace").encode()
    return content
