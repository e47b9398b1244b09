"""Text for people. Messages go to standard error, which leaves standard output to results."""

from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from launcher.report.escapes import printable


class TextConsole(Console):
    """Shows text as it is: square brackets are no markup, and control characters are spelt out."""

    def __init__(self, *, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


console = TextConsole(stderr=True)
stdout = TextConsole(stderr=False)


def size(count: float) -> str:
    """A number of bytes, in the binary units that GPU and host memory are sold in."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def loss_text(loss: float | None) -> str:
    """JSON has no NaN, so a loss that was not finite is stored as None."""
    return "not finite" if loss is None else f"{loss:.4f}"
