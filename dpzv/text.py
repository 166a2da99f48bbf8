"""Users' text, made harmless for terminals and messages."""

_LONGEST_QUOTE = 60


def printable(text: str) -> str:
    """Escape control characters, so that a cell or a peer cannot drive the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def quote(text: str) -> str:
    """Show a value inside a message: quoted, escaped and short."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")
