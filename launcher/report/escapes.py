"""Kept apart from terminal.py, so that printing an error does not import rich."""

_ESCAPED = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in b"\t\n"
}


def printable(text: str) -> str:
    """Spell out control characters, so that a path, a row or an answer cannot drive a terminal."""
    return text.translate(_ESCAPED)
