"""The ways in: a user's own torchrun, a launch on each node, train_sft.sh, a shipped recipe."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launcher.cli import main
from launcher.commands.colossal import NO_RECIPE, overrides_of, parser
from launcher.errors import RESUMABLE
from launcher.recipe import load_recipe
from tests.pipeline.driver import Launch, metrics
from tests.tiny import SHARED
from tests.train.harness import free_port, plain_recipe
from tests.train.reference import assert_matches_plain_loop

ROOT = Path(__file__).parents[2]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published LLaMA tokenizer")


def test_the_planned_command_trains_under_plain_torchrun(tmp_path, monkeypatch, capsys):
    recipe = plain_recipe(tmp_path, train={"gradient_accumulation": 2})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "recipe.yaml", "run.processes=2", "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["ranks"] == 2
    assert not recipe.output.exists()
    assert "nanobind" not in Launch(tmp_path, command=shlex.split(plan["command"])).ends_with(0)
    assert json.loads((recipe.output / "plan.json").read_text())["ranks"] == 2
    assert_matches_plain_loop(recipe)


def test_a_signal_to_one_node_stops_and_saves_both(project):
    run = project / "run"
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = ["recipe.yaml", "run.nodes=2", "checkpoint.every=1000", "train.max_steps=1000"]
    with (
        Launch(project, *arguments, NODE_RANK="1", **where) as second,
        Launch(project, *arguments, NODE_RANK="0", **where) as first,
    ):
        first.until_step(run, 3)
        second.process.send_signal(signal.SIGTERM)
        outputs = [launch.ends_with(RESUMABLE) for launch in (first, second)]
    assert all(f"Stopped with step {len(metrics(run))} saved" in output for output in outputs)
    assert json.loads((run / "plan.json").read_text())["ranks"] == 2


def test_a_node_that_fails_ends_one_that_hangs(project):
    run = project / "run"
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NNODES": "2"}
    arguments = ["recipe.yaml", "train.max_steps=100000"]
    with (
        Launch(project, *arguments, NODE_RANK="1", **where) as second,
        Launch(project, *arguments, NODE_RANK="0", **where) as first,
    ):
        first.until_step(run, 1).workers()[0].suspend()  # as a rank does in NCCL
        second.workers()[0].kill()
        second.ends_with(1)
        assert first.ends_with(1).splitlines()[-1].startswith("On node 1: The worker")


def recipe_of(flags):
    arguments = ["--pretrain", "m", "--dataset", "[d].json", *flags.split()]
    return load_recipe(NO_RECIPE, overrides_of(parser().parse_intermixed_args(arguments)))


def test_flags_left_out_keep_colossalchats_defaults():
    recipe = recipe_of("")
    train = recipe.train
    assert (recipe.method, recipe.data.path, recipe.data.max_length) == ("full", "[d].json", "auto")
    assert (train.epochs, train.global_batch_size, train.learning_rate) == (3, 32, 5e-6)


def test_the_global_batch_counts_every_rank():
    recipe = recipe_of("--batch_size 2 --accimulation_steps 3 run.processes=4 --lora_rank 8")
    assert (recipe.train.global_batch_size, recipe.method, recipe.lora.rank) == (24, "lora", 8)
    slurm = "run.launcher=slurm run.nodes=2 run.slurm.gpus_per_node=4"
    assert recipe_of(f"--accumulation_steps 1 {slurm}").train.global_batch_size == 32


@pytest.mark.parametrize(
    ("strategy", "zero", "offload"),
    [
        ("naive", 0, "auto"),
        ("ddp", 0, "auto"),
        ("colossalai_zero2", 2, "auto"),
        ("colossalai_zero2_cpu", 2, True),
        ("colossalai_gemini", 3, "auto"),
    ],
)
def test_strategies(strategy, zero, offload):
    run = recipe_of(f"--strategy {strategy} --need_optim_ckpt True --grad_checkpoint").run
    assert (run.zero, run.offload, run.recompute) == (zero, offload, "all")


def test_the_script_takes_flags_or_a_recipe(project):
    script, environment = [str(ROOT / "train_sft.sh")], {"VIRTUAL_ENV": sys.prefix}
    flags = "--pretrain model --model llama --strategy colossalai_zero2 --log_interval 10"
    flags += " --save_path out --dataset data.jsonl --batch_size 1 --accimulation_steps 8"
    flags += " --lr 2e-5 --max_datasets_size 20 --max_epochs 1"
    Launch(project, *flags.split(), command=script, **environment).ends_with(0)
    assert len(metrics(project / "out")) == 3
    again = Launch(project, "out/recipe.yaml", command=script, **environment).ends_with(0)
    assert "already finished" in again


@needs_shared
def test_the_llama_recipe_outlives_its_model_folder_and_keeps_the_tokenizer(tmp_path):
    from peft import AutoPeftModelForCausalLM

    original = SHARED / "preflight/real/llama-7b-hf"
    maker = [sys.executable, "-B", SHARED / "preflight/make_real_cases.py"]
    subprocess.run([*maker, tmp_path / "cases", original], check=True, capture_output=True)
    model, run = next(tmp_path.glob("cases/**/config.json")).parent, tmp_path / "run"
    overrides = [f"model={model}", f"data.path={SHARED / 'data/alpaca_en_demo.json'}", "output=run"]
    overrides += ["run.processes=2", "train.max_steps=4", "checkpoint.every=2"]
    with Launch(tmp_path, ROOT / "recipes/llama7b_sft.yaml", *overrides) as launch:
        launch.until_step(run, 1)
        shutil.rmtree(model)
        launch.ends_with(0)
    for folder in (run / "checkpoints/step-2", run / "checkpoints/step-4", run / "final"):
        assert (folder / "tokenizer.model").read_bytes() == (
            original / "tokenizer.model"
        ).read_bytes()
        loaded = AutoPeftModelForCausalLM.from_pretrained(folder)
        assert any(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)
