"""`launch check`, `launch repair`, the Trainer callback and the generated page."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import Trainer, TrainingArguments, default_data_collator

from launcher.preflight.callback import SaveTokenizer
from launcher.preflight.findings import reference
from launcher.tokenizer import Tokenizer
from tests.preflight import cases
from tests.preflight.helpers import repaired, stock_model, stock_tokenizer, written


def launch(*arguments, flags=()):
    command = [sys.executable, *flags, "-m", "launcher", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("builder", "status"),
    [(cases.healthy_chat, 0), (cases.empty_special_tokens, 1), (cases.cut_shard, 2)],
)
def test_check_gives_its_verdict_without_importing_torch(builder, status, tmp_path):
    case = builder()
    done = launch("check", written(case.folder, tmp_path), "--json", flags=["-X", "importtime"])
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (status, case.verdict)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not any(name.startswith("torch.") for name in imported)


def test_repair_reports_each_change_and_proves_the_result(tmp_path):
    case = cases.empty_special_tokens()
    done = launch("repair", written(case.folder, tmp_path / "source"), "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert "repair [special-tokens] tokenizer_config.json: eos_token is empty." in done.stderr
    assert '"" -> "</s>"' in done.stderr
    assert stock_tokenizer(tmp_path / "out").eos_token_id == 2


def test_the_callback_gives_every_checkpoint_the_whole_tokenizer(tmp_path):
    base = repaired(
        written(cases.sentencepiece_only().folder, tmp_path / "source"), tmp_path / "base"
    )
    tokenizer, run = Tokenizer.load(base), tmp_path / "run"
    trainer = Trainer(
        stock_model(base),
        TrainingArguments(
            run, max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
        ),
        train_dataset=[{"input_ids": [1, 5, 2], "labels": [1, 5, 2]}] * 16,
        processing_class=stock_tokenizer(base),
        data_collator=default_data_collator,
        callbacks=[SaveTokenizer(tokenizer)],
    )
    shutil.rmtree(base)
    trainer.train()
    for folder in (run / "checkpoint-1", run / "checkpoint-2", run):
        assert Tokenizer.load(folder) == tokenizer
    assert "tokenizer.model" in tokenizer.files


def test_the_page_of_checks_is_current():
    assert (Path(__file__).parents[2] / "docs" / "checks.md").read_text("utf-8") == reference()
