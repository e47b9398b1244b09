"""Limits on data, set above real use, so that a runaway file is refused quickly."""

from launcher.errors import LaunchError

MAX_ROW = 2**24  # characters
MAX_MESSAGES = 5000
MAX_EPOCH = 10**8  # examples, once weights have repeated them
MAX_NESTING = 100
MAX_EXPANSION = 500  # times the compressed size
FREE_EXPANSION = 2**24  # bytes that any file may expand to


def row_too_long(origin: str) -> LaunchError:
    return LaunchError(
        f"{origin}: this row is over the limit of {MAX_ROW:,} characters. "
        "Look for a quote or bracket that is never closed; if it wraps many rows, save it as JSONL."
    )


def nested_too_deeply(origin: str) -> LaunchError:
    return LaunchError(f"{origin}: this row nests over the limit of {MAX_NESTING} levels.")


def check_expansion(name: str, compressed: int, expanded: int) -> None:
    if expanded > max(FREE_EXPANSION, MAX_EXPANSION * compressed):
        raise LaunchError(
            f"{name}: it expands past the limit of {MAX_EXPANSION} times its size. "
            "If it is sound, save it as uncompressed JSONL or CSV."
        )
