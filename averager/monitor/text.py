"""Names and numbers as people read them."""


def printable(text: str) -> str:
    """Spells out what could move a cursor, forge a log line or reverse the text beside it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def counted(count: int, noun: str) -> str:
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
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{number(seconds / 3600)} h"


def percent(fraction: float) -> str:
    """With a decimal where it is small, since PowerSGD often sends under one percent."""
    return f"{round(100 * fraction, 3):.2g}%" if fraction < 0.1 else f"{fraction:.0%}"
