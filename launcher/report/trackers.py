"""TensorBoard and Weights & Biases. Neither is imported unless the recipe asks for it."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack

from launcher import files
from launcher.errors import LaunchError
from launcher.imports import require
from launcher.recipe.schema import ReportSettings
from launcher.run.folder import RunFolder

Tracker = Callable[[int, dict[str, float]], None]


def check_trackers(settings: ReportSettings) -> None:
    """Refuse a tracker that is not installed. Cheap enough to call before a job is queued."""
    for name, wanted in (("tensorboard", settings.tensorboard), ("wandb", settings.wandb)):
        if wanted:
            require(name, f"report.{name}")


def open_trackers(
    stack: ExitStack, run: RunFolder, settings: ReportSettings, resumed_step: int
) -> list[Tracker]:
    check_trackers(settings)
    trackers = []
    if settings.tensorboard:
        trackers.append(_tensorboard(stack, run, resumed_step))
    if settings.wandb:
        trackers.append(_wandb(stack, run, settings.wandb))
    return trackers


def _tensorboard(stack: ExitStack, run: RunFolder, resumed_step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=resumed_step + 1)
    stack.callback(writer.close)

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(stack: ExitStack, run: RunFolder, project: str) -> Tracker:
    import wandb

    id_file = run.path / "wandb-id"  # so that a resumed run continues the same charts
    if not id_file.exists():
        files.write_whole(id_file, secrets.token_hex(8).encode())
    try:
        tracked = wandb.init(
            project=project,
            name=run.path.resolve().name,
            id=id_file.read_text(),
            resume="allow",
            dir=run.path,
            # Send the metrics alone: no command line, log, source code or list of packages.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
    except wandb.Error as error:
        raise LaunchError(
            f"report.wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from error
    stack.push(lambda failure, *_: tracked.finish(exit_code=int(failure is not None)))
    # Its own step counter cannot go back, as ours does on resuming.
    tracked.define_metric("*", step_metric="step")
    return lambda step, values: tracked.log({"step": step, **values})
