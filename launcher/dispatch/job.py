"""The Slurm job script."""

import re
import shlex
from importlib.resources import files

from launcher.dispatch import PYTHON
from launcher.errors import LaunchError
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder

SLOW_DISK = 100e6  # bytes a second that a busy shared file system can be counted on for
LEAST_LEAD = 120  # seconds to finish a step and a small save
MOST_LEAD = 65535  # sbatch's own limit
REFUSED_OPTIONS = {
    "ntasks": "`run.processes` sets the workers on each node",
    "ntasks-per-node": "`run.processes` sets the workers on each node",
    "ntasks-per-gpu": "`run.processes` sets the workers on each node",
    "array": "the jobs of an array would share one run folder",
    "wrap": "the script is written for you",
}
MOST_CPU_PARAMETERS = 2e9


def options_of(recipe: Recipe) -> dict[str, str | bool]:
    """`run.slurm` in sbatch's spelling, checked as far as it can be without Slurm."""
    options = {
        key.replace("_", "-"): value if isinstance(value, bool) else str(value)
        for key, value in recipe.run.slurm.items()
    }
    for key in options.keys() & REFUSED_OPTIONS:
        raise LaunchError(f"run.slurm.{key}: cannot be set: {REFUSED_OPTIONS[key]}. Remove it.")
    if options.get("nodes", str(recipe.run.nodes)) != str(recipe.run.nodes):
        raise LaunchError(f"run.slurm.nodes: write `run.nodes: {options['nodes']}` instead.")
    time_limit(options)
    return options


def time_limit(options: dict[str, str | bool]) -> int | None:
    """Seconds, from any of sbatch's spellings. None is the partition's default, or no limit."""
    text = str(options.get("time", "0"))
    if text.upper() in ("INFINITE", "UNLIMITED"):
        return None
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not found:
        raise LaunchError(
            f"run.slurm.time: should be minutes, hours:minutes:seconds or days-hours, not {text!r}."
        )
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 86400 + seconds or None


def gpus_per_node(recipe: Recipe) -> int:
    """How many GPUs the job asks for on each node, in any of sbatch's ways."""
    options = options_of(recipe)
    requests = [
        request
        for key in ("gpus-per-node", "gpus-per-task", "gpus-per-socket")
        for request in str(options.get(key) or "0").split(",")
    ]
    requests += [name for name in str(options.get("gres")).split(",") if name.startswith("gpu")]
    in_all = sum(map(_gpu_count, str(options.get("gpus") or "0").split(",")))
    return sum(map(_gpu_count, requests)) or -(-in_all // recipe.run.nodes)


def _gpu_count(request: str) -> int:
    count = request.rpartition(":")[2]
    return int(count) if count.isdecimal() else 1


def refuse_without_gpus(recipe: Recipe, parameters: int) -> None:
    stated = gpus_per_node(recipe) or "gpus-per-node" in options_of(recipe)
    if parameters > MOST_CPU_PARAMETERS and not stated:
        raise LaunchError(
            f"run.slurm: asks for no GPU, and a model of {parameters / 1e9:.1f} billion parameters "
            "is too large to train on CPUs. Add `run.slurm.gpus_per_node=1`, or set it to 0 if "
            "your partition gives GPUs unasked or you do mean CPUs."
        )


def job_script(recipe: Recipe, run: RunFolder, checkpoint_bytes: int) -> str:
    chosen = options_of(recipe)
    lead = min(LEAST_LEAD + int(checkpoint_bytes / SLOW_DISK), MOST_LEAD)
    if limit := time_limit(chosen):
        lead = min(lead, limit // 2)
    options: dict[str, str | bool] = {
        "job-name": run.path.name,
        "nodes": str(recipe.run.nodes),
        "ntasks-per-node": "1",
        "output": _log_pattern(run),
        "open-mode": "append",
        "requeue": "no-requeue" not in chosen,
        "signal": f"B:USR1@{lead}",
    }
    if gpus := gpus_per_node(recipe):
        # One task gets one CPU unless it asks, and that would starve several workers.
        options["cpus-per-task"] = "cpus-per-gpu" not in chosen and str(4 * gpus)
    elif recipe.run.processes != "auto":
        options["cpus-per-task"] = str(recipe.run.processes)
    if chosen.get("gpus-per-node") == "0":
        del chosen["gpus-per-node"]
    directives = [
        f"#SBATCH --{key}" if value is True else f"#SBATCH --{key}={_quoted(value)}"
        for key, value in (options | chosen).items()
        if value is not False
    ]
    command = [*PYTHON, "-m", "launcher", str(run.recipe), f"output={run.path}"]
    template = (files("launcher") / "configs" / "job.sbatch").read_text()
    return template.format(directives="\n".join(directives), command=shlex.join(command))


def log_path(recipe: Recipe, run: RunFolder, job: str) -> str:
    chosen = options_of(recipe).get("output")
    return str(chosen).replace("%j", job) if chosen else str(run.logs / f"slurm-{job}.log")


def _log_pattern(run: RunFolder) -> str:
    if "\\" in str(run.path) or not str(run.path).isprintable():
        raise LaunchError(
            f"output: Slurm cannot write a log under {str(run.path)!r}. Choose a path without "
            "backslashes or line breaks."
        )
    return f"{str(run.logs).replace('%', '%%')}/slurm-%j.log"


def _quoted(value: str) -> str:
    """sbatch reads its directives itself: quotes and backslashes count, and `$` is plain."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
