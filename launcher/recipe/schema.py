"""The recipe: every key, default and description, once."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
)

# What a terminal would act on. Tabs, line breaks and the ASCII separators are ordinary text.
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1b\x7f-\x84\x86-\x9f]")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


class Unclear(ValueError):
    """A value that is refused with this whole sentence, rather than with "should be ..."."""


def _refuse_control_characters(value: object) -> None:
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            _refuse_control_characters(part)
    elif isinstance(value, str | Path) and (found := CONTROL.search(str(value))):
        raise Unclear(
            f"holds the control character {found[0]!r}. Remove it, or use single quotes if you "
            "meant a backslash."
        )


def _ungrouped(value: object) -> object:
    """`10.000` is ten in some countries and ten thousand in others."""
    if isinstance(value, str) and GROUPED_DIGITS.fullmatch(value.strip().removeprefix("+")):
        digits = re.sub(r"\D", "", value)
        raise Unclear(f"{value} is ambiguous. Write a whole number in digits only, as in {digits}.")
    return value


def _location(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("a path or a name")
    if "\n" in text or "\r" in text:
        raise ValueError("one line of text")
    return os.path.expanduser(text)  # noqa: PTH111 (Path would also drop a leading ./)


def _folder(value: object) -> object:
    if not isinstance(value, str | Path):
        raise ValueError("a path")
    return _location(str(value))


def _not_a_number(text: str) -> str:
    if re.fullmatch(r"[-+]?[\d.,]+ ?%?", text):
        raise ValueError("a path")
    return text


def _memory_bytes(value: object) -> object:
    """Memory is sold in binary units, so a 24GB card holds 24 GiB."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])i?)?B?", str(value), re.IGNORECASE)
    if not match or (not match[2] and float(match[1]) < 2**20):
        raise ValueError("a size with its unit, such as 24GB")
    if (match[2] or "").upper() in "KM":
        _ungrouped(match[1])
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _switch(value: object) -> object:
    words = {"true": True, "yes": True, "false": False, "no": False}
    if isinstance(value, str) and not value.isprintable():
        raise ValueError("one line of text")
    return words.get(str(value).lower(), value)


def _unquoted_switch(value: object) -> object:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        raise Unclear(f"{value!r} in quotes is text, which a template takes as true. Unquote it.")
    return value


Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_ungrouped)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_ungrouped)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[str, AfterValidator(_location)]
Memory = Annotated[PositiveInt, BeforeValidator(_memory_bytes, json_schema_input_type=str | int)]
Names = Annotated[list[str], Field(min_length=1)]
OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z_-]+$")]
OptionValue = Annotated[str | int | bool, BeforeValidator(_switch)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*")
    @classmethod
    def _plain_text(cls, value: object) -> object:
        _refuse_control_characters(value)
        return value


class LoraSettings(Section):
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: Positive = 32
    """An adapter's output is scaled by alpha / rank."""
    dropout: Share = 0.0
    """Dropout on an adapter's input. Above 0, shared prefixes and fused layers are not used."""
    targets: Literal["all-linear"] | Names = "all-linear"
    """Every linear layer and expert but the head and routers, or names like `[q_proj, v_proj]`."""


class TokenizerSettings(Section):
    path: Location | None = None
    """The model's own; or a folder, a Hub id or a single vocabulary file."""
    chat_template: Location = "auto"
    """The model's own, else `alpaca`; or `alpaca`, `chatml` or a `.jinja` file."""
    chat_template_kwargs: dict[str, Annotated[JsonValue, AfterValidator(_unquoted_switch)]] = {}
    """Arguments for the template, such as `{enable_thinking: false}`. A row may override them."""
    add_tokens: list[str] = []
    """Tokens to add to the vocabulary. Their rows are trained, under LoRA too."""


class DataEntry(Section):
    """One data set of a mixture. What it leaves out comes from the `data` section."""

    path: Location
    """A file, folder, glob or Hub id."""
    weight: Positive = 1
    """How often an epoch takes each row; 0.25 takes a quarter of the rows."""
    split: str | None = None
    """The split of a Hub data set."""
    columns: dict[str, str] | None = None
    """Detected; or a mapping such as `{prompt: question, response: answer}`."""
    system: str | None = None
    """A system prompt for examples that have none."""
    limit: PositiveInt | None = None
    """Use only the first N rows of this data set."""


class DataSettings(Section):
    path: Location | Annotated[list[Location | DataEntry], Field(min_length=1)]
    """A file, folder, glob or Hub id, or a list of them. An entry may have settings of its own."""
    split: str = "train"
    """The split of a Hub data set."""
    columns: dict[str, str] | None = None
    """Detected; or a mapping such as `{prompt: question, response: answer}`."""
    system: str | None = None
    """A system prompt for examples that have none."""
    max_length: Auto | PositiveInt = "auto"
    """The most tokens in a sequence; `auto` is the model's context."""
    limit: PositiveInt | None = None
    """Use only the first N rows."""
    eval: Share | Annotated[Location, AfterValidator(_not_a_number)] = Field(
        0.0, union_mode="left_to_right"
    )
    """A share of the rows to hold out, or the path of evaluation data."""
    shuffle: bool = True
    """Whether each epoch has a new order."""


class TrainSettings(Section):
    epochs: Positive = 1
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """Train for this many steps, whatever `epochs` says."""
    global_batch_size: PositiveInt = 16
    """Examples per optimizer step, on any hardware."""
    gradient_accumulation: Auto | PositiveInt = "auto"
    """Micro-batches per rank and step. It changes speed and memory, never the result."""
    learning_rate: Auto | Positive = "auto"
    """The peak rate of AdamW; `auto` is 2e-4 with an adapter and 2e-5 for `full`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Share | PositiveInt = 0.03
    """A share of the steps or, from 1 up, a number of steps."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's decay. Biases and norm scales get none."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "int8"] = "auto"
    """`auto` is bf16 where it is fast, else fp16 on a GPU and fp32 on a CPU. `int8` is for LoRA."""
    optimizer: Literal["auto", "adamw", "adamw_8bit"] = "auto"
    """`auto` is exact AdamW wherever that fits, else AdamW with 8-bit moments."""
    eval_every: Auto | PositiveInt = "auto"
    """Steps between evaluations on `data.eval`."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a lower loss."""
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_ungrouped)] = 42
    """Decides the adapters' start, the order of examples, the held-out rows and dropout."""


class CheckpointSettings(Section):
    every: Auto | PositiveInt = "auto"
    """Steps between checkpoints; `auto` is every 10 minutes, or rarer if saves would cost 2%."""
    keep: PositiveInt = 2
    """How many checkpoints to keep."""


class RunSettings(Section):
    launcher: Literal["torchrun", "accelerate", "slurm"] = "torchrun"
    """What starts the workers."""
    processes: Auto | PositiveInt = "auto"
    """Workers per node; `auto` is one per GPU, or one on a CPU."""
    nodes: PositiveInt = 1
    """How many machines take part."""
    zero: Annotated[int, Field(ge=0, le=3)] = 2
    """DeepSpeed's ZeRO stage."""
    deepspeed: Location | None = None
    """A DeepSpeed JSON file of your own, laid over `configs/deepspeed.json`."""
    offload: Auto | bool = "auto"
    """Keep the optimizer in host memory; `auto` does so only if nothing else fits."""
    recompute: Auto | Literal["all"] | NonNegativeInt = "auto"
    """Layers whose activations are recomputed; `auto` is as few as memory allows."""
    gpu_memory: Auto | Memory = "auto"
    """A budget per GPU, such as `24GB` (read as GiB). `launch plan` needs no GPU for it."""
    host_memory: Auto | Memory = "auto"
    """A budget per node; `auto` is the memory available, cgroup limits included."""
    link_weights: bool = False
    """Hard-link a local model's weights into `RUN/base`. Rewriting them then ruins the run."""
    slurm: dict[OptionName, OptionValue] = {}
    """`partition`, `account`, `time`, `gpus_per_node`, and any other sbatch option."""


class ReportSettings(Section):
    every: PositiveInt = 1
    """Steps between progress lines in a log. `metrics.jsonl` always has every step."""
    tensorboard: bool = False
    """Also log to `RUN/tensorboard/`."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""


class Recipe(Section):
    model: Location
    """A folder or a Hub id; or a run, checkpoint or adapter to start from."""
    output: Annotated[Path, BeforeValidator(_folder)]
    """The run folder."""
    method: Literal["lora", "qlora", "full"] = "lora"
    """Train adapters, adapters on a 4-bit model, or every weight."""
    trust_remote_code: bool = False
    """Allow the model folder's own Python code to run."""
    lora: LoraSettings = LoraSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    data: DataSettings
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    run: RunSettings = RunSettings()
    report: ReportSettings = ReportSettings()

    @property
    def learning_rate(self) -> float:
        if self.train.learning_rate != "auto":
            return self.train.learning_rate
        return 2e-5 if self.method == "full" else 2e-4
