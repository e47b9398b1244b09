"""Loading a language model one tensor at a time, each straight into its final form and device.

`from_pretrained` keeps the files mapped, loads a wrapper's towers, and leaves experts in 16 bits.
Here neither the host nor the device ever holds more than the result and one layer's experts.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from launcher.errors import LaunchError
from launcher.model import quantized, skeleton
from launcher.model.conversion import Conversion
from launcher.model.published import without_quantization
from launcher.model.targets import quantizable_linears
from launcher.model.weights import LazyTensor, open_tensors


def open_folder(folder: Path, trust_remote_code: bool = False) -> tuple[Any, dict[str, LazyTensor]]:
    """A folder's config and tensors, as they would be if it were not quantized."""
    settings = json.loads((folder / "config.json").read_bytes())
    code = folder if trust_remote_code else None
    config = skeleton.config_object(without_quantization(settings), code)
    return config, quantized.dequantized(settings, open_tensors(folder))


def attention_options(config: Any) -> dict[str, Any]:
    """transformers' default, SDPA, leaves a soft cap on the attention scores out."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def load_model(
    folder: Path,
    dtype: torch.dtype,
    device: torch.device | str,
    *,
    trust_remote_code: bool = False,
    keep_4bit: bool = False,
    nf4: Mapping[str, bool] | None = None,
    convert: Mapping[str, Callable[[Any], nn.Module]] | None = None,
) -> Any:
    """The published class without its towers, in evaluation mode.

    With `keep_4bit`, weights that are stored in 4 bits stay so. `nf4` is from `nf4_weights`.
    `convert` gives, by name, what replaces a linear layer as soon as its weight is loaded.
    Experts in 4 bits need `train.layers.experts.use_grouped_experts` before a forward pass.
    """
    config, stored = open_folder(folder, trust_remote_code)
    with init_empty_weights(include_buffers=False):
        model = skeleton.auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=trust_remote_code, **attention_options(config)
        )
    skeleton.drop_towers(model)
    parameters = Conversion(model, stored).parameters
    missing = model.state_dict().keys() - parameters.keys()
    filler = _Filler(model, dtype, torch.device(device), nf4 or {}, convert or {})
    for name, tensor in parameters.items():
        if keep_4bit and isinstance(tensor, quantized.FourBitTensor) and filler.takes_4bit(name):
            filler.hold(name, tensor.packed(filler.device))
        else:
            filler.place(name, tensor.load())
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    optional = model._keys_to_ignore_on_load_missing or ()  # transformers has no public name for it
    computed = {n for n, _ in model.named_buffers() if any(re.search(x, n) for x in optional)}
    refuse_missing(folder, missing - computed)
    return model.to(device).eval()


def refuse_missing(folder: Path, missing: set[str]) -> None:
    if missing:
        raise LaunchError(
            f"{folder}: the weights lack {len(missing)} tensor(s) that config.json needs, such as "
            f"{min(missing)}, and these would start from noise. Download the model again."
        )


class _Filler:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        nf4: Mapping[str, bool],
        convert: Mapping[str, Callable[[Any], nn.Module]],
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.nf4, self.convert = nf4, convert
        self.linears = set(quantizable_linears(model))
        # Patterns of the tensors that the class keeps in fp32. No public name has them.
        self.in_fp32 = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]

    def place(self, name: str, tensor: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(path)
        empty = getattr(module, leaf)
        if tensor.shape != empty.shape:
            raise LaunchError(
                f"{name} has the shape {list(tensor.shape)} in the weights, and config.json needs "
                f"{list(empty.shape)}. Restore the config that came with these weights."
            )
        is_wide = any(re.search(pattern, name) for pattern in self.in_fp32)
        dtype = torch.float32 if is_wide else empty.dtype
        if name not in self.nf4:
            tensor = tensor.to(self.device, dtype).contiguous()
            if isinstance(empty, nn.Parameter):
                tensor = nn.Parameter(tensor, empty.requires_grad)
            setattr(module, leaf, tensor)
            if leaf == "weight" and path in self.convert:
                self.model.set_submodule(path, self.convert[path](module))
        elif tensor.dim() == 3:
            self.hold(name, quantized.nf4_experts(tensor.to(dtype), self.device))
        else:
            rows = tensor.T if self.nf4[name] else tensor
            self.hold(name, quantized.nf4_weight(rows.to(dtype), self.device))

    def takes_4bit(self, name: str) -> bool:
        path = name.rpartition(".")[0]
        return path in self.linears or skeleton.is_experts(self.model.get_submodule(path))

    def hold(self, name: str, packed: Any) -> None:
        path, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(packed, quantized.PackedExperts):
            # PEFT reads the shape and device from a parameter. This one takes no memory.
            nan = torch.tensor(torch.nan, dtype=self.dtype, device=self.device)
            stand_in: Any = nn.Parameter(nan.expand(getattr(module, leaf).shape), False)
            stand_in.packed = packed
            setattr(module, leaf, stand_in)
        else:
            self.model.set_submodule(path, quantized.linear_4bit(module, packed, self.dtype))
            self.model.is_loaded_in_4bit = True  # PEFT then picks its layer for bitsandbytes
