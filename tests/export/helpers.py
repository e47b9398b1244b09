"""Runs made with stock PEFT, tokenizers of each kind, and the real llama.cpp."""

import io
import json
import os
import random
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import yaml
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from launcher.preflight import inspect, write_repaired
from tests.families import family_model, stock_model
from tests.tiny import SPECIALS, sentence, tiny_model, tokenizer_json

TOOLS = sorted(Path(__file__).parents[2].glob(".tools/*/bin"))
SEARCH_PATH = os.pathsep.join([*map(str, TOOLS), os.environ.get("PATH", "")])
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-completion", path=SEARCH_PATH), reason="run .ci/install-llama-cpp"
)
BEGIN, END, TURN_START, TURN_END = map(Tokenizer.from_str(tokenizer_json()).token_to_id, SPECIALS)
IDS = torch.tensor([[BEGIN, 5, 70, 300, TURN_START, TURN_END, 12, 290, END, 41]])


def load(folder, **options):
    is_wrapper = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    auto_class = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, **{"dtype": torch.float32} | options)


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def lively_model(folder, model_type="llama", **settings):
    """A tiny model whose every tensor matters: large weights, and biases and norms of their own."""
    tiny_model(folder, model_type, **{"initializer_range": 0.2} | settings)
    model = load(folder)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def four_bit_config(dtype=torch.float32):
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **nf4)


def add_adapter(base, out, *, four_bit=False, dtype=torch.float32, **lora):
    """Save an adapter of random weights, and return the model that has it on."""
    options = {"dtype": dtype}
    if four_bit:
        options["quantization_config"] = four_bit_config(dtype)
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | lora)
    model = get_peft_model(load(base, **options), config).eval()
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out, save_embedding_layers=False)
    # As in training: in evaluation mode, bitsandbytes may switch to a bf16 kernel on a CPU.
    return model.train() if four_bit else model


def make_run(source, run, *, precision="fp32", system=None, **adapter):
    """A finished run around a stock adapter. The source is deleted, as no run needs it twice."""
    run.mkdir()
    write_repaired(inspect(str(source)), run / "base")
    shutil.rmtree(source)
    model = add_adapter(run / "base", run / "final", **adapter)
    method = "qlora" if adapter.get("four_bit") else "lora"
    for pattern in ("tokenizer*", "chat_template.jinja", "generation_config.json"):
        for path in (run / "base").glob(pattern):
            shutil.copyfile(path, run / "final" / path.name)
    (run / "final/launch.json").write_text(json.dumps({"method": method, "precision": precision}))
    data = {"path": "data.jsonl", "system": system}
    recipe = {"model": str(source), "output": str(run), "method": method, "data": data}
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return model


@cache
def sentencepiece_model(**options):
    rng, model = random.Random(0), io.BytesIO()
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "vocab_size": 320,
        "hard_vocab_limit": False,
    }
    sentences = (sentence(rng) for _ in range(300))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, minloglevel=2, **settings | options
    )
    return model.getvalue()


def sentencepiece_folder(folder, spare_rows=0, **options):
    """A tiny Llama that has only tokenizer.model."""
    content = sentencepiece_model(**options)
    size = sentencepiece.SentencePieceProcessor(model_proto=content).get_piece_size()
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    lively_model(folder, vocab_size=size + spare_rows, **ids)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(content)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def stored_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def llama(program, model, *arguments, text=""):
    command = [shutil.which(program, path=SEARCH_PATH), "-m", model, *arguments]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_ids(model, text):
    return json.loads(llama("llama-tokenize", model, "--ids", "--stdin", "--no-escape", text=text))


EXACT = ("--threads", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def llama_logits(model, text):
    """The logits after the last token of `text`."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ("--save-logits", "--logits-output-dir", folder)
        llama("llama-debug", model, "--prompt", text, "--ctx-size", "512", *saving, *EXACT)
        [path] = [path for path in Path(folder).glob("*.bin") if "tokens" not in path.name]
        return torch.from_numpy(np.fromfile(path, np.float32))


def llama_greedy(model, text, count):
    with tempfile.NamedTemporaryFile("w") as prompt:
        prompt.write(text + "\n")  # llama.cpp drops a file's last newline
        prompt.flush()
        greedy = ("--temp", "0", "--n-predict", str(count), "--ctx-size", "512")
        plain = ("--no-conversation", "--no-display-prompt", "--no-escape", "--special")
        return llama("llama-completion", model, "--file", prompt.name, *greedy, *plain, *EXACT)


def family_run(folder, family, lora=None, **settings):
    """A finished run on one of today's families, with adapters on its text layers and experts."""
    source = family_model(folder / "source", family, "float32", **settings)
    model = stock_model(source)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases of their own
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(source)
    text = set(model.get_decoder().modules())
    linears = [n for n, m in model.named_modules() if m in text and type(m) is torch.nn.Linear]
    experts = [n for n, p in model.named_parameters() if ".experts." in n and p.ndim == 3]
    targets = {"target_modules": linears, "target_parameters": experts or None}
    return make_run(source, folder / "run", **targets | (lora or {}))
