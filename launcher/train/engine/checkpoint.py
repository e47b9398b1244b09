"""A checkpoint's `state/`: what the optimizer holds beyond the model that lies beside it.

Tensors are stored whole as `KIND/PARAMETER`, so any number of ranks at any stage can load them.
A full run stores only the `remainder` of its master weights, beside its 16-bit model, and an
adapter's own file is its master. Format 1, which still loads, has `master` for every parameter.
"""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import LaunchError
from launcher.files import json_bytes
from launcher.model.headers import TensorInfo, tensors_in
from launcher.model.skeleton import name_in_wrapper
from launcher.model.weights import STORED, read_tensor
from launcher.model.writer import write_shards
from launcher.train.engine import compact
from launcher.train.engine.base import Engine
from launcher.train.engine.compact import (
    MASTER,
    MOMENTS,
    MOMENTS_8BIT,
    OUTLIERS,
    REMAINDER,
    WEIGHTS,
)
from launcher.train.engine.sharding import gathered, whole_shape

SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
COUNTERS = "state/counters.json"


def read_counters(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / COUNTERS).read_bytes())


def holds_master_weights(checkpoint: Path) -> bool:
    """True of format 1. Otherwise a full run's model must be loaded from the checkpoint."""
    return "optimizer" not in read_counters(checkpoint)


def save_optimizer(engine: Engine, checkpoint: Path | None, skipped_in_a_row: int) -> None:
    """Call this once the model is written. Ranks without a folder only take part in gathering."""
    if checkpoint:
        (checkpoint / "state").mkdir()
    write_shards(
        _named_tensors(engine, checkpoint), checkpoint and checkpoint / "state", "optimizer"
    )
    if checkpoint:
        scaler = engine.loss_scaler
        counters = {
            "optimizer": engine.plan.choices.optimizer,
            "updates": engine.updates,
            "skipped_in_a_row": skipped_in_a_row,
            "loss_scaler": {name: getattr(scaler, name) for name in SCALER_FIELDS if scaler},
            "adapter_sizes": engine.objective.bank.sizes,  # 8-bit blocks run across adapters
        }
        (checkpoint / COUNTERS).write_bytes(json_bytes(counters))


def load_optimizer(engine: Engine, checkpoint: Path) -> None:
    counters = read_counters(checkpoint)
    engine.restore(_Reader(engine, checkpoint).read, counters["updates"])
    if engine.loss_scaler:
        vars(engine.loss_scaler).update(counters["loss_scaler"])


def _named_tensors(engine: Engine, checkpoint: Path | None) -> Iterator[tuple[str, Tensor]]:
    full = engine.plan.job.recipe.method == "full"
    in_model = _tensors_in_folder(checkpoint) if checkpoint and not full else {}
    for name, parameter in engine.trained.items():
        own = engine.remainder(parameter) if full else [(MASTER, engine.master(parameter))]
        for kind, whole in chain(own, engine.moments(parameter)):
            # Each adapter goes under its own name, since another PEFT may order them otherwise.
            by_adapter = parameter is engine.objective.adapters and kind not in MOMENTS_8BIT
            parts = engine.objective.bank.views(whole.cpu()) if by_adapter else {name: whole}
            for part_name, part in parts.items():
                twin = in_model.get(_file_name(part_name)) if kind == MASTER else None
                if twin is None or not torch.equal(read_tensor(twin), part.cpu()):
                    yield f"{kind}/{part_name}", part
            del whole, parts, part  # before the next is gathered


def _tensors_in_folder(folder: Path) -> dict[str, TensorInfo]:
    return {
        name: info
        for path in folder.glob("*.safetensors")
        for name, info in tensors_in(path).items()
    }


def _file_name(parameter_name: str) -> str:
    """PEFT's files leave out the adapter's name."""
    return parameter_name.replace(".default", "")


class _Reader:
    """Gives each kind of state in the form that the engine asks for, converting if it must."""

    def __init__(self, engine: Engine, checkpoint: Path) -> None:
        self.engine, self.checkpoint, self.bank = engine, checkpoint, engine.objective.bank
        self.names = {parameter: name for name, parameter in engine.trained.items()}
        self.in_model = _tensors_in_folder(checkpoint)
        model, state = engine.plan.job.shape.model, _tensors_in_folder(checkpoint / "state")
        renamed = {name_in_wrapper(model, name): info for name, info in state.items()}
        self.in_state = renamed | state
        self.stored_sizes = read_counters(checkpoint).get("adapter_sizes", {})

    def read(self, parameter: nn.Parameter, kind: str) -> Tensor:
        name = self.names[parameter]
        if kind == MASTER:
            return self._master(parameter)
        if kind in MOMENTS:
            return self._moment(parameter, kind)
        if kind in MOMENTS_8BIT:
            same_order = list(self.stored_sizes) == list(self.bank.sizes)
            if f"{kind}/{name}" in self.in_state and same_order:
                return self._stored(kind, name)
            first, second = (compact.in_blocks(self._moment(parameter, each)) for each in MOMENTS)
            nearest = torch.tensor(0.5)
            return compact.encode_moments(first, second, nearest, nearest)[MOMENTS_8BIT.index(kind)]
        if f"{REMAINDER}/{name}" in self.in_state and not self._in_other_dtype(parameter):
            return parameter.detach() if kind == WEIGHTS else self._stored(REMAINDER, name)
        master = self._master(parameter)
        weights = master.to(parameter.dtype)
        return weights if kind == WEIGHTS else compact.remainder_of(master, weights)

    def _stored(self, kind: str, name: str) -> Tensor:
        info = self.in_state.get(f"{kind}/{name}")
        if info is None and kind == MASTER:
            info = self.in_model.get(_file_name(name))
        if info is None:
            raise LaunchError(
                f"{self.checkpoint}: holds no `{kind}/{name}`, so the model is now built with "
                "other names. Resume with the versions of transformers and PEFT that started "
                "the run."
            )
        return read_tensor(info)

    def _whole(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if parameter is not self.engine.objective.adapters:
            return self._stored(kind, self.names[parameter])
        return self._as_bank({own: self._stored(kind, own) for own in self.bank.sizes})

    def _as_bank(self, adapters: dict[str, Tensor]) -> Tensor:
        """The adapters as one flat parameter, in this run's order."""
        return torch.cat([adapters[name].float().flatten() for name in self.bank.sizes])

    def _in_other_dtype(self, parameter: nn.Parameter) -> TensorInfo | None:
        """The stored weights, if the run now has another precision and loading rounded them."""
        info = self.in_model.get(self.names[parameter])
        is_same_tensor = info and tuple(info.shape) == whole_shape(parameter)
        return info if info and is_same_tensor and STORED[info.dtype] != parameter.dtype else None

    def _master(self, parameter: nn.Parameter) -> Tensor:
        name = self.names[parameter]
        if self.engine.plan.job.recipe.method != "full" or holds_master_weights(self.checkpoint):
            return self._whole(parameter, MASTER)
        with gathered([parameter]):
            info = self._in_other_dtype(parameter)
            master = (read_tensor(info) if info else parameter.detach()).to("cpu", copy=True)
        if f"{REMAINDER}/{name}" in self.in_state:
            master = compact.master_of(master, self._stored(REMAINDER, name))
        if f"{OUTLIERS[0]}/{name}" in self.in_state:
            index, values = (self._stored(kind, name) for kind in OUTLIERS)
            master.view(-1)[index] = values
        return master.float()

    def _moment(self, parameter: nn.Parameter, kind: str) -> Tensor:
        name, shape = self.names[parameter], whole_shape(parameter)
        if f"{MOMENTS_8BIT[0]}/{name}" not in self.in_state:
            return self._whole(parameter, kind)
        decoded = compact.decode_moments(*(self._stored(each, name) for each in MOMENTS_8BIT))
        flat = decoded[MOMENTS.index(kind)].view(-1)[: shape.numel()]
        if parameter is not self.engine.objective.adapters:
            return flat.view(shape)
        parts = flat.split(list(self.stored_sizes.values()))
        return self._as_bank(dict(zip(self.stored_sizes, parts, strict=True)))
