"""The training loop."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from launcher.data import open_data
from launcher.files import json_bytes, write_whole
from launcher.model.provenance import Provenance
from launcher.plan.planner import Plan, replan
from launcher.recipe import Recipe
from launcher.report.metrics import Reporter
from launcher.report.terminal import console
from launcher.run.checkpoints import explain_write_errors, newest_whole
from launcher.run.folder import RunFolder
from launcher.train.divergence import Watch
from launcher.train.engine.checkpoint import read_counters
from launcher.train.engine.ranks import join_ranks
from launcher.train.evaluation import Evaluator
from launcher.train.saving import Saver
from launcher.train.self_check import Note
from launcher.train.setup import check_device, start_engine
from launcher.train.step import Stepper


def train(recipe: Recipe, run: RunFolder, plan: Plan, stop_requested: Callable[[], bool]) -> bool:
    """Carry the run on. True once `final/` is written; False if it was stopped and saved."""
    check_device(plan)
    ranks = join_ranks(on_gpu=plan.job.device == "gpu")
    dataset = open_data(run.data)
    note = console.print if ranks.leads else lambda _: None
    plan, newest = ranks.from_leader((plan, newest_whole(run) if ranks.leads else None))
    step, checkpoint = newest or (0, None)
    if checkpoint:
        note(f"Resuming after step {step} of {plan.job.workload.steps}.")
        plan = _as_started(plan, checkpoint, note)
    engine, plan = start_engine(run, plan, dataset, ranks, note, checkpoint)
    stepper = Stepper(engine, plan, ranks, dataset.train)
    saver = Saver(run, plan, engine, ranks, step)
    skipped = read_counters(checkpoint)["skipped_in_a_row"] if checkpoint else 0
    watch = Watch(run, stepper, note, step, skipped)
    total, reporter = stepper.steps.total, None

    def poll() -> tuple[bool, bool]:
        return stop_requested(), saver.is_due(step)

    with explain_write_errors(run), ExitStack() as stack:
        if ranks.leads:
            write_whole(run.plan, json_bytes(plan.to_json()))
            reporter = Reporter(run, recipe.report, resumed_step=step, total_steps=total)
            stack.enter_context(reporter)
        evaluator = Evaluator(stepper, saver, reporter, dataset.eval, step)
        evaluator.evaluate_if_due(step)  # the base model, or what a stop left out
        while step < total and not evaluator.out_of_patience:
            step += 1
            metrics, (stopping, due) = stepper.train(step, poll)
            if reporter:
                reporter.step(metrics)
            if healthy := watch.follow(metrics):
                saver.prune()
            if stopping or (healthy and due):
                saver.checkpoint(step, watch.skipped_in_a_row, healthy)
            if stopping:
                if healthy:
                    saver.prune()
                return False
            evaluator.evaluate_if_due(step)
        if saver.saved_step < step == watch.last_healthy:  # so that the run can be made longer
            saver.checkpoint(step)
        watch.check_result()
        saver.prune()
        if step < total:
            note(
                f"Stopping early after step {step}: the evaluation loss has not fallen since step "
                f"{evaluator.best_step} (train.patience)."
            )
        saver.final(step, stopped_early=step < total)
    return True


def _as_started(plan: Plan, checkpoint: Path, note: Note) -> Plan:
    """`auto` rounds as it did when the run started, even if another choice would now be made."""
    optimizer = read_counters(checkpoint).get("optimizer", "adamw")
    job = replace(plan.job, kept_optimizer=optimizer)
    was_fp32 = job.device == "cpu" and Provenance.read(checkpoint).precision == "fp32"
    if was_fp32 and job.recipe.train.precision == "auto" and plan.choices.precision != "fp32":
        note("Training in fp32, as when the run started.")
        return replan(job.changed("train", precision="fp32"))
    if job.recipe.train.optimizer == "auto" and plan.choices.optimizer != optimizer:
        return replan(job)
    return Plan(job, plan.choices)
