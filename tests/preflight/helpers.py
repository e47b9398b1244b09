"""Steps that many of the preflight's tests share."""

import json

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.preflight import inspect, write_repaired


def written(folder, path):
    folder.write(path)
    return path


def repaired(source, out, settings=None, **options):
    write_repaired(inspect(source, settings), out, **options)
    return out


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def codes(diagnosis, severity="repair"):
    return {finding.code for finding in diagnosis.findings if finding.severity == severity}


def refusal(source, settings=None):
    diagnosis = inspect(source, settings)
    assert diagnosis.verdict == "refuse"
    return diagnosis.findings[-1]


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def stock_tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def stock_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def store(folder, path, form, dtype=torch.float32):
    """Write the folder with its weights in another form, and return the tensors."""
    tensors = {name: torch.tensor(array).to(dtype) for name, array in folder.tensors.items()}
    folder.tensors = {}
    folder.write(path)
    save, name = (
        (safetensors.torch.save_file, "model.safetensors")
        if "safe" in form
        else (torch.save, "pytorch_model.bin")
    )
    if form == "legacy":
        torch.save(tensors, path / name, _use_new_zipfile_serialization=False)
    elif "sharded" in form:
        homes = {key: f"part-{place % 2}-{name}" for place, key in enumerate(tensors)}
        for shard in set(homes.values()):
            save({key: tensors[key] for key in homes if homes[key] == shard}, path / shard)
        (path / f"{name}.index.json").write_text(json.dumps({"weight_map": homes}))
    else:
        save(tensors, path / name)
    return tensors
