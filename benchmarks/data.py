"""Preparing data: beside TRL, at scale, on a long conversation, and from the cache.

    python -m benchmarks.data GSM8K.jsonl [--scale | --preview]

The file needs `question` and `answer` columns. Its rows are repeated up to the count wanted, each
with its own number in both texts, so that no row equals another. Imports and loading the tokenizer
are outside the timings of both tools; reading the file and writing the result are inside.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from launcher.data import prepare_data
from launcher.preflight import inspect
from launcher.recipe.schema import DataSettings, TokenizerSettings
from launcher.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 5
CONTEXT = 2**17  # so that the long conversation is kept whole


def exchanges(source, count):
    rows = [json.loads(line) for line in source.read_text("utf-8").splitlines()]
    for number, row in enumerate(islice(cycle(rows), count)):
        yield (
            {"role": "user", "content": f"{number}. {row['question']}"},
            {"role": "assistant", "content": f"{number}. {row['answer']}"},
        )


def write_rows(path, source, count):
    """As conversational prompt and completion: TRL then masks the prompt, as we do."""
    with path.open("w") as file:
        for question, answer in exchanges(source, count):
            file.write(json.dumps({"prompt": [question], "completion": [answer]}) + "\n")
    return path


def ours(path, files, folder):
    os.environ["LAUNCH_CACHE"] = tempfile.mkdtemp(dir=folder.parent)  # empty, so that it misses
    tokenizer = Tokenizer(files)
    tokenizer.backend.encode("")
    settings = DataSettings(path=str(path))
    start = time.perf_counter()
    dataset = prepare_data(settings, tokenizer, context_length=CONTEXT, seed=0, folder=folder)
    seconds = time.perf_counter() - start
    # getrusage would count the peak of the process that started this one.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return seconds, int(dataset.train.token_counts.sum()), peak


def trl(path, files, folder):
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    multiprocessing.set_start_method("fork", force=True)  # as in a user's script
    folder.mkdir()
    Tokenizer(files).write(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    arguments = SFTConfig(
        str(folder), dataset_num_proc=2, max_length=CONTEXT, use_cpu=True, bf16=False, report_to=[]
    )
    spent = []

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *args, **kwargs):
            start = time.perf_counter()
            prepared = super()._prepare_dataset(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return prepared

    start = time.perf_counter()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(folder / "cache"))
    spent.append(time.perf_counter() - start)
    model = transformers.LlamaForCausalLM(config)
    trainer = Timed(model, arguments, train_dataset=rows, processing_class=tokenizer)
    return sum(spent), sum(map(len, trainer.train_dataset["input_ids"])), None


def measure(title, tool, *arguments):
    """Each measurement has a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, tokens, peak = pool.submit(tool, *arguments).result()
    memory = f"{peak / 1e6:.0f} MB" if peak else ""
    print(f"{title:<44}{seconds:>9.2f} s{tokens:>14,}{memory:>13}", flush=True)
    return seconds


def preview_and_plan(source, count, work):
    """As a user runs them: how soon a preview shows examples, and whether work is done twice."""
    write_rows(work / "rows.jsonl", source, count)
    recipe = {"model": MODEL, "output": "run", "data": {"path": "rows.jsonl"}}
    (work / "recipe.yaml").write_text(json.dumps(recipe | {"train": {"max_steps": 1}}))

    def run(cache, *arguments):
        command = [sys.executable, "-m", "launcher", *arguments, "recipe.yaml"]
        environment = os.environ | {"LAUNCH_CACHE": str(work / cache)}
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=work, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            shown = [time.perf_counter() - start for line in process.stdout if line[:2] == "──"]
        assert process.returncode == 0
        examples = f", its examples shown after {shown[-1]:.1f} s" if shown else ""
        print(f"launch {arguments[0]}: {time.perf_counter() - start:.1f} s{examples}", flush=True)
        (ids,) = (work / cache).glob("data/*/ids.bin")
        return ids.stat().st_ino, ids.stat().st_mtime_ns

    run("for-preview", "preview")
    planned = run("for-plan", "plan")
    summary = next((work / "for-plan").glob("data/*/summary.json"))
    # A cache is touched when it is used.
    used = summary.parent.stat().st_mtime_ns
    reused = run("for-plan", "run") == planned and summary.parent.stat().st_mtime_ns > used
    print(f"The launch after the plan {'tokenized nothing' if reused else 'tokenized again'}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="JSONL with question and answer, such as GSM8K")
    parser.add_argument("--rows", type=int, default=7473, help="rows for the comparison with TRL")
    parser.add_argument(
        "--scale",
        type=int,
        nargs="?",
        const=100_000,
        metavar="ROWS",
        help="also prepare this many rows (100,000), and ten times as many; takes minutes",
    )
    parser.add_argument(
        "--preview", action="store_true", help="only time preview, plan and launch on 200,000 rows"
    )
    options = parser.parse_args()
    if options.preview:
        with tempfile.TemporaryDirectory() as scratch:
            preview_and_plan(options.source, 200_000, Path(scratch))
        return
    files = dict(inspect(MODEL, TokenizerSettings(), download_weights=False).tokenizer.files)
    qwen3 = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"

    print(f"{'':<44}{'time':>11}{'tokens':>14}{'peak memory':>13}")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        path = write_rows(work / "rows.jsonl", options.source, options.rows)
        ratios = []
        for turn in range(REPEATS):
            folders, rows = (work / f"trl-{turn}", work / f"ours-{turn}"), f"{options.rows:,} rows"
            theirs = measure(f"TRL, 2 processes, {rows}", trl, path, files, folders[0])
            ratios.append(theirs / measure(f"launch, {rows}", ours, path, files, folders[1]))
        measure("launch again, from the cache", ours, path, files, folders[1])

        turns = [turn for pair in exchanges(options.source, 200) for turn in pair]
        path.write_text(json.dumps({"messages": turns}))
        measure("200 answers in one conversation", ours, path, files, work / "cache")
        rewriting = files | {"chat_template.jinja": qwen3.read_bytes()}
        measure("the same under Qwen3, as 200 sequences", ours, path, rewriting, work / "cache")

        for count in (options.scale, 10 * options.scale) if options.scale else ():
            write_rows(path, options.source, count)
            measure(f"launch, {count:,} rows", ours, path, files, work / "cache")
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"launch is {median(ratios):.1f} times as fast as TRL ({spread})")


if __name__ == "__main__":
    main()
