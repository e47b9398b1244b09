"""One run of TRL's SFTTrainer on examples that are already tokenized. Writes its figures as JSON.

Usage: python -m benchmarks.trl_run JOB.json
"""

import gc
import json
import os
import sys
from pathlib import Path
from time import perf_counter

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.turns import take_turn
from launcher.plan.hardware import peak_host_memory

ON_GPU = torch.cuda.is_available()


class Stopwatch(TrainerCallback):
    """Times each step from the end of the one before, so that fetching batches counts."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_, **__) -> None:
        self.started = perf_counter()

    def on_step_end(self, *_, **__) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(perf_counter() - self.started)
        self.started = perf_counter()


def load(job: dict):
    dtype = getattr(torch, job["dtype"])
    options = {"dtype": dtype, "device_map": {"": "cuda" if ON_GPU else "cpu"}}
    if job["method"] == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model = AutoModelForCausalLM.from_pretrained(job["model"], **options)
    if job["method"] == "full":
        return model
    torch.manual_seed(42)  # the same adapters to start from
    config = LoraConfig.from_pretrained(job["adapter"])
    config.inference_mode = False
    return get_peft_model(model, config)


def loss_per_target(trainer: SFTTrainer) -> float:
    """The Trainer's own `eval_loss` weighs each batch alike, however many targets it has."""
    predict, sums = trainer.prediction_step, torch.zeros(2)

    def recorded(model, inputs, *others, **options):
        targets = int((inputs["labels"][:, 1:] != -100).sum())
        result = predict(model, inputs, *others, **options)
        sums.add_(torch.tensor([float(result[0]) * targets, targets]))
        return result

    trainer.prediction_step = recorded
    trainer.evaluate()
    return float(sums[0] / sums[1])


def measure(job: dict, model, setting: dict) -> dict:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    per_device = setting.get("per_device_train_batch_size", 8)
    arguments = SFTConfig(
        output_dir=job["output"],
        use_cpu=not ON_GPU,
        bf16=job["dtype"] == "bfloat16",
        max_length=None,
        max_steps=job["steps"],
        gradient_accumulation_steps=job["batch"] // per_device // ranks,
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        router_aux_loss_coef=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **setting,
    )
    stopwatch = Stopwatch()
    examples = Dataset.from_list(json.loads(Path(job["examples"]).read_text()))
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=examples,
        eval_dataset=examples if job.get("evaluate") else None,
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        callbacks=[stopwatch],
    )
    if job.get("evaluate"):
        started = perf_counter()
        losses, seconds = [loss_per_target(trainer)], [perf_counter() - started]
    else:
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        seconds = stopwatch.seconds
    peak = torch.cuda.max_memory_reserved() if ON_GPU else peak_host_memory()
    return {"losses": losses, "seconds": seconds, "peak": peak}


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    take_turn(alone=True)
    if ON_GPU:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, job["gpu_memory"] / total))
    results = {}
    for name, setting in job["settings"].items():
        try:
            results[name] = measure(job, load(job), setting)
        except torch.OutOfMemoryError:
            results[name] = None
        if os.environ.get("RANK", "0") == "0":
            Path(job["result"]).write_text(json.dumps(results))
        if ON_GPU:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
