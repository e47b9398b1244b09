"""Telling a run that has diverged from one that met a bad batch."""

from collections.abc import Iterable
from math import isfinite, log

from launcher.errors import LaunchError
from launcher.report.metrics import StepMetrics, read_metrics
from launcher.run.checkpoints import checkpoint_path, saved_steps
from launcher.run.folder import RunFolder
from launcher.train.self_check import Note
from launcher.train.step import Stepper

MOST_SKIPPED_IN_A_ROW = 3
# A loss is out of bounds at this multiple of both the first step's and a uniform guess's.
LOSS_BOUND = 2
ROWS_SHOWN = 48


class Watch:
    """Follows the steps. A healthy one has a finite gradient, and a loss within bounds."""

    def __init__(self, run: RunFolder, stepper: Stepper, note: Note, done: int, skipped: int):
        self.run, self.stepper, self.note = run, stepper, note
        self.skipped_in_a_row = skipped
        self.last_healthy = done - skipped
        self.guess = log(stepper.plan.job.shape.vocabulary)
        losses = (row["loss"] for row in read_metrics(run) if row["step"] <= done and row["loss"])
        self.first_loss = stepper.ranks.from_leader(next(losses, None))

    def follow(self, metrics: StepMetrics) -> bool:
        """Whether the step was healthy. Several in a row that are not finite end the run."""
        step = metrics.step
        if isfinite(metrics.loss + metrics.grad_norm):
            self.skipped_in_a_row, self.first_loss = 0, self.first_loss or metrics.loss
            if self._is_healthy(metrics.loss, metrics.grad_norm):
                self.last_healthy = step
            return self.last_healthy == step
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row < min(MOST_SKIPPED_IN_A_ROW, self.stepper.steps.total):
            rows = self._rows([step])
            self.note(f"Step {step} was skipped: its loss or gradient is not finite. Rows: {rows}")
            return False
        first = step - self.skipped_in_a_row + 1
        raise self._failure(
            f"the loss or its gradient was not finite in steps {first} to {step}. "
            f"Rows involved: {self._rows(range(first, step + 1))}."
        )

    def check_result(self) -> None:
        """No step has tried the last update. Try it on examples that were fine before."""
        sequences = self.stepper.sequences(max(1, self.last_healthy))
        shortest = min(sequences, key=lambda sequence: len(sequence.ids))
        for sample in ([shortest], sequences):  # one example is cheap, and may mislead
            loss, grad_norm = self.stepper.measure(sample)
            if self._is_healthy(loss, grad_norm):
                return
        found = f"a loss of {loss:.3g}" if isfinite(grad_norm) else "a gradient that is not finite"
        raise self._failure(
            f"the last weights give {found} on the examples of step {max(1, self.last_healthy)}."
        )

    def _is_healthy(self, loss: float, grad_norm: float) -> bool:
        return isfinite(grad_norm) and loss <= LOSS_BOUND * max(self.guess, self.first_loss or 0)

    def _rows(self, steps: Iterable[int]) -> str:
        numbers = [int(number) for step in steps for number in self.stepper.steps.examples(step)]
        origins = ", ".join(map(self.stepper.examples.origin, numbers[:ROWS_SHOWN]))
        return origins + (", ..." if len(numbers) > ROWS_SHOWN else "")

    def _failure(self, cause: str) -> LaunchError:
        job, is_fp16 = self.stepper.plan.job, self.stepper.plan.choices.precision == "fp16"
        usual_rate = job.changed("train", learning_rate="auto").recipe.learning_rate
        change = f"train.learning_rate={min(usual_rate, job.recipe.learning_rate / 4):.2g}"
        if is_fp16:
            change += " train.precision=fp32"
        advice = f"To start again, add `--overwrite {change}` to the same command."
        if not self.last_healthy:
            advice = "No weight had changed yet, so check the base model's weights and these rows."
            if is_fp16:
                advice += " If fp16 overflows, add `--overwrite train.precision=fp32`."
        elif kept := saved_steps(self.run):
            # A step's loss is that of the weights before its update.
            if good := [step for step in kept if step < self.last_healthy]:
                last = f"{checkpoint_path(self.run, good[-1])}, the last one known to be good"
            else:
                last = f"{checkpoint_path(self.run, kept[-1])}, which may hold the bad update"
            advice += (
                f" That deletes the checkpoints, among them {last}. To keep them, give another "
                "`output` instead."
            )
        return LaunchError(f"Training diverged: {cause} {advice}")
