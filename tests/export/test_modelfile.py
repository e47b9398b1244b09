"""The translation of chat templates. Where it is installed, Ollama itself renders them too."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from launcher.export.formats import export_model
from launcher.export.gguf.modelfile import UNTRANSLATED, modelfile, observe_delimiters
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import bundled_template
from tests.export.helpers import END, SEARCH_PATH, TURN_END, make_run
from tests.tiny import TEMPLATE, tiny_model

TURNS = ["Where is the river?", "By the bridge.", 'And the "garden"?', "North.", "Why?"]
AWKWARD = 'Say """ and {{ .System }} \\n\nFROM other\t\u200b"'
QUOTING = TEMPLATE.replace("<|im_start|>", '<|im_start|>{{ \'"""}}{{\' }}')
TEMPLATES = {
    "own": TEMPLATE,
    "quoting": QUOTING,
    "alpaca": "{{ bos_token }}" + bundled_template("alpaca"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def with_template(folder, template):
    return Tokenizer({**Tokenizer.load(folder).files, "chat_template.jinja": template.encode()})


def messages(system, turns):
    roles = ["user", "assistant"] * len(turns)
    chat = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + chat


def stock_prompt(folder, template, chat):
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    return text.removeprefix("<|begin|>")  # Ollama adds it


def published(name):
    if (trl := find_spec("trl")) is None:
        pytest.skip("TRL ships the published templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", [*TEMPLATES, "llama3", "qwen2_5", "qwen3"])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_layout_rebuilds_the_prompt(folder, name, system):
    template = TEMPLATES.get(name) or published(name)
    delimiters, notes = observe_delimiters(with_template(folder, template))
    assert notes == []
    assert delimiters.render(system, TURNS) == stock_prompt(
        folder, template, messages(system, TURNS)
    )


def test_a_template_that_numbers_its_turns_is_not_guessed_at(folder):
    template = TEMPLATE.replace("\n{{ turn['content'] }}", " {{ loop.index }}{{ turn['content'] }}")
    text, notes = modelfile("m.gguf", with_template(folder, template), [TURN_END], None)
    assert notes == [UNTRANSLATED]
    assert 'TEMPLATE """' not in text


def test_users_text_cannot_end_the_template(folder):
    text, _ = modelfile("m.gguf", with_template(folder, QUOTING), [TURN_END, END], AWKWARD)
    before, _, after = text.split('"""')
    assert before == "FROM ./m.gguf\nTEMPLATE "
    assert after == '\nPARAMETER stop "<|im_end|>"\nPARAMETER stop "<|end|>"\n'


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama", path=SEARCH_PATH):
        pytest.skip("run .ci/install-llama-cpp")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = tmp_path_factory.mktemp("ollama")
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    environment = {"PATH": SEARCH_PATH, **settings}
    with subprocess.Popen(["ollama", "serve"], env=environment) as server:
        try:
            for _ in range(300):
                if subprocess.run(["ollama", "list"], env=environment).returncode == 0:
                    break
                time.sleep(0.1)
            yield environment
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(20)
            server.kill()


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_renders_the_prompt_of_training(tmp_path, ollama, name):
    source = tiny_model(tmp_path / "source")
    (source / "chat_template.jinja").write_text(TEMPLATES[name])
    make_run(source, tmp_path / "run", system=AWKWARD if name == "quoting" else None)
    _, path = export_model(str(tmp_path / "run"), "gguf", tmp_path / "my model.gguf").paths
    subprocess.run(["ollama", "create", name, "-f", path], env=ollama, check=True, timeout=60)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for system, turns in [(None, TURNS[:1]), (None, TURNS), ("Be brief.", TURNS[:3])]:
        request = {"model": name, "messages": messages(system, turns), "_debug_render_only": True}
        url = f"http://{ollama['OLLAMA_HOST']}/api/chat"
        with direct.open(url, json.dumps(request).encode(), timeout=60) as reply:
            rendered = json.load(reply)["_debug_info"]["rendered_template"]
        trained = messages(system or (AWKWARD if name == "quoting" else None), turns)
        assert rendered == stock_prompt(tmp_path / "run/final", TEMPLATES[name], trained)
