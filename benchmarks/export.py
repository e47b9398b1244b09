"""Each export of a LoRA run, on small and large Llamas: time, bytes written and peak memory.

    python -m benchmarks.export [--layers 2 16 32] [--folder DIR]

Each export is a `launch export` of its own, start-up and reading back included. The last column
is the time added for each gigabyte added since the size before: it should stay level.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN, INTERMEDIATE = 1536, 4096  # 25 million parameters a layer
EXPORTS = {
    "merged bf16": ["--format", "merged"],
    "gguf f16": ["--format", "gguf"],
    "gguf bf16": ["--format", "gguf", "--dtype", "bf16"],
    "gguf q8_0": ["--format", "gguf", "--dtype", "q8_0"],
    "megatron": ["--format", "megatron"],
}


def build_run(run: Path, layers: int) -> None:
    """A finished bf16 run. Its layers are copies of one, which is quicker than random weights."""
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    from launcher.preflight import inspect, write_repaired
    from launcher.tokenizer import Tokenizer
    from tests.tiny import tiny_model

    shape = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 128}
    source = tiny_model(run / "source", **shape, **heads)
    model = AutoModelForCausalLM.from_pretrained(source)
    lora = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(run / "final")
    for path in (source / "model.safetensors", run / "final/adapter_model.safetensors"):
        repeated = {
            name.replace("layers.0.", f"layers.{layer}."): tensor.to(torch.bfloat16)
            for name, tensor in load_file(path).items()
            for layer in range(layers)
        }
        path.unlink()
        save_file(repeated, path, {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    write_repaired(inspect(source), run / "base")
    Tokenizer.load(run / "base").write(run / "final")
    (run / "final/launch.json").write_text('{"method": "lora", "precision": "bf16"}')
    (run / "recipe.yaml").write_text("{model: source, output: run, data: {path: data.jsonl}}")
    os.sync()


def measure(run: Path, options: list[str]) -> tuple[float, int, int]:
    """Seconds, bytes written and peak bytes of memory."""
    out = run / "export"
    command = [sys.executable, "-m", "launcher", "export", str(run), *options, "--out", str(out)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(output.decode())
    written = sum(path.stat().st_size for path in out.iterdir())
    shutil.rmtree(out)
    return seconds, written, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 16, 32])
    parser.add_argument("--folder", type=Path, help="where to work; the largest needs 4 GB")
    parser.add_argument("--build", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.build:
        build_run(arguments.build, arguments.layers[0])
        return
    print(
        f"{'export':12} {'layers':>6} {'written MB':>10} {'seconds':>8} {'peak MB':>8} {'s/GB':>6}"
    )
    previous: dict[str, tuple[float, int]] = {}
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            # Built in another process, since a child's peak memory starts from its parent's.
            build = ["-m", "benchmarks.export", "--build", folder, "--layers", str(layers)]
            subprocess.run([sys.executable, *build], check=True, capture_output=True)
            for name, options in EXPORTS.items():
                seconds, written, peak = measure(Path(folder), options)
                seconds_before, written_before = previous.get(name, (0, written))
                added = (written - written_before) / 1e9
                slope = f"{(seconds - seconds_before) / added:.1f}" if added else ""
                previous[name] = seconds, written
                figures = f"{written / 1e6:10.1f} {seconds:8.1f} {peak / 1e6:8.0f}"
                print(f"{name:12} {layers:6} {figures} {slope:>6}", flush=True)


if __name__ == "__main__":
    main()
