"""The bookkeeping of a conversion: each setting is carried over, not needed, or named as lost."""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.errors import LaunchError
from launcher.recipe.document import dotted
from launcher.recipe.load import assign, recipe_text
from launcher.recipe.mistakes import describe
from launcher.recipe.schema import Recipe

# Speed, memory, logging and loading, which launch settles itself. None alters the result.
NOT_NEEDED = """
    *_attention flash_attn attn_implementation *liger* cut_cross_entropy lora_*_kernel tf32
    torch_compile gradient_checkpointing* activation_checkpointing activation_offloading pad_to_*
    padding_free *num_workers dataloader_* dataset_num_proc dataset_processes dataset_prepared_path
    overwrite_cache model_type tokenizer_type use_fast_tokenizer tokenizer_use_fast strict ddp_*
    is_*_derived_model local_rank do_train do_eval plot_loss log_level logging_strategy
    *eval_batch_size eval_sample_packing remove_unused_columns lora_task_type resize_vocab
"""
REASONS = {
    "*packing": "a step here is a number of examples, so with packing yours held more of them: "
    "raise train.global_batch_size to match",
    "train_on_*": "only answers are trained on",
    "load_in_8bit": "8-bit weights are not offered; `method: qlora` has 4-bit ones",
    "eval*": "evaluation runs before training, at each checkpoint and at the end",
    "save*": "checkpoints come every `checkpoint.every` steps, or by time, and always resume",
    "resume_from_checkpoint": "the same command always resumes its own run",
    "overwrite_output_dir": "pass --overwrite to discard a run",
    "*hub*": "nothing is uploaded",
    "special_tokens": "the preflight settles these from the model's vocabulary",
    "*_token": "the preflight settles these from the model's vocabulary",
    "fsdp*": "sharding is by ZeRO: see run.zero",
    "adam_*": "AdamW has betas 0.9 and 0.999, and eps 1e-8",
    "*modules_to_save": "only adapters and the rows of new tokens are trained",
}
PLACEHOLDER = "PUT-YOUR-DATA-HERE.jsonl"


@dataclass
class Conversion:
    path: Path
    tool: str
    unread: dict[str, Any]
    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    """Our dotted key -> their key, and the value."""
    lost: dict[str, str] = field(default_factory=dict)
    unneeded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recipe: Recipe = field(init=False)

    def take(self, key: str, default: Any = None) -> Any:
        return self.unread.pop(key, default)

    def text_of(self, key: str, default: str = "") -> str:
        return str(self.take(key, default))

    def flag(self, key: str) -> bool:
        return self.text_of(key).lower() in ("true", "yes", "on")

    def number(self, key: str, default: float = 0) -> float:
        value = self.take(key, default)
        try:
            if abs(float(value)) < 2**53:
                return float(value)
        except (TypeError, ValueError):
            pass
        raise LaunchError(f"{self.path}: {key}: should be a number, not {value!r:.80}.")

    def find(self, name: str) -> Path:
        """A file that the config names, from here or from any folder above the config."""
        places = (folder / name for folder in [Path(), *self.path.absolute().parents])
        return next((path for path in places if path.is_file()), Path(name))

    def put(self, ours: str, value: Any, theirs: str) -> None:
        if value not in (None, "", [], {}):
            self.settings[ours] = theirs, value

    def carry(self, theirs: str, ours: str, default: Any = None) -> None:
        """`default` is the other tool's, where it is not ours."""
        self.put(ours, self.take(theirs, default), theirs)

    def finish(self) -> None:
        for key, value in self.unread.items():
            if str(value).lower() in ("false", "none") or _matching(key, NOT_NEEDED.split()):
                self.unneeded.append(key)
            else:
                self.lost[key] = REASONS.get(
                    _matching(key, list(REASONS)), "there is no such setting"
                )
        try:
            self.recipe = self._validated()
        except ValidationError as error:
            for wrong, sentence in describe(error, len(self.settings)).items():
                for key in [
                    key for key in self.settings if f"{key}.".startswith(f"{dotted(wrong)}.")
                ]:
                    self.lost[self.settings.pop(key)[0]] = f"{key} {sentence.rstrip('.')}"
            self.recipe = self._validated()
        if self.recipe.data.path == PLACEHOLDER:
            self.notes.append("No data set could be carried over. Set data.path.")

    def _validated(self) -> Recipe:
        values = {
            "model": "PUT-YOUR-MODEL-HERE",
            "output": "runs/first",
            "data": {"path": PLACEHOLDER},
        }
        for key, (_, value) in self.settings.items():
            assign(values, tuple(key.split(".")), value)
        return Recipe.model_validate(values)

    def report(self) -> list[str]:
        lines = [f"From the {self.tool} config {self.path.name}.", *self.notes]
        if self.lost:
            lines += ["Not carried over:", *(f"  {key}: {why}" for key, why in self.lost.items())]
        if self.unneeded:
            lines += ["Not needed:", *(f"  {key}" for key in self.unneeded)]
        return ["".join(c if c.isprintable() else " " for c in line) for line in lines]

    def text(self) -> str:
        comments = "".join(f"# {line}\n" for line in self.report())
        return comments + recipe_text(self.recipe, defaults=False)


def _matching(key: str, patterns: list[str]) -> str:
    return next((pattern for pattern in patterns if fnmatch(key, pattern)), "")
