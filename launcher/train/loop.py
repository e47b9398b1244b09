"""The training loop."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from math import isfinite

from launcher.data import Examples, open_data
from launcher.data.steps import Steps
from launcher.errors import LaunchError
from launcher.files import json_bytes, write_whole
from launcher.plan.planner import Plan
from launcher.plan.split import sequences_of
from launcher.recipe import Recipe
from launcher.report.metrics import Reporter
from launcher.report.terminal import console
from launcher.run.checkpoints import explain_write_errors, newest_whole
from launcher.run.folder import RunFolder
from launcher.train.engine.ranks import join_ranks
from launcher.train.engine.state import create_state, load_state
from launcher.train.layers.packing import micro_batch
from launcher.train.saving import Saver
from launcher.train.setup import check_device, start_engine
from launcher.train.step import evaluate, train_step

MOST_SKIPPED_IN_A_ROW = 3
ROWS_SHOWN = 48


def train(recipe: Recipe, run: RunFolder, plan: Plan, stop_requested: Callable[[], bool]) -> bool:
    """Carry the run on. True once `final/` is written; False if it was stopped and saved."""
    check_device(plan)
    ranks = join_ranks(on_gpu=plan.job.device == "gpu")
    dataset = open_data(run.data)
    note = console.print if ranks.leads else lambda _: None
    engine, plan = start_engine(run, ranks.from_leader(plan), dataset, ranks, note)
    steps = Steps(dataset.train, recipe.train, recipe.data.shuffle)
    filler = micro_batch([], plan.choices.limits, ranks.device)
    done, skipped = 0, 0
    if newest := ranks.from_leader(newest_whole(run) if ranks.leads else None):
        done, checkpoint = newest
        note(f"Resuming after step {done} of {steps.total}.")
        skipped = load_state(engine, checkpoint / "state", filler)
    saver = Saver(run, plan, engine, ranks)

    with explain_write_errors(run), ExitStack() as stack:
        reporter = None
        if ranks.leads:
            write_whole(run.plan, json_bytes(plan.to_json()))
            reporter = Reporter(run, recipe.report, resumed_step=done, total_steps=steps.total)
            stack.enter_context(reporter)

        def report_evaluation(step: int) -> None:
            if dataset.eval:
                loss = evaluate(engine, plan, ranks, dataset.eval)
                if reporter:
                    reporter.evaluation(step, loss)

        if done < steps.total:  # a stop saves without evaluating
            report_evaluation(done)
        for step in range(done + 1, steps.total + 1):
            sequences = sequences_of(dataset.train, steps.examples(step))
            metrics = train_step(engine, plan, ranks, step, sequences)
            if reporter:
                reporter.step(metrics)
            skipped = 0 if isfinite(metrics.loss + metrics.grad_norm) else skipped + 1
            if skipped:
                _not_finite(dataset.train, steps, step, skipped, note)
            stopping, due = map(bool, ranks.sum([stop_requested(), saver.is_due(step)]))
            if due or stopping:
                if not engine.updates:
                    create_state(engine, filler)
                if reporter:
                    reporter.sync()
                saver.checkpoint(step, skipped)
                if stopping:
                    return False
                if step < steps.total:
                    report_evaluation(step)
        report_evaluation(steps.total)
        if reporter:
            reporter.sync()
    saver.final(steps.total)
    return True


def _not_finite(
    examples: Examples, steps: Steps, step: int, skipped: int, note: Callable[[str], None]
) -> None:
    """Such a step changes no weight. One is passed over; several in a row end the run."""

    def rows(numbers: Iterable[int]) -> str:
        origins = [examples.origin(int(i)) for number in numbers for i in steps.examples(number)]
        return ", ".join(origins[:ROWS_SHOWN]) + (", ..." if len(origins) > ROWS_SHOWN else "")

    if skipped < min(MOST_SKIPPED_IN_A_ROW, steps.total):
        note(f"Step {step} was skipped: its loss or gradient is not finite. Rows: {rows([step])}")
        return
    first = step - skipped + 1
    raise LaunchError(
        f"The loss or its gradient was not finite in steps {first} to {step}, so training stopped. "
        f"Rows involved: {rows(range(first, step + 1))}. Lower train.learning_rate, use "
        "train.precision=bf16 or fp32 in place of fp16, or check these rows and the base weights."
    )
