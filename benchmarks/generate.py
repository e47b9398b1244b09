"""`launch generate` against stock PEFT, one row at a time and in padded batches.

    python -m benchmarks.generate [--rows 200] [--max-tokens 16] [--batches 1 16 64]

Short rows behind a shared system prompt, greedy, in fp32, with a LoRA adapter of random weights.
Each time is that of a whole process, start-up included. The answers must be the same.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from itertools import batched, islice, permutations
from pathlib import Path

TICKETS = Path(__file__).parents[1] / "docs/tickets.csv"


def build(folder: Path, model_name: str, count: int, shots: int) -> None:
    """A finished run, and rows.jsonl. The system prompt shows `shots` labelled tickets."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from launcher.preflight import inspect, write_repaired
    from launcher.tokenizer import Tokenizer

    with TICKETS.open() as file:
        tickets = list(csv.DictReader(file))
    shown = "\n".join(f"{row['Message']} -> {row['Label']}" for row in tickets[:shots])
    system = f"Label the support ticket: account, billing, bug or delivery. Examples:\n{shown}"
    pairs = islice(permutations([row["Message"] for row in tickets[shots:]], 2), 0, None, 7)
    rows = [{"system": system, "prompt": " ".join(pair)} for pair in islice(pairs, count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    base, final = folder / "base", folder / "final"
    write_repaired(inspect(model_name), base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    torch.manual_seed(0)
    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    model.save_pretrained(final)
    Tokenizer.load(base).write(final)
    (final / "launch.json").write_text('{"method": "lora", "precision": "fp32"}')
    (folder / "recipe.yaml").write_text("{model: source, output: run, data: {path: rows.jsonl}}")


def stock(folder: Path, batch_size: int, max_tokens: int, out: Path) -> None:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "final", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    model = PeftModel.from_pretrained(model, folder / "final")
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    chats = [
        [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}]
        for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    ]
    with out.open("w") as file:
        for batch in batched(chats, batch_size, strict=False):
            inputs = tokenizer.apply_chat_template(
                list(batch), add_generation_prompt=True, padding=True, return_tensors="pt"
            ).to(model.device)
            ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
            new = ids[:, inputs["input_ids"].shape[1] :]
            for answer in tokenizer.batch_decode(new, skip_special_tokens=True):
                print(json.dumps({"answer": answer}), file=file)


def timed(out: Path, *arguments: object) -> tuple[float, list[str]]:
    started = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments), "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds = time.perf_counter() - started
    return seconds, [json.loads(line)["answer"] for line in out.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--shots", type=int, default=10, help="about 14 tokens of prompt each")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--stock", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stock:
        stock(options.stock, options.batches[0], options.max_tokens, options.out)
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder, limit = Path(temporary), ("--max-tokens", options.max_tokens)
        build(folder, options.model, options.rows, options.shots)
        command = ("launcher", "generate", folder, "--data", folder / "rows.jsonl", *limit)
        ours, answers = timed(folder / "ours.jsonl", *command)
        print(f"{'':24} {'seconds':>8} {'ratio':>6} {'same answers':>13}")
        print(f"{'launch generate':24} {ours:8.1f}", flush=True)
        for size in options.batches:
            command = ("benchmarks.generate", "--stock", folder, "--batches", size, *limit)
            seconds, theirs = timed(folder / "stock.jsonl", *command)
            same = sum(a == b for a, b in zip(answers, theirs, strict=True))
            figures = f"{seconds:8.1f} {seconds / ours:5.1f}x {f'{same} of {len(answers)}':>13}"
            print(f"{f'stock PEFT, batch of {size}':24} {figures}", flush=True)


if __name__ == "__main__":
    main()
