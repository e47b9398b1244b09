"""What a trained model folder holds: an adapter or full weights, a tokenizer and settings."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from peft import get_peft_model_state_dict
from torch import Tensor, nn

from launcher.data import open_data, trained_prompting
from launcher.files import json_bytes
from launcher.model.companions import read_companions
from launcher.model.conversion import Conversion
from launcher.model.loader import open_folder
from launcher.model.provenance import Provenance
from launcher.model.published import without_quantization
from launcher.model.weights import DTYPES, LazyTensor
from launcher.model.writer import write_file, write_shards
from launcher.plan.planner import Plan
from launcher.run.folder import RunFolder
from launcher.tokenizer import Tokenizer
from launcher.train.adapters import rounds_experts
from launcher.train.engine.sharding import gathered
from launcher.train.objective import Objective

Master = Callable[[nn.Parameter], Tensor]  # a trained parameter, whole and in fp32


class ResultWriter:
    """Fills `final/`, `best/` or a checkpoint. The tokenizer and settings come from memory."""

    def __init__(self, run: RunFolder, plan: Plan, objective: Objective, master: Master) -> None:
        self.run, self.plan, self.objective, self.master = run, plan, objective, master
        self.recipe = plan.job.recipe
        self.tokenizer = Tokenizer.load(run.base)
        self.settings = _settings_files(run, plan)
        recipe, precision = self.recipe, plan.choices.precision
        prompting = asdict(trained_prompting(recipe, open_data(run.data)))
        self.provenance = Provenance(
            recipe.method, precision, recipe.model, prompting, rounds_experts(recipe)
        )

    def write(self, folder: Path | None) -> None:
        """Every rank calls this, since weights may have to be gathered. One has a folder."""
        if self.recipe.method == "full":
            write_shards(self._weights(), folder, "model")
        else:
            self._write_adapter(folder)
        if folder:
            self.tokenizer.write(folder)
            for name, content in self.settings.items():
                (folder / name).write_bytes(content)

    def _weights(self) -> Iterator[tuple[str, Tensor | LazyTensor]]:
        """The base's tensors under their stored names, with the trained values.

        Those that training does not load are copied: towers, and layers for speculative decoding.
        """
        stored = open_folder(self.run.base, self.recipe.trust_remote_code)[1]
        conversion = Conversion(self.plan.job.shape.model, stored)
        live = self.objective.model.state_dict(keep_vars=True)
        trained = {
            name: LazyTensor(base.shape, live[name].dtype, partial(self._whole, live[name]))
            for name, base in conversion.parameters.items()
        }
        tied = self.objective.model.all_tied_weights_keys  # some bases store a tied head too
        repeats = {id(trained[name]) for name in trained if tied.get(name) in trained}
        for name, tensor in (conversion.stored_with(trained) or trained).items():
            if tensor is stored.get(name):
                yield name, tensor
            elif id(tensor) not in repeats:
                yield name, tensor.load()  # on every rank, since it may gather

    def _whole(self, tensor: Tensor) -> Tensor:
        if self.plan.choices.zero < 3:
            return tensor.detach()
        with gathered([tensor]):
            return tensor.detach().clone()

    def _write_adapter(self, folder: Path | None) -> None:
        objective = self.objective
        masters = {p: self.master(p).cpu() for p in objective.parameters() if p.requires_grad}
        if not folder:
            return
        named = objective.model.named_parameters(remove_duplicate=False)
        tensors = {name: masters[p] for name, p in named if p in masters}
        if objective.adapters is not None:
            tensors |= objective.bank.views(masters[objective.adapters])
        tensors = get_peft_model_state_dict(objective.model, tensors, save_embedding_layers=False)
        write_file(folder / "adapter_model.safetensors", tensors)
        config = objective.model.peft_config["default"].to_dict()
        config |= {
            "base_model_name_or_path": str(self.run.base.absolute()),
            "inference_mode": True,
            "target_modules": sorted(config["target_modules"] or ()),
        }
        if config["target_parameters"]:
            config["lora_dropout"] = 0.0  # or PEFT would refuse to load it
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=sorted))


def _settings_files(run: RunFolder, plan: Plan) -> dict[str, bytes]:
    base, recipe, precision = run.base, plan.job.recipe, plan.choices.precision
    contents = read_companions(base)
    contents |= {path.name: path.read_bytes() for path in base.glob("generation_config.json")}
    if recipe.method == "full":
        config = without_quantization(json.loads((base / "config.json").read_bytes()))
        dtype = str(DTYPES[precision]).removeprefix("torch.")
        contents["config.json"] = json_bytes(config | {"dtype": dtype, "torch_dtype": dtype})
    return contents
