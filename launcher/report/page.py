"""`RUN/report.html`: one file with no script, which fetches nothing."""

from datetime import timedelta
from importlib.resources import files as package_files
from typing import Any

import jinja2

from launcher import files
from launcher.report import plot
from launcher.report.comparison import label_rows, score_rows
from launcher.report.metrics import Entry, read_evaluations, read_metrics
from launcher.report.terminal import loss_text, printable, size
from launcher.run.folder import RunFolder
from launcher.run.results import is_finished

MEMORY_TABLES = {"device_memory": "Memory per device", "host_memory": "Host memory"}


def write_page(run: RunFolder, sample: list[tuple[str, bool]]) -> None:
    """Write the page from whatever the run holds so far."""
    steps, evaluations, plan = read_metrics(run), read_evaluations(run), files.read_object(run.plan)
    series = {
        "Loss": [(entry["step"], entry["loss"]) for entry in steps],
        "Evaluation loss": [(entry["step"], entry["loss"]) for entry in evaluations],
        "Learning rate": [(entry["step"], entry["learning_rate"]) for entry in steps],
        "Tokens per second": [(entry["step"], _speed([entry])) for entry in steps],
    }
    comparison = files.read_object(run.comparison)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(size=size, plain=_plain)
    source = (package_files("launcher.report") / "page.html").read_text("utf-8")
    page = environment.from_string(source).render(
        name=run.path.resolve().name,
        finished=is_finished(run),
        figures=_figures(steps, evaluations),
        plots=list(filter(None, (plot.line_plot(*item) for item in series.items()))),
        frame=plot,
        findings=files.read_object(run.preflight).get("findings", []),
        sample=sample,
        comparison=comparison,
        scores=score_rows(comparison) if comparison else [],
        labels=label_rows(comparison) if comparison else [],
        choices={key: value for key, value in plan.items() if key not in MEMORY_TABLES},
        memory={title: plan[key] for key, title in MEMORY_TABLES.items() if plan.get(key)},
    )
    files.write_whole(run.report, printable(page).encode(errors="replace"))


def _figures(steps: list[Entry], evaluations: list[Entry]) -> dict[str, str]:
    if not steps:
        return {}
    figures = {"Steps": f"{steps[-1]['step']:,}", "Last loss": loss_text(steps[-1]["loss"])}
    if evaluations:
        figures["Evaluation loss"] = loss_text(evaluations[-1]["loss"])
    return figures | {
        "Tokens": f"{sum(entry['tokens'] for entry in steps):,}",
        "Tokens per second": f"{_speed(steps) or 0:,.0f}",
        "Time in steps": str(timedelta(seconds=round(sum(entry["seconds"] for entry in steps)))),
        "Peak memory": size(max(entry["peak_memory"] for entry in steps)),
    }


def _speed(steps: list[Entry]) -> float | None:
    seconds = sum(entry["seconds"] for entry in steps)
    return sum(entry["tokens"] for entry in steps) / seconds if seconds else None


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return "; ".join(map(_plain, value)) or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "none" if value is None else str(value)
