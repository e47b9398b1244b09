"""The console for people. It writes to standard error, which leaves standard output to results."""

from rich.console import Console

# Markup is off, so that square brackets in users' text and paths stay text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def size(count: float) -> str:
    """A number of bytes, in the binary units that GPU and host memory are sold in."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
