"""An adapter for the original model, rather than for the run's repaired copy of it."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from launcher.errors import LaunchError
from launcher.export import stacking
from launcher.export.accessories import write_accessories
from launcher.export.destination import Exported, differs, new_folder
from launcher.export.lora import PREFIX, TOKEN_ROWS, Lora, read_lora
from launcher.export.weights import base_tensors, finite_as
from launcher.files import json_bytes
from launcher.inference.result import Result
from launcher.model import adapter as adapters
from launcher.model.provenance import PRIVATE_PROMPTING
from launcher.model.writer import write_file
from launcher.preflight.record import Record, source_changes
from launcher.run.folder import MERGED_ADAPTER

USE_MERGED = "Use `--format merged`."


def export_adapter(result: Result, out: Path) -> Exported:
    if result.adapter is None:
        raise LaunchError(f"--format adapter: this is a whole model, not an adapter. {USE_MERGED}")
    if not result.run and not result.provenance.method:
        raise LaunchError(
            f"--format adapter: {result.adapter} was not trained by launch, so it already names "
            "its own base. Use the folder as it is."
        )
    with new_folder(out) as draft:
        options, count = write_adapter(result, draft)
        write_accessories(result, draft, "adapter", options[adapters.BASE_KEY])
    proof = (
        f"an adapter for {options[adapters.BASE_KEY]}, whose {count} tensors read back as written"
    )
    return Exported([out], proof, _notes(result, options))


def write_adapter(result: Result, folder: Path) -> tuple[dict[str, Any], int]:
    """Write PEFT's two files. Returns the adapter's options and its number of tensors."""
    assert result.adapter
    lora, record = read_lora(result.adapter), Record.read(result.base)
    options, tensors = dict(lora.options), {name: t.load() for name, t in lora.tensors.items()}
    new_rows = {*record.rows_to_train, *record.untrained_rows}
    if result.origin.starts_from_result:
        earlier = _earlier_adapter(result, lora)
        shared, tensors = stacking.stacked(earlier, lora)
        options |= shared | {
            key: earlier.options.get(key) for key in (adapters.BASE_KEY, "revision")
        }
        for key in earlier.tensors:
            if key.endswith(TOKEN_ROWS):
                new_rows.update(earlier.token_rows(key.removesuffix(TOKEN_ROWS)))
    else:
        original = result.provenance.model or (result.recipe and result.recipe.model)
        options[adapters.BASE_KEY] = str(original or adapters.find_base(result.adapter))
        options["revision"] = result.origin.revision or options.get("revision")
    if new_rows:
        options["trainable_token_indices"], rows = _token_rows(result, lora, new_rows)
        tensors |= rows
    tensors = {PREFIX + name: finite_as(name, t, t.dtype) for name, t in tensors.items()}

    write_file(folder / adapters.ENTRIES[0], tensors)
    for name, tensor in load_file(folder / adapters.ENTRIES[0]).items():
        if not tensor.equal(tensors[name]):
            raise differs(folder, name)
    (folder / adapters.CONFIG).write_bytes(json_bytes(options))
    return options, len(tensors)


def _earlier_adapter(result: Result, lora: Lora) -> Lora:
    """The adapter that the run began with, if it and the run's own can be written as one."""
    folder = result.run.base / MERGED_ADAPTER if result.run else None
    if folder and adapters.is_adapter(folder) and not result.is_qlora:
        earlier = read_lora(folder)
        if all(stacking.can_stack(each, result.shape.model) for each in (earlier, lora)):
            return earlier
    raise LaunchError(
        f"--format adapter: this was trained on top of another result, {result.provenance.model}. "
        "The two make one adapter only from the run's folder, and if both are LoRA on linear "
        f"layers, not QLoRA. {USE_MERGED}"
    )


def _token_rows(
    result: Result, lora: Lora, repaired: set[int]
) -> tuple[dict[str, list[int]], dict[str, torch.Tensor]]:
    """PEFT's `trainable_token_indices`, and their rows: as trained, or else as repaired."""
    from launcher.model.conversion import Conversion

    model = result.shape.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(head, "bias", None) is not None:
        raise LaunchError(
            f"--format adapter: the repair gave {len(repaired)} tokens new rows in the output "
            f"head and its bias, and a PEFT adapter cannot hold rows of a bias. {USE_MERGED}"
        )
    parameters = Conversion(model, base_tensors(result)).parameters
    indices, tensors = {}, {}
    for name, module in model.named_modules():
        if module is embedding or (module is head and head.weight is not embedding.weight):
            trained = lora.token_rows(name)
            indices[name] = sorted({*repaired, *trained})
            rows = parameters[f"{name}.weight"].load()[indices[name]].float()
            if trained:
                places = [indices[name].index(row) for row in trained]
                rows[places] = lora.tensors[name + TOKEN_ROWS].load().float()
            tensors[name + TOKEN_ROWS] = rows
    return indices, tensors


def _notes(result: Result, options: dict[str, Any]) -> list[str]:
    notes, original = [], options[adapters.BASE_KEY]
    if result.run and not result.origin.starts_from_result:
        notes += [
            f"{change} since the run began. The adapter fits the model as it was then."
            for change in source_changes(original, result.run.base)[:1]
        ]
    if Path(original).is_absolute():
        notes.append(
            f"The original model is a local folder, and {adapters.CONFIG} holds its path. To share "
            f"the adapter, set `{adapters.BASE_KEY}` there to the model's Hub id or its new place."
        )
    if options.get("trainable_token_indices"):
        size = result.tokenizer.backend.get_vocab_size()
        notes.append(
            "The adapter carries embedding rows of new tokens. If the original model has fewer "
            f"than {size:,} rows, call resize_token_embeddings({size}) first, as PEFT's "
            "AutoPeftModelForCausalLM does. vLLM refuses such adapters: give it `--format merged`."
        )
    if result.is_qlora:
        notes.append("It was trained by QLoRA, so it fits best on the model loaded in 4-bit NF4.")
    if result.prompting.system:
        notes.append(
            f"It expects the system prompt of training. That is in {PRIVATE_PROMPTING}, which "
            "`hf upload` leaves out."
        )
    return notes
