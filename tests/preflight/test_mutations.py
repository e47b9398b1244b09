"""Whatever happens to a file, the result is a verdict, never a traceback or a hang."""

import base64
import copy
import json
import random
import shutil

import pytest

from launcher.errors import LaunchError
from launcher.preflight import inspect, write_repaired
from launcher.recipe.schema import TokenizerSettings
from tests.preflight import cases, folders
from tests.preflight.helpers import repaired, store, written
from tests.preflight.vocabularies import CHAT_TEMPLATE, tekken_file

ROUNDS = 16
JUNK = [None, True, -1, 0, 3, 2**40, 1.5, "", "x", "\ud800", [], [[]], [None], ["x"], {}, {"a": {}}]


def everything(path):
    """A repaired folder, which has each of the settings files."""
    folder = cases.gap_in_added_ids().folder
    folder.files["special_tokens_map.json"] = {"eos_token": {"content": "</s>"}}
    folder.files["chat_template.jinja"] = CHAT_TEMPLATE.encode()
    folder.set_tokenizer(
        additional_special_tokens=["<tool>"], extra_special_tokens={}, add_eos_token=False
    )
    folder.split_weights()
    repaired(written(folder, path.with_name("source")), path)


def pair(path):
    folder = folders.gpt2_folder()
    folder.remove("tokenizer.json")
    store(folder, path, "bin")


def ranks(path):
    folder = folders.byte_level_folder()
    folder.remove("tokenizer.json")
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    folder.files["tokenizer.model"] = b"".join(lines)
    folder.files["tokenization_own.py"] = rb'PAT_STR = r" ?\p{L}+|\s+|."'
    store(folder, path, "legacy")


def tekken(path):
    folder = folders.byte_level_folder()
    folder.remove("tokenizer.json", "tokenizer_config.json")
    folder.files["tekken.json"] = tekken_file([bytes([byte]) for byte in range(256)], r"\S+|\s")
    folder.write(path)


SOURCES = {
    "everything": everything,
    "pair": pair,
    "ranks": ranks,
    "tekken": tekken,
    "sentencepiece": lambda path: cases.gap_in_added_ids().folder.write(path),
    "chat": lambda path: folders.chat_folder().write(path),
    "adapter": lambda path: cases.adapter_without_new_rows().folder.write(path),
}


def with_junk(value, rng):
    """`value` with one part, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list):
        return rng.choice(JUNK)
    value, key = (
        copy.copy(value),
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    if (draw := rng.random()) < 0.15:
        del value[key]
    else:
        value[key] = rng.choice(JUNK) if draw < 0.4 else with_junk(value[key], rng)
    return value


def mutated(name, content, rng):
    if name.endswith(".json") and rng.random() < 0.7:
        return json.dumps(with_junk(json.loads(content), rng)).encode()
    changed = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        reach = rng.choice([len(content), min(len(content), 1500)])  # headers are at either end
        changed[rng.randrange(reach) * rng.choice([1, -1])] = rng.randrange(256)
    return bytes(changed)


@pytest.mark.parametrize("kind", SOURCES)
def test_mutated_files_give_a_verdict(kind, tmp_path, capfd):
    source, out = tmp_path / "model", tmp_path / "out"
    SOURCES[kind](source)
    for path in sorted(path for path in source.iterdir() if path.is_file()):
        rng, content = random.Random(kind + path.name), path.read_bytes()
        for turn in range(ROUNDS):
            path.write_bytes(mutated(path.name, content, rng))
            diagnosis = inspect(source, TokenizerSettings() if turn % 2 else None)
            assert json.loads(json.dumps(diagnosis.to_json()))["verdict"] == diagnosis.verdict
            if diagnosis.verdict != "refuse" and turn % 4 == 0:
                try:
                    write_repaired(diagnosis, out)
                except LaunchError:
                    continue
                assert inspect(out).verdict == "healthy", path.read_bytes()[:3000]
                shutil.rmtree(out)
        path.write_bytes(content)
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", SOURCES)
def test_truncated_files_are_named(kind, tmp_path):
    SOURCES[kind](source := tmp_path / "model")
    for path in sorted(p for p in source.iterdir() if p.is_file() and p.suffix != ".py"):
        rng, content = random.Random(kind + path.name), path.read_bytes()
        for length in (0, *(rng.randrange(len(content) // 2) for _ in range(3))):
            path.write_bytes(content[:length])
            findings = inspect(source).findings
            assert any(path.name == f.file for f in findings), (path.name, length)
        path.write_bytes(content)


def test_endless_nesting_is_refused(tmp_path):
    source = written(folders.chat_folder(), tmp_path)
    for depth in (100, 100_000):
        (source / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
        assert inspect(source).findings[-1].code == "damaged-settings"
