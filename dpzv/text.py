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


def cause(error: Exception) -> str:
    """A library's error inside a message of ours: its type, and its text on one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def figure(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4f}" if abs(value) < 1000 else f"{value:,.0f}"


def size(count: float | None) -> str:
    """A number of bytes, in decimal units."""
    if count is None:
        return "n/a"
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
