"""How a launch ended: what is recorded, what is printed last, and the exit status."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from launcher.dispatch.link import Outcome, root_cause
from launcher.dispatch.placement import Node
from launcher.errors import RESUMABLE, LaunchError
from launcher.files import json_bytes, write_whole
from launcher.pipeline.status import best_evaluation
from launcher.report.metrics import read_evaluations
from launcher.report.terminal import console
from launcher.run.checkpoints import clear_drafts, saved_steps
from launcher.run.folder import RunFolder
from launcher.run.inputs import length_of, read_inputs
from launcher.run.state import Phase, record_end

PHASES: dict[str, Phase] = {"finished": "finished", "stopped": "stopped"}
NODES_REPORT_WITHIN = 2.0  # seconds


def say_finished_already(run: RunFolder) -> int:
    inputs = read_inputs(run)
    hint = f" To train on, raise {length_of(inputs.recipe)[0]}." if inputs else ""
    console.print(f"This run has already finished.{hint} The result is in {run.final}")
    return 0


def record(run: RunFolder, outcome: Outcome) -> None:
    """Write the run's state and page. The caller holds its lock, and no worker is left."""
    from launcher.data import sample_with_mask
    from launcher.report.page import write_page

    clear_drafts(run)
    record_end(run, PHASES.get(outcome.kind, "failed"), outcome.text or None)
    try:
        write_page(run, sample_with_mask(run.data))
    except OSError as error:
        console.print(f"{run.report} could not be written: {error.strerror}.")


def conclude(run: RunFolder, outcome: Outcome) -> int:
    if outcome.kind == "mistake":
        raise LaunchError(outcome.text)
    if outcome.kind == "finished":
        text, status = f"{_losses(run)}Finished. The result is in {run.final}", 0
    elif outcome.kind == "stopped":
        steps = saved_steps(run)
        saved = f"with step {steps[-1]} saved" if steps else "before any step was saved"
        text, status = f"Stopped {saved}. The same command resumes.", RESUMABLE
    else:
        text, status = outcome.text.rstrip(), 1
    console.print(text)
    return status


def _losses(run: RunFolder) -> str:
    """Lines that say whether training helped on the held-out rows. Empty if there are none."""
    losses = {
        entry["step"]: entry["loss"] for entry in read_evaluations(run) if entry["loss"] is not None
    }
    if not losses:
        return ""
    last, best = max(losses), best_evaluation(run)
    before = f"{losses[0]:.4f} before training, " if 0 in losses else ""
    text = f"Evaluation loss: {before}{losses[last]:.4f} after step {last}.\n"
    if best and best["step"] != last and best["path"]:
        text += f"The lowest, {best['loss']:.4f} after step {best['step']}, is in {run.best}\n"
    return text


def forget_node_reports(run: RunFolder) -> None:
    for path in run.path.glob(_report(run, "*").name):
        path.unlink()


def tell_other_nodes(run: RunFolder, node: Node, outcome: Outcome) -> None:
    with suppress(OSError):
        report = asdict(outcome) | {"text": f"On node {node.rank}: {outcome.text}"}
        write_whole(_report(run, node.rank), json_bytes(report))


def failures_elsewhere(run: RunFolder, node: Node) -> list[Outcome]:
    paths = set(run.path.glob(_report(run, "*").name)) if node.count > 1 else set()
    with suppress(OSError):
        return [
            Outcome(**json.loads(path.read_bytes())) for path in paths - {_report(run, node.rank)}
        ]
    return []


def cause_among_nodes(run: RunFolder, node: Node, own: Outcome) -> Outcome:
    """When another node fails, this one may see only a broken connection."""
    if own not in failures_elsewhere(run, node):
        tell_other_nodes(run, node, own)
    time.sleep(NODES_REPORT_WITHIN)
    return root_cause([own, *failures_elsewhere(run, node)])


def _report(run: RunFolder, node: int | str) -> Path:
    return run.path / f".failure-{node}.json"
