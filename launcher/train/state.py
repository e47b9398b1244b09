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

from launcher.files import json_bytes
from launcher.train.engine import MOMENTS, Engine
from launcher.train.packing import MicroBatch
from launcher.train.shards import write_shards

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


def save_state(engine: Engine, folder: Path | None, skipped_in_a_row: int) -> None:
    """Ranks without a `folder` only take part in gathering."""
    tensors = (
        (f"{kind}/{name}", whole_tensor(engine, parameter, kind))
        for kind in (MASTER, *MOMENTS)
        for name, parameter in engine.trained.items()
    )
    if folder:
        folder.mkdir()
    write_shards(tensors, folder, "optimizer")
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
    for name, value in _stored(folder, MASTER):
        _set_tensor(engine, engine.trained[name], MASTER, value)
    create_state(engine, filler)  # which also copies the master weights into the model
    for kind in MOMENTS:
        for name, value in _stored(folder, kind):
            _set_tensor(engine, engine.trained[name], kind, value)
    counters = json.loads((folder / "counters.json").read_bytes())
    _set_updates(engine, counters["updates"])
    if engine.loss_scaler:
        vars(engine.loss_scaler).update(counters["loss_scaler"])
    return counters["skipped_in_a_row"]


def _set_updates(engine: Engine, count: int) -> None:
    for state in engine.adam.state.values():
        state["step"].fill_(count)


@torch.no_grad()
def _stored(folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            for key in shard.keys():  # noqa: SIM118  (not a dict)
                if key.startswith(f"{kind}/"):
                    yield key.removeprefix(f"{kind}/"), shard.get_tensor(key)
