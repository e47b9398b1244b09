import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launcher.cli import main
from launcher.errors import LaunchError
from launcher.recipe import load_recipe, recipe_text
from launcher.recipe.load import assign
from launcher.recipe.reference import json_schema, with_table

ROOT = Path(__file__).parents[2]
LEAST = "model: m\noutput: out\ndata:\n  path: d.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "r.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(path, overrides)

    return load


def refusal(load, *arguments):
    with pytest.raises(LaunchError) as caught:
        load(*arguments)
    return str(caught.value)


def test_the_setting_decides_the_type(load):
    recipe = load(
        "model: 007\noutput: 1.10\ndata: {path: on, system: no}\n"
        "tokenizer: {add_tokens: [yes, 12, 'null']}\n"
        "train: {learning_rate: 2e-5, seed: 010, max_steps: 1_000}\n"
        "run: {offload: yes, slurm: {time: 12:00:00, account: 0123, exclusive: true}}\n"
    )
    assert (recipe.model, str(recipe.output)) == ("007", "1.10")
    assert (recipe.data.path, recipe.data.system) == ("on", "no")
    assert recipe.tokenizer.add_tokens == ["yes", "12", "null"]
    assert (recipe.learning_rate, recipe.train.seed, recipe.train.max_steps) == (2e-5, 10, 1000)
    assert recipe.run.offload is True
    assert recipe.run.slurm == {"time": "12:00:00", "account": "0123", "exclusive": True}


@pytest.mark.parametrize("text", ["24GB", "24 GiB", "24g", "24576MB", "25769803776"])
def test_memory_is_in_the_units_that_it_is_sold_in(load, text):
    run = load(LEAST, f"run.gpu_memory={text}", f"run.host_memory={text}").run
    assert run.gpu_memory == run.host_memory == 24 * 2**30


@pytest.mark.parametrize(
    "override",
    [
        *["run.gpu_memory=24", "train.epochs=true", "train.learning_rate=nan", "data.eval=5%"],
        *["train.learning_rate=0,0002", "data.eval=100", "output=", "model=''", "data.path=[]"],
        *["train.warmup=1.5", "run.zero=4", 'run.slurm={comment: "a\\nb"}', "lora.rank.x=1"],
    ],
)
def test_a_doubtful_value_is_refused(load, override):
    key = override.split("=")[0].removesuffix(".x")
    assert refusal(load, LEAST, override).startswith(f"command line: {key}: should be")


@pytest.mark.parametrize(
    "override",
    [
        *["data.limit=10.000", "train.max_steps=1.000", "train.max_steps=1,000"],
        *["data.max_length=2.048", "train.warmup=1.000", "checkpoint.every=1.000.000"],
        *["train.seed=42.000", "run.recompute=1.000", "run.gpu_memory=24.000MB"],
        "data.path=[{path: a, limit: 5.000}]",
    ],
)
def test_a_number_with_grouped_digits_is_ambiguous(load, override):
    assert "is ambiguous" in refusal(load, LEAST, override)


def test_decimals_that_can_only_be_decimals_are_read(load):
    recipe = load(LEAST, "train.epochs=1.125", "train.warmup=0.100", "train.max_steps=10.0")
    assert (recipe.train.epochs, recipe.train.warmup, recipe.train.max_steps) == (1.125, 0.1, 10)


@pytest.mark.parametrize(
    "setting",
    [
        *["output=X", "model=X", "data.system=X", "data.path=[{path: X}]", "report.wandb=X"],
        *["lora.targets=[X]", "data.columns={prompt: X}", "tokenizer.chat_template_kwargs={X: 1}"],
    ],
)
@pytest.mark.parametrize("escape", [r"\e[2J", r"\x9b2J", r"\e]0;title\a"])
def test_terminal_escapes_are_refused_in_any_text(load, setting, escape):
    key, _, value = setting.replace("X", f'"a{escape}"').partition("=")
    values = {"model": "m", "output": "out", "data": {"path": "d"}}
    assign(values, tuple(key.split(".")), yaml.safe_load(value))
    message = refusal(load, yaml.dump(values))
    assert f": {key}" in message
    assert "control character" in message
    assert message.isprintable()


def test_an_error_prints_escapes_as_text(tmp_path, capsys):
    (tmp_path / "r.yaml").write_text(LEAST + '"\\e[2J": 1\n')
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(tmp_path / "r.yaml")])
    assert "r.yaml:5: \\x1b[2J: is not a setting" in capsys.readouterr().err


def test_template_arguments_keep_their_types(load):
    typed = "{a: false, b: 'no', c: 3, d: 0.5, e: low, f: [True, ~], g: 12:00, h: '7', i: 1e3}"
    expected = {"a": False, "b": "no", "c": 3, "d": 0.5, "e": "low", "f": [True, None]}
    expected |= {"g": "12:00", "h": "7", "i": "1e3"}
    recipe = load(f"{LEAST}tokenizer:\n  chat_template_kwargs: {typed}\n")
    assert recipe.tokenizer.chat_template_kwargs == expected
    assert load(recipe_text(recipe)) == recipe
    assert load(LEAST, f"tokenizer.chat_template_kwargs={typed}") == recipe
    one = load(LEAST, "tokenizer.chat_template_kwargs.enable_thinking=false")
    assert one.tokenizer.chat_template_kwargs["enable_thinking"] is False
    assert "in quotes" in refusal(load, LEAST, "tokenizer.chat_template_kwargs={a: 'false'}")


def test_mistakes_in_a_mixture_name_the_entry_and_its_line(load):
    entries = "  - a.jsonl\n  - path: b.csv\n    wieght: 2\n    limit: x\n  - weight: 3\n"
    lines = refusal(load, f"model: m\noutput: o\ndata:\n  path:\n{entries}").splitlines()
    expected = [
        "r.yaml:7: data.path.1.wieght: is not a setting. Did you mean `data.path.1.weight`?",
        "r.yaml:8: data.path.1.limit: should be a valid integer",
        "r.yaml:9: data.path.2.path: is required",
    ]
    assert all(part in line for line, part in zip(lines, expected, strict=True))


def test_all_mistakes_are_listed_with_their_lines_and_nearest_spellings(load):
    text = LEAST + "method: lroa\nepochs: 3\ntrain:\n  learning_rte: 1\n  seed: 1\n  seed: 2\n"
    lines = refusal(load, text, "lora.rnak=4", "--epochs").splitlines()
    expected = [
        ("r.yaml:5: method", "`lora`"),
        ("r.yaml:6: epochs", "`train.epochs`"),
        ("r.yaml:8: train.learning_rte", "`train.learning_rate`"),
        ("r.yaml:10: train.seed", "line 9"),
        ("command line: --epochs", "key=value"),
        ("command line: lora.rnak", "`lora.rank`"),
    ]
    for line, (place, advice) in zip(lines, expected, strict=True):
        assert place in line
        assert advice in line


def test_missing_settings_are_named(load):
    message = refusal(load, "method: full")
    assert all(f"{key}: is required" in message for key in ("model", "output", "data.path"))


def test_overrides_are_taken_as_typed(load):
    recipe = load(
        LEAST + "lora: {alpha: 4}\ntrain: {max_steps: 3}\n",
        "data.system=[INST] Rule #1: a=b",
        "data.path=[ab].jsonl",
        "lora={rank: 2}",
        "lora.targets=[q_proj, v_proj]",
        "train.max_steps=null",
        "model=~/m",
    )
    assert (recipe.data.system, recipe.data.path) == ("[INST] Rule #1: a=b", "[ab].jsonl")
    assert (recipe.lora.rank, recipe.lora.alpha) == (2, 4)
    assert recipe.lora.targets == ["q_proj", "v_proj"]
    assert recipe.train.max_steps is None
    assert recipe.model == str(Path.home() / "m")


@pytest.mark.parametrize(
    "content",
    [
        LEAST.replace("\n", "\r\n").encode("utf-8-sig"),
        LEAST.encode("utf-16"),
        LEAST + "method: LoRA\ntrain: {learning_rate: Auto}\n",
        f"---\n{LEAST}train:\nlora:\n---\n",
        '{"model": "m", "output": "out", "data": {"path": "d.jsonl"}}',
        "model: m\noutput: out\ndata:\n  <<: {path: other}\n  path: d.jsonl\n",
    ],
)
def test_other_ways_to_save_a_recipe_change_nothing(load, content):
    assert load(content) == load(LEAST)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: m\ndata:\n\tpath: d\n", "r.yaml:3: is not valid YAML.*tabs"),
        ('model: "C:\\Users\\me"\n', "r.yaml:1: is not valid YAML.*single quotes"),
        ("model: m\noutput:out\ndata: d\n", "r.yaml:2: is not valid YAML"),
        ("model: caf\xe9\n".encode("cp1252"), "UTF-8"),
        ("- a\n", "is not a recipe"),
        ("# to do\n", "is empty"),
        (f"```yaml\n{LEAST}```\n", "r.yaml:1: .*Remove the ```"),
        (LEAST.replace(": m", ":\xa0m"), "Line 1 has a no-break space"),
        (LEAST.replace("  ", "\xa0\xa0"), "r.yaml:4: .*no-break space"),
        (LEAST + "  system: !important be brief\n", "r.yaml:5: YAML tags"),
        ("a: 1\n---\nb: 2\n", "r.yaml:3: a second document"),
        ("#" * 2**21, "1 MiB"),
        ("a: " + "[" * 500_000, "nest"),
        ("a: &a [*a]\n", "nested more than 20"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "100,000 values",
        ),
    ],
    ids=range(15),
)
def test_a_file_that_is_no_recipe_is_refused_with_the_cause(load, content, cause):
    with pytest.raises(LaunchError, match=cause):
        load(content)


def test_any_text_survives_being_written_and_read(load):
    rng = random.Random(0)
    pieces = [*"\n\t\r \"'\\#:-[{&*!%~\x85\u2028é漢😀", "null", "None", "1e3", "no", "<<", ": "]
    recipe = load(LEAST + "run: {gpu_memory: 24GB, slurm: {time: 1:00:00, hold: true}}\n")
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.choice([0, 1, 1, 3, 80])))
        changed = recipe.model_copy(
            update={"data": recipe.data.model_copy(update={"system": text})}
        )
        assert load(recipe_text(changed)) == changed


def test_a_damaged_recipe_never_crashes_the_loader(load):
    rng = random.Random(1)
    whole = recipe_text(load(LEAST))
    refused = 0
    for _ in range(300):
        at = rng.randrange(len(whole))
        insert = rng.choice(["", ":", "\n", "[", "{}", "? ", "*a", "&a ", "!!x ", "- ", "  ", "\0"])
        try:
            load(whole[:at] + insert + whole[at + rng.randrange(12) :])
        except LaunchError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_shipped_recipes_load(path):
    assert load_recipe(path).output.parts[0] == "runs"


def test_the_reference_and_json_schema_are_up_to_date():
    """If not: python -m launcher.recipe.reference"""
    page = (ROOT / "docs/recipe.md").read_text()
    assert "`train.global_batch_size`" in page
    assert with_table(page) == page
    assert (ROOT / "recipes/recipe.schema.json").read_bytes() == json_schema()


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("missing.yaml", 2)])
def test_help_and_a_mistake_import_nothing_heavy(tmp_path, argument, status):
    command = [sys.executable, "-X", "importtime", "-m", "launcher", argument]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "tokenizers", "rich.console", "huggingface_hub"}
