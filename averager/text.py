"""Names, numbers and hints as people read them."""

import difflib
import itertools
import re
from collections.abc import Iterable

_MOST_NAMES = 5
# Spaces of other widths, joiners, the tags in some flags, and emoji that are newer than this Python.
_PARTS_OF_WRITING = re.compile(
    r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000\u200c\u200d\U000e0020-\U000e007f\U0001f300-\U0001faff]"
)


def is_plain(text: str) -> bool:
    """False if it could move a cursor, forge a log line or reverse the text beside it."""
    return text.isprintable() or _PARTS_OF_WRITING.sub("", text).isprintable()


def printable(text: str) -> str:
    """Spells out the characters that are not plain."""
    return text if is_plain(text) else "".join(each if is_plain(each) else ascii(each)[1:-1] for each in text)


def quoted(name: str) -> str:
    """As `repr`, which would also spell out the joiners and spaces of some scripts."""
    quote = repr(name)[0]
    return quote + printable(name.replace("\\", "\\\\").replace(quote, f"\\{quote}")) + quote


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{number(count)} {unit}"
        count /= 1000
    return f"{number(count)} TB"


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{number(seconds * 1000)} ms"
    if seconds < 120:
        return f"{number(seconds)} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{number(seconds / 3600)} h" if seconds < 3 * 86_400 else f"{number(seconds / 86_400)} days"


def percent(fraction: float) -> str:
    """With a decimal where it is small, since PowerSGD often sends under one percent."""
    return f"{round(100 * fraction, 3):.2g}%" if fraction < 0.1 else f"{fraction:.0%}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice nearest to a mistyped word, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {quoted(nearest[0])}?" if nearest else ""


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def list_names(names: Iterable[str]) -> str:
    """Quoted, so that a volunteer's name stays plain text."""
    first = ", ".join(map(quoted, itertools.islice(rest := iter(names), _MOST_NAMES)))
    return first + (f" and {more} more" if (more := len(list(rest))) else "")


def list_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """Without thousands separators, as a flag would take them."""
    return ", ".join(f"{first}" if first == last else f"{first} to {last}" for first, last in ranges)


def rank_in_words(rank: int) -> str:
    return f"PowerSGD rank {rank}" if rank else "no PowerSGD"
