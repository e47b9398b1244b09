"""Between a folder's tensors and the parameters that transformers makes of them, lazily.

transformers renames tensors as it loads them, and fuses some, such as a layer's experts. Adapters
use the parameters' names, and an export must keep the folder's.
"""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from launcher.model.weights import LazyTensor

Tensors = Mapping[str, LazyTensor]


class Conversion:
    def __init__(self, model: Any, stored: Tensors) -> None:
        """`model` may be on the meta device. Tensors that it has no use for become no parameter."""
        self._model, self._stored = model, stored
        transforms = get_model_conversion_mapping(model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        wanted = model.state_dict()
        rename = partial(
            rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=wanted
        )
        self._renamed: dict[str, str] = {}
        members: dict[tuple[str, Any], list[str]] = {}
        for name in sorted(stored, key=dot_natural_key):
            target, pattern = rename(name, self._renamings, converters)
            if target not in wanted and name in wanted:
                target, pattern = name, None
            if target in wanted and pattern is None:
                self._renamed[target] = name
            elif target in wanted:
                converter = next(c for c in converters if pattern in c.source_patterns)
                members.setdefault((target, converter), []).append(name)

        self.parameters = {target: stored[name] for target, name in self._renamed.items()}
        self._fused: list[tuple[Any, list[str], list[str]]] = []
        for (_, converter), names in members.items():
            made = self._lazily(converter, {self._rename(name): stored[name] for name in names})
            self.parameters |= made
            self._fused.append((converter, names, list(made)))

    def stored_with(self, changed: Tensors) -> dict[str, LazyTensor] | None:
        """The folder's tensors with `changed` parameters put in. None if that has no inverse."""
        tensors = dict(self._stored)
        tensors |= {name: changed[key] for key, name in self._renamed.items() if key in changed}
        for converter, names, made in self._fused:
            if not changed.keys().isdisjoint(made):
                inputs = {key: changed.get(key, self.parameters[key]) for key in made}
                parts = self._lazily(converter.reverse_transform(), inputs)
                for name in names:  # moved to the end, so that a group is converted once
                    part = parts.get(self._rename(name))
                    if part is None or part.shape != tensors.pop(name).shape:
                        return None
                    tensors[name] = part
        return tensors

    def _rename(self, name: str) -> str:
        return rename_source_key(name, self._renamings, [])[0]

    def _lazily(self, converter: Any, inputs: Tensors) -> dict[str, LazyTensor]:
        """The converter's outputs. Their shapes come from a trial on the meta device."""

        def convert(on_meta: bool) -> dict[str, torch.Tensor]:
            fresh, targets = deepcopy(converter), []
            for name, tensor in inputs.items():
                target, pattern = fresh.rename_source_key(name)
                empty = partial(torch.empty, tensor.shape, dtype=tensor.dtype, device="meta")
                fresh.add_tensor(target, name, pattern, empty if on_meta else tensor.load)
                targets.append(target)
            outputs = fresh.convert(targets[0], model=self._model, config=self._model.config)
            return {k: v[0] if isinstance(v, list) else v for k, v in outputs.items()}

        def load(name: str) -> torch.Tensor:
            if name not in waiting:
                waiting.update(convert(on_meta=False))
            return waiting.pop(name)

        waiting: dict[str, torch.Tensor] = {}  # converted along with another, and not yet asked for
        return {
            name: LazyTensor(tuple(tensor.shape), tensor.dtype, partial(load, name))
            for name, tensor in convert(on_meta=True).items()
        }
