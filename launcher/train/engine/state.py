"""The optimizer's state by parameter name, which any number of ranks at any stage can load."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from safetensors import safe_open
from torch import Tensor, nn

from launcher.errors import LaunchError
from launcher.files import json_bytes
from launcher.model.writer import write_shards
from launcher.train.engine.zero import MOMENTS, Engine
from launcher.train.layers.packing import MicroBatch

MASTER = "master"
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def whole_tensor(engine: Engine, parameter: nn.Parameter, kind: str = MASTER) -> Tensor:
    """A parameter's fp32 weights or one of its moments. Every rank must ask."""
    if engine.stage == 0:
        return parameter.detach() if kind == MASTER else engine.adam.state[parameter][kind]
    if kind == MASTER:
        return safe_get_full_fp32_param(parameter)
    return safe_get_full_optimizer_state(parameter, kind)


def _set_tensor(engine: Engine, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
    if engine.stage == 0:
        whole_tensor(engine, parameter, kind).copy_(value)
    elif kind == MASTER:
        safe_set_full_fp32_param(parameter, value)
    else:
        safe_set_full_optimizer_state(parameter, value, kind)


def _named_tensors(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    """Each adapter under its own name, since another PEFT may list them in another order."""
    for kind in (MASTER, *MOMENTS):
        for name, parameter in engine.trained.items():
            whole = whole_tensor(engine, parameter, kind)
            is_bank = parameter is engine.objective.adapters
            parts = engine.objective.bank.split(whole.cpu()) if is_bank else {name: whole}
            yield from ((f"{kind}/{own}", part) for own, part in parts.items())


def save_state(engine: Engine, folder: Path | None, skipped_in_a_row: int) -> None:
    """Ranks without a `folder` only take part in gathering."""
    if folder:
        folder.mkdir()
    write_shards(_named_tensors(engine), folder, "optimizer")
    if folder:
        scaler = engine.loss_scaler
        counters = {
            "updates": engine.updates,
            "skipped_in_a_row": skipped_in_a_row,
            "loss_scaler": {name: getattr(scaler, name) for name in SCALER_FIELDS if scaler},
        }
        (folder / "counters.json").write_bytes(json_bytes(counters))


def create_state(engine: Engine, filler: MicroBatch) -> None:
    """The moments can be reached only after an update. This one changes no weight."""
    engine.step([filler], weight=0.0, learning_rate=0.0)
    _set_updates(engine, 0)


def load_state(engine: Engine, folder: Path, filler: MicroBatch) -> int:
    """Returns how many steps in a row had been skipped."""
    _load(engine, folder, MASTER)
    create_state(engine, filler)  # which also copies the master weights into the model
    for kind in MOMENTS:
        _load(engine, folder, kind)
    counters = json.loads((folder / "counters.json").read_bytes())
    _set_updates(engine, counters["updates"])
    if engine.loss_scaler:
        vars(engine.loss_scaler).update(counters["loss_scaler"])
    return counters["skipped_in_a_row"]


def _set_updates(engine: Engine, count: int) -> None:
    for state in engine.adam.state.values():
        state["step"].fill_(count)


@torch.no_grad()
def _load(engine: Engine, folder: Path, kind: str) -> None:
    homes: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            homes |= dict.fromkeys(shard.keys(), path)

    def read(name: str) -> Tensor:
        if (key := f"{kind}/{name}") not in homes:
            raise LaunchError(
                f"{folder}: holds no `{key}`, so the model is now built with other names. Resume "
                "with the versions of transformers and PEFT that started the run."
            )
        with safe_open(homes[key], "pt") as shard:
            return shard.get_tensor(key)

    for name, parameter in engine.trained.items():
        if parameter is engine.objective.adapters:
            value = torch.cat([read(own).flatten() for own in engine.objective.bank.homes])
        else:
            value = read(name)
        _set_tensor(engine, parameter, kind, value)
