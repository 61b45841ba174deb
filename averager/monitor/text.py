"""Text that others chose, made safe to show."""


def printable(text: str) -> str:
    """Spells out what could move a cursor, forge a log line or reverse the text beside it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
