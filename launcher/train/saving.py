"""Checkpoints and the final model. Each gets its tokenizer and settings from memory."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from time import monotonic

from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from launcher.files import aside, json_bytes, whole_folder
from launcher.model.writer import write_shards
from launcher.plan.planner import Plan
from launcher.report.card import model_card
from launcher.run.checkpoints import checkpoint_path, explain_write_errors, seal
from launcher.run.folder import RunFolder
from launcher.tokenizer import Tokenizer
from launcher.train.engine.ranks import Ranks
from launcher.train.engine.sharding import gathered
from launcher.train.engine.state import save_state, whole_tensor
from launcher.train.engine.zero import Engine

SHORTEST_INTERVAL = 600  # seconds
QUICK_SAVE = 2  # seconds; the last step gets a checkpoint if it takes no longer
INTERVAL_PER_SAVE = 60  # so that saving takes less than 2% of the time
ASSUMED_BYTES_PER_SECOND = 5e8  # until a save has been timed


class Saver:
    def __init__(self, run: RunFolder, plan: Plan, engine: Engine, ranks: Ranks) -> None:
        self.run, self.plan, self.engine, self.ranks = run, plan, engine, ranks
        self.recipe = plan.job.recipe
        self.tokenizer = Tokenizer.load(run.base)
        self.settings = _settings_files(run.base, plan)
        self.saved_at = monotonic()
        self.seconds = plan.checkpoint_bytes / ASSUMED_BYTES_PER_SECOND

    def is_due(self, step: int) -> bool:
        if self.recipe.checkpoint.every != "auto":
            return step % self.recipe.checkpoint.every == 0
        if step == self.plan.job.workload.steps and self.seconds < QUICK_SAVE:
            return True
        interval = max(SHORTEST_INTERVAL, INTERVAL_PER_SAVE * self.seconds)
        return self.ranks.leads and monotonic() - self.saved_at >= interval

    def checkpoint(self, step: int, skipped_in_a_row: int) -> None:
        started = monotonic()
        with explain_write_errors(self.run):
            draft = aside(checkpoint_path(self.run, step)) if self.ranks.leads else None
            if draft:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
            self._write_model(draft)
            save_state(self.engine, draft and draft / "state", skipped_in_a_row)
            if draft:
                seal(self.run, draft, step, self.recipe.checkpoint.keep)
        self.ranks.wait()
        self.saved_at = monotonic()
        self.seconds = self.saved_at - started

    def final(self, steps: int) -> None:
        with explain_write_errors(self.run), ExitStack() as stack:
            draft = stack.enter_context(whole_folder(self.run.final)) if self.ranks.leads else None
            self._write_model(draft)
            if draft:
                (draft / "README.md").write_text(model_card(self.recipe, steps=steps))
        self.ranks.wait()

    def _write_model(self, folder: Path | None) -> None:
        """Every rank calls this, since weights may have to be gathered. One has a folder."""
        if self.recipe.method == "full":
            write_shards(self._weights(), folder, "model")
        else:
            self._write_adapter(folder)
        if folder:
            self.tokenizer.write(folder)
            for name, content in self.settings.items():
                (folder / name).write_bytes(content)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        model = self.engine.objective.model
        # A tied head is the embedding again. Buffers that the model stores go along.
        once = dict(model.named_parameters()) | dict(model.named_buffers())
        stored = {name: once[name] for name in model.state_dict() if name in once}
        if self.engine.stage < 3:
            # Some architectures are laid out otherwise in memory than in their files.
            yield from revert_weight_conversion(model, stored).items()
            return
        for name, tensor in stored.items():
            with gathered([tensor]):
                yield name, tensor

    def _write_adapter(self, folder: Path | None) -> None:
        objective = self.engine.objective
        masters = {p: whole_tensor(self.engine, p).cpu() for p in self.engine.trained.values()}
        if not folder:
            return
        named = objective.model.named_parameters(remove_duplicate=False)
        tensors = {name: masters[p] for name, p in named if p in masters}
        if objective.adapters is not None:
            tensors |= objective.bank.split(masters[objective.adapters])
        tensors = get_peft_model_state_dict(objective.model, tensors, save_embedding_layers=False)
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        config = objective.model.peft_config["default"].to_dict()
        config |= {
            "base_model_name_or_path": str(self.run.base.absolute()),
            "inference_mode": True,
            "target_modules": sorted(config["target_modules"]),
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=sorted))


def _settings_files(base: Path, plan: Plan) -> dict[str, bytes]:
    method, precision = plan.job.recipe.method, plan.choices.precision
    paths = [base / "generation_config.json", *(base.glob("*.py") if method == "full" else [])]
    contents = {path.name: path.read_bytes() for path in paths if path.exists()}
    contents["launch.json"] = json_bytes({"method": method, "precision": precision})
    if method == "full":
        config = json.loads((base / "config.json").read_bytes())
        dtype = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[precision]
        contents["config.json"] = json_bytes(config | {"dtype": dtype, "torch_dtype": dtype})
    return contents
