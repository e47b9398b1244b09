"""The one exception for what a user can put right, and the exit statuses."""

import re

BAD_INPUT = 2
RESUMABLE = 75  # EX_TEMPFAIL: the run was saved, and the same command carries on


class LaunchError(Exception):
    """Names the file, the line or key, the cause and what to do. Shown without a traceback."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal does not act on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
