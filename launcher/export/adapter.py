"""An adapter for the original model, rather than for the run's repaired copy of it."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from launcher.errors import LaunchError
from launcher.export.accessories import write_accessories
from launcher.export.destination import Exported, differs, new_folder
from launcher.export.lora import PREFIX, TOKEN_ROWS, Lora, read_lora
from launcher.export.weights import base_tensors, finite_as
from launcher.files import json_bytes
from launcher.inference.result import PRIVATE_PROMPTING, Result
from launcher.model import adapter as adapters
from launcher.model.writer import write_file
from launcher.preflight.record import Record

USE_MERGED = "Use `--format merged`."


def export_adapter(result: Result, out: Path) -> Exported:
    original = _original_model(result)
    assert result.adapter
    lora = read_lora(result.adapter)
    tensors = {name: finite_as(name, t.load(), t.dtype) for name, t in lora.tensors.items()}
    options = lora.options | {adapters.BASE_KEY: original}
    if result.origin.revision:
        options["revision"] = result.origin.revision
    record = Record.read(result.base)
    if repaired := {*record.rows_to_train, *record.untrained_rows}:
        indices, rows = _token_rows(result, lora, repaired)
        options["trainable_token_indices"] = indices
        tensors |= rows
    tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}

    with new_folder(out) as draft:
        write_file(draft / adapters.ENTRIES[0], tensors)
        for name, tensor in load_file(draft / adapters.ENTRIES[0]).items():
            if not tensor.equal(tensors[name]):
                raise differs(out, name)
        (draft / adapters.CONFIG).write_bytes(json_bytes(options))
        write_accessories(result, draft, "adapter")
    proof = f"an adapter for {original}, whose {len(tensors)} tensors read back as written"
    return Exported([out], proof, _notes(result, original, options))


def _original_model(result: Result) -> str:
    if result.adapter is None:
        raise LaunchError(f"--format adapter: this is a whole model, not an adapter. {USE_MERGED}")
    original = result.provenance.model or (result.recipe and result.recipe.model)
    if result.origin.starts_from_result:
        raise LaunchError(
            f"--format adapter: this run began with the result of another, {original}, so its "
            f"adapter does not fit the original model. {USE_MERGED}"
        )
    if not result.run and not result.provenance.method:
        raise LaunchError(
            f"--format adapter: {result.adapter} was not trained by launch, so it already names "
            "its own base. Use the folder as it is."
        )
    return str(original or adapters.find_base(result.adapter))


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


def _notes(result: Result, original: str, options: dict) -> list[str]:
    notes = []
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
