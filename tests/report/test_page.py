import json
import math
import random
from html.parser import HTMLParser

import pytest
import yaml
from rich.table import Table

from launcher.recipe import Recipe
from launcher.report import plot
from launcher.report.card import model_card
from launcher.report.page import write_page
from launcher.report.terminal import console
from launcher.run.folder import RunFolder

MARKUP = '</pre><script>alert("x")</script><img src=x> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(run.report.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append((self.lasttag, text))


def run_of(folder, losses):
    folder.mkdir(exist_ok=True)
    run = RunFolder(folder)
    fixed = {"learning_rate": 2e-4, "tokens": 100, "seconds": 0.5, "peak_memory": 2**30}
    rows = ({"step": step, "loss": loss, **fixed} for step, loss in enumerate(losses, 1))
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run


def test_the_page_has_every_part_and_users_text_stays_text(tmp_path):
    run = run_of(tmp_path / "<i>run", [2.0, None, 1.0])
    run.evaluations.write_text('{"step": 3, "loss": 1.25}\n')
    finding = {"code": "stop-token", "file": "config.json", "message": MARKUP}
    run.preflight.write_text(json.dumps({"findings": [finding]}))
    run.plan.write_text(json.dumps({"device": MARKUP, "host_memory": {"weights": 3 * 2**30}}))
    write_page(run, [(MARKUP, False), (MARKUP + "!", True)])
    page = Page(run)
    assert page.tags.count("svg") == 4
    assert not {"script", "img", "i", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert ("mark", MARKUP + "!") in page.texts
    assert [text.strip() for _, text in page.texts].count(MARKUP) == 3
    assert ("td", "3.0 GiB") in page.texts


def test_control_characters_reach_neither_the_page_nor_the_terminal(tmp_path, capsys):
    name = "a\x1b[2J\x9b31m\x1b]0;title"
    write_page(run := run_of(tmp_path / name, [1.0]), [(name, True)])
    table = Table(name)
    table.add_row(name)
    console.print(name, table)
    for text in (run.report.read_text(), capsys.readouterr().err):
        assert r"a\x1b[2J\x9b31m" in text
        assert not {"\x1b", "\x9b"} & set(text)


@pytest.mark.parametrize("losses", [[], [None], [0.0], [1.0] * 50_000])
def test_the_page_is_small_for_any_run(tmp_path, losses):
    write_page(run := run_of(tmp_path, losses), [])
    assert run.report.stat().st_size < 40_000


def test_points_stay_in_the_frame_and_agree_with_the_axis():
    rng = random.Random(0)
    for _ in range(300):
        scale = 10 ** rng.uniform(-9, 9)
        values = [scale * rng.random() for _ in range(rng.randint(1, 30))]
        drawn = plot.line_plot("", list(enumerate(values, 1)))
        top, label = drawn.y_ticks[-1]
        assert 2 <= len(drawn.y_ticks) <= 7
        for (x, y), value in zip(drawn.points, values, strict=True):
            assert plot.LEFT <= x <= plot.RIGHT
            assert plot.TOP <= y <= plot.BOTTOM
            share = (plot.BOTTOM - y) / (plot.BOTTOM - top)
            assert math.isclose(share, value / float(label.replace(",", "")), abs_tol=1e-3)


def test_the_card_names_a_hub_model_and_nothing_of_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--org--model").mkdir()
    recipe = Recipe(
        model="org/model",
        output="/private/run",
        tokenizer={
            "path": "private/deleted",
            "chat_template": "private.jinja",
            "add_tokens": ["```"],
        },
        data={"path": ["/private/a.json", "private.csv"], "eval": "~/private", "system": "private"},
        run={"slurm": {"account": "private"}},
        report={"wandb": "private"},
    )
    card = model_card(recipe, steps=12)
    assert "private" not in card
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "org/model"
    settings = yaml.safe_load(card.split("````")[1].removeprefix("yaml"))
    assert (settings["lora"]["rank"], settings["train"]["learning_rate"]) == (16, 2e-4)

    local = model_card(recipe.model_copy(update={"model": "/private/llama-7b"}), steps=12)
    assert "`llama-7b`" in local
    assert "private" not in local


def test_the_card_of_a_mixture_holds_no_path_and_no_prompt(tmp_path):
    entry = {"path": str(tmp_path / "private.csv"), "system": "private words", "weight": 3}
    kwargs = {"enable_thinking": False, "identity": "private name"}
    data = {"path": [entry, str(tmp_path / "private.jsonl")]}
    recipe = Recipe(model="m", output="r", data=data, tokenizer={"chat_template_kwargs": kwargs})
    card = model_card(recipe, steps=1)
    assert "private" not in card
    assert "weight: 3" in card and "enable_thinking: false" in card
