import json
from pathlib import Path

import pytest

from launcher.cli import main
from launcher.recipe import load_recipe
from tests.recipe.test_load import ROOT

AXOLOTL = """
base_model: org/model
model_type: AutoModelForCausalLM
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
datasets:
  - path: org/chats
    name: english
    split: train_sft
    type: chat_template
    field_messages: talk
    roles_to_train: [user]
val_set_size: 0.05
sequence_len: 4096
sample_packing: true
train_on_inputs: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 4
optimizer: adamw_bnb_8bit
lr_scheduler: one_cycle
learning_rate: 2e-4
warmup_steps: 10
bf16: auto
wandb_project:
neftune_noise_alpha: 5
deepspeed: deepspeed_configs/zero1.json
output_dir: ./out
"""
FACTORY = """
model_name_or_path: org/model
stage: sft
finetuning_type: lora
lora_target: all
dataset: mine
eval_dataset: unlisted
template: llama3
max_samples: 1000
output_dir: saves/sft
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
warmup_ratio: 0.1
bf16: true
save_steps: 500
deepspeed: ds.json
use_dora: true
"""
TRL = """
model_name_or_path: org/model
dataset_name: org/chats
dataset_config: english
eval_strategy: steps
max_steps: -1
lr_scheduler_type: constant_with_warmup
warmup_steps: 0.1
report_to: [tensorboard]
push_to_hub: true
output_dir: out
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(["init", *arguments])
    return caught.value.code


def converted(text, capsys):
    Path("theirs.yaml").write_text(text)
    assert init("--from", "theirs.yaml") == 0
    lost = capsys.readouterr().out.split("Not carried over:\n")[1].split("\nNot needed")[0]
    names = {line.split(":")[0].strip() for line in lost.splitlines() if ": " in line}
    assert all(name in Path("recipe.yaml").read_text() for name in names)
    return load_recipe(Path("recipe.yaml")), names


def test_init_writes_the_quickstart_with_its_data():
    assert init() == 0
    recipe, quickstart = (
        load_recipe(Path("recipe.yaml")),
        load_recipe(ROOT / "recipes/quickstart.yaml"),
    )
    assert (recipe.model, recipe.train, recipe.lora) == (
        quickstart.model,
        quickstart.train,
        quickstart.lora,
    )
    assert Path(recipe.data.path).read_bytes() == (ROOT / quickstart.data.path).read_bytes()
    assert json.loads(Path("recipe.schema.json").read_text())["required"] == [
        "model",
        "output",
        "data",
    ]


@pytest.mark.parametrize("name", ["recipe.yaml", "sample.jsonl"])
def test_init_replaces_no_file(name):
    Path(name).write_text("mine")
    assert init() == 2
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "mine")]


def test_from_axolotl(capsys):
    recipe, lost = converted(AXOLOTL, capsys)
    assert (recipe.model, recipe.method, str(recipe.output)) == ("org/model", "qlora", "out")
    assert dict(recipe.lora) == {
        "rank": 32,
        "alpha": 16,
        "dropout": 0.05,
        "targets": ["q_proj", "v_proj"],
    }
    data, train = recipe.data, recipe.train
    assert (data.path, data.columns) == ("org/chats:english@train_sft", {"messages": "talk"})
    assert (data.eval, data.max_length, recipe.run.zero) == (0.05, 4096, 1)
    assert (train.epochs, train.global_batch_size, train.warmup) == (4, 8, 10)
    assert (train.learning_rate, train.precision) == (2e-4, "auto")
    assert lost == {
        *("datasets[0].roles_to_train", "sample_packing", "train_on_inputs"),
        *("optimizer", "lr_scheduler", "neftune_noise_alpha"),
    }


def test_from_llama_factory_with_its_own_defaults(capsys):
    Path("data").mkdir()
    entry = {"file_name": "mine.json", "columns": {"prompt": "q", "query": "c", "response": "a"}}
    Path("data/dataset_info.json").write_text(json.dumps({"mine": entry}))
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero}))
    recipe, lost = converted(FACTORY, capsys)
    data, train = recipe.data, recipe.train
    assert (data.path, data.limit, data.max_length) == ("data/mine.json", 1000, 2048)
    assert data.columns == {"prompt": "q", "input": "c", "response": "a"}
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.targets) == (8, 16, "all-linear")
    assert (train.epochs, train.learning_rate, train.schedule) == (3, 5e-5, "linear")
    assert (train.warmup, train.precision, recipe.checkpoint.every) == (0.1, "bf16", 500)
    assert (recipe.run.zero, recipe.run.offload) == (3, True)
    assert lost == {"eval_dataset unlisted", "template", "use_dora"}


def test_from_trl(capsys):
    recipe, lost = converted(TRL, capsys)
    assert (recipe.method, recipe.learning_rate, recipe.train.max_steps) == ("full", 2e-5, None)
    assert (recipe.data.path, recipe.data.eval) == ("org/chats:english", "org/chats:english@test")
    assert (recipe.train.schedule, recipe.train.warmup) == ("constant", 0.1)
    assert recipe.report.tensorboard
    assert lost == {"eval_strategy", "push_to_hub"}


@pytest.mark.parametrize("text", [FACTORY.replace("sft", "dpo"), AXOLOTL + "rl: dpo", "a: b", "[]"])
def test_a_config_for_something_else_is_refused(text):
    Path("theirs.yaml").write_text(text)
    assert init("--from", "theirs.yaml") == 2
    assert not Path("recipe.yaml").exists()


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY, TRL], ids=["axolotl", "factory", "trl"])
@pytest.mark.parametrize("odd", ["[a, {b: c}]", "{a: [b]}", '"x\\nmethod: full"', "-3"])
def test_an_odd_value_gives_a_sound_recipe_or_a_message(config, odd):
    keys = [line.split(":")[0] for line in config.splitlines() if line[:1].isalpha()]
    for number, key in enumerate(keys):
        Path("theirs.yaml").write_text(f"{config}{key}: {odd}\n")
        if init("--from", "theirs.yaml", "--out", f"{number}.yaml") != 2:
            assert load_recipe(Path(f"{number}.yaml")).model
