import json
import re
from pathlib import Path

import pytest

from launcher.cli import main
from launcher.plan.deepspeed_file import deepspeed_settings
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
    lost = capsys.readouterr().out.partition("Not carried over:\n")[2]
    lost = re.split("Not needed|Wrote ", lost)[0]
    names = {line.split(":")[0].strip() for line in lost.splitlines() if line.startswith("  ")}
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
    assert (train.learning_rate, train.precision, train.optimizer) == (2e-4, "auto", "adamw_8bit")
    assert lost == {
        *("datasets[0].roles_to_train", "sample_packing", "train_on_inputs"),
        *("deepspeed", "lr_scheduler", "neftune_noise_alpha"),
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
    assert lost == {"push_to_hub"}


LEAST = (
    "base_model: org/model\nadapter: lora\nlora_target_linear: true\n"
    "datasets: [{path: a.jsonl, type: chat_template}]\n"
)
FACTORY_V1 = """
model: org/model
peft_config: {name: lora, r: 4, target_modules: [q_proj], use_dora: true}
quant_config: {name: bnb, quantization_bit: 4}
train_dataset: sets.yaml
global_batch_size: 4
"""


def entries(recipe):
    return recipe.model_dump(exclude_defaults=True)["data"]["path"]


def register(**data_sets):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(data_sets))


def test_from_llama_factory_v1(capsys):
    Path("sets.yaml").write_text("a: {path: a.json, source: local, weight: 2}\nb: {path: org/b}")
    recipe, lost = converted(FACTORY_V1, capsys)
    assert entries(recipe) == [{"path": "a.json", "weight": 2}, "org/b"]
    assert (recipe.method, recipe.lora.rank, recipe.lora.targets) == ("qlora", 4, ["q_proj"])
    assert (recipe.train.global_batch_size, recipe.train.schedule) == (4, "constant")
    assert lost == {"template", "use_dora"}


def test_each_data_set_keeps_its_own_settings(capsys):
    data_sets = """
datasets:
  - {path: org/a, split: "train[:500]", type: chat_template, field_messages: talk,
     message_property_mappings: {role: from, content: value}, roles_to_train: [assistant]}
  - {path: json, data_files: b.jsonl, weight: 0.5,
     type: {field_instruction: q, field_output: a, system_prompt: Be brief., format: "Q: {q}"}}
  - {path: org/c, name: en, split: "dev[:20%]", type: completion}
test_datasets: [{path: org/a, split: train, type: chat_template}]
"""
    recipe, lost = converted(f"base_model: m{data_sets}", capsys)
    columns = {"prompt": "q", "response": "a"}
    assert entries(recipe) == [
        {"path": "org/a", "limit": 500, "columns": {"messages": "talk"}},
        {"path": "b.jsonl", "weight": 0.5, "columns": columns, "system": "Be brief."},
        {"path": "org/c:en@dev", "weight": 0.2, "columns": {"text": "text"}},
    ]
    assert (recipe.data.eval, recipe.data.system) == ("org/a@train", None)
    assert lost == {"datasets[1].type", "datasets[2].split"}


def test_max_samples_counts_in_each_data_set_and_unread_columns_stay_unread(capsys):
    register(kites={"file_name": "kites.json"}, tides={"file_name": "tides.json"})
    Path("data/tides.json").write_text('[{"instruction": "a", "output": "b", "system": "c"}]')
    config = "model_name_or_path: m\ndataset: kites,tides\nmax_samples: 2\nenable_thinking: false"
    recipe, lost = converted(config, capsys)
    assert entries(recipe) == [
        {"path": "data/kites.json", "limit": 2},
        {"path": "data/tides.json", "limit": 2, "columns": {"system": ""}},
    ]
    assert recipe.data.limit is None
    assert recipe.tokenizer.chat_template_kwargs["enable_thinking"] is False
    assert not lost


def test_a_prompt_that_differs_is_named(capsys):
    recipe, lost = converted(LEAST.replace("chat_template", "alpaca"), capsys)
    assert (recipe.tokenizer.chat_template, lost) == ("alpaca", {"datasets[0].type"})
    assert "### Input:" in Path("recipe.yaml").read_text()


def test_an_alpaca_data_set_does_not_force_its_prompt_on_the_chats_beside_it(capsys):
    both = "b.jsonl, type: alpaca}, {path: a.jsonl"
    recipe, lost = converted(LEAST.replace("a.jsonl", both), capsys)
    assert (recipe.tokenizer.chat_template, lost) == ("auto", {"datasets[0].type"})


def test_a_template_and_its_arguments_are_carried_over(capsys):
    settings = "chat_template: jinja\nchat_template_jinja: '{{ messages }}'\n"
    recipe, lost = converted(f"{LEAST}{settings}chat_template_kwargs: {{think: false}}", capsys)
    assert Path(recipe.tokenizer.chat_template).read_text() == "{{ messages }}"
    assert (recipe.tokenizer.chat_template_kwargs, lost) == ({"think": False}, set())


@pytest.mark.parametrize(
    ("pattern", "targets", "is_named"),
    [
        (r"model.layers.[\d]+.self_attn.(q|v)_proj", ["q_proj", "v_proj"], False),
        (r"^.*\.(wrapped\.)?(?:attn\.[qk]_proj|mlp\.fc1)$", ["fc1", "k_proj", "q_proj"], False),
        (r".*q_proj|.*up_proj", ["q_proj", "up_proj"], False),
        (r".*\.layers\.(3|7)\.self_attn\.q_proj", ["q_proj"], True),
        (r"model.layers.[0-5].mlp.up_proj", ["up_proj"], True),
        (r".*(language_model.*q_proj|vision_tower.*fc1)", ["q_proj"], True),
        (r".*_proj", "all-linear", True),
        (r"^(?!.*vision).*proj", "all-linear", True),
        ("(a|b)" * 40, "all-linear", True),
    ],
)
def test_a_pattern_of_targets_becomes_names_or_is_named(capsys, pattern, targets, is_named):
    config = LEAST.replace("lora_target_linear: true", f"lora_target_modules: '{pattern}'")
    recipe, lost = converted(config, capsys)
    found = recipe.lora.targets
    assert (found if isinstance(found, str) else sorted(found), bool(lost)) == (targets, is_named)


@pytest.mark.parametrize(
    ("settings", "expected", "lost"),
    [
        ("eval_steps: 20, save_steps: 50, early_stopping_patience: 3", (20, 50, 3), set()),
        ("eval_steps: 0.25, save_steps: 0.5, max_steps: 90", (23, 45, None), set()),
        ("eval_strategy: steps, logging_steps: 5", (5, "auto", None), set()),
        (
            "eval_steps: 0.25, saves_per_epoch: 1",
            ("auto", "auto", None),
            {"eval_steps", "saves_per_epoch"},
        ),
        ("save_strategy: epoch, save_steps: 7", ("auto", "auto", None), {"save_strategy"}),
    ],
)
def test_intervals(capsys, settings, expected, lost):
    recipe, named = converted(f"{LEAST}val_set_size: 0.1\n" + settings.replace(", ", "\n"), capsys)
    assert (recipe.train.eval_every, recipe.checkpoint.every, recipe.train.patience) == expected
    assert named == lost


def test_a_deepspeed_file_is_split_between_the_recipe_and_a_file_of_tuning(capsys):
    zero = {"stage": 3, "reduce_bucket_size": 2e8, "overlap_comm": False, "sub_group_size": "auto"}
    zero["offload_param"] = {"device": "nvme"}
    whole = {"zero_optimization": zero, "gradient_clipping": 0.5, "train_batch_size": "auto"}
    Path("ds.json").write_text(json.dumps(whole | {"optimizer": {"type": "Lamb"}}))
    recipe, lost = converted(f"{LEAST}deepspeed: ds.json", capsys)
    assert (recipe.run.zero, recipe.run.offload, recipe.train.max_grad_norm) == (3, True, 0.5)
    tuning = {"overlap_comm": False, "reduce_bucket_size": 200_000_000}
    assert json.loads(Path(recipe.run.deepspeed).read_text()) == {"zero_optimization": tuning}
    assert deepspeed_settings(recipe)["zero_optimization.reduce_bucket_size"] == 200_000_000
    assert lost == {"deepspeed offload_param", "deepspeed optimizer"}


@pytest.mark.parametrize(
    ("adapter", "expected", "lost"),
    [("qlora", (2, "adamw_8bit"), "deepspeed stage"), ("lora", (3, "auto"), "optimizer")],
)
def test_what_stage_3_cannot_do_is_named_and_not_left_to_fail(capsys, adapter, expected, lost):
    settings = "optimizer: adamw_8bit\ndeepspeed: {zero_optimization: {stage: 3}}"
    recipe, named = converted(LEAST.replace(": lora", f": {adapter}") + settings, capsys)
    assert ((recipe.run.zero, recipe.train.optimizer), named) == (expected, {lost})


def test_targets_among_the_experts_join_the_others(capsys):
    both = "lora_target_modules: [q_proj]\nlora_target_parameters: [experts.down_proj]"
    recipe, _ = converted(LEAST.replace("lora_target_linear: true", both), capsys)
    assert recipe.lora.targets == ["q_proj", "experts.down_proj"]


def test_switching_off_what_the_other_tool_has_on_is_a_difference(capsys):
    _, lost = converted(f"{TRL}completion_only_loss: false\nuse_dora: false", capsys)
    assert lost == {"completion_only_loss", "push_to_hub"}


@pytest.mark.parametrize(
    "text",
    [
        *(f"{LEAST}{line}" for line in ("rl: dpo", "reward_model: true", "kd_trainer: true")),
        f"{LEAST}pretraining_dataset: org/web",
        f"{LEAST}model_type: AutoModelForSequenceClassification",
        LEAST.replace("chat_template", "bradley_terry.chat_template"),
        *(FACTORY.replace("stage: sft", line) for line in ("stage: dpo", "do_predict: true")),
        FACTORY.replace("mine", "pairs"),
        f"{FACTORY}export_dir: merged",
        f"{FACTORY_V1}model_class: cls",
        *(f"{TRL}{line}" for line in ("beta: 0.1", "reward_funcs: [a]", "loss_type: sigmoid")),
        *("a: b", "[]"),
    ],
    ids=range(16),
)
def test_a_config_for_something_else_is_refused(text):
    register(pairs={"file_name": "pairs.json", "ranking": True})
    Path("theirs.yaml").write_text(text)
    assert init("--from", "theirs.yaml") == 2
    assert not Path("recipe.yaml").exists()


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY, FACTORY_V1, TRL], ids=range(4))
@pytest.mark.parametrize("odd", ["[a, {b: c}]", "{a: [b]}", '"x\\nmethod: full"', "-3"])
def test_an_odd_value_gives_a_sound_recipe_or_a_message(config, odd):
    keys = [line.split(":")[0] for line in config.splitlines() if line[:1].isalpha()]
    for number, key in enumerate(keys):
        Path("theirs.yaml").write_text(f"{config}{key}: {odd}\n")
        if init("--from", "theirs.yaml", "--out", f"{number}.yaml") != 2:
            assert load_recipe(Path(f"{number}.yaml")).model
