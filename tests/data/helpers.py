"""Small tokenizers, and a short way from rows to what is trained."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tokenizers

from launcher.data import prepare_data
from launcher.recipe.schema import DataSettings
from launcher.tokenizer import Tokenizer
from tests import tiny

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
NAMED = {"bos_token": "<|begin|>", "eos_token": "<|im_end|>", "pad_token": "<|end|>"}


def tokenizer_of(spec, template, named):
    return Tokenizer(
        {
            "tokenizer.json": spec.encode(),
            "tokenizer_config.json": json.dumps(named).encode(),
            "chat_template.jinja": template.encode(),
        }
    )


@cache
def tiny_tokenizer(template=tiny.TEMPLATE, words=()):
    """`words` become added tokens that are not special, as `<think>` is."""
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    backend.add_tokens(list(words))
    return tokenizer_of(backend.to_str(), template, NAMED)


def stock(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare(folder, path, tokenizer=None, *, context=4096, seed=0, kwargs=None, **settings):
    paths = str(path)
    if isinstance(path, list):
        paths = [p | {"path": str(p["path"])} if isinstance(p, dict) else str(p) for p in path]
    return prepare_data(
        DataSettings(path=paths, **settings),
        tokenizer or tiny_tokenizer(),
        context_length=context,
        seed=seed,
        folder=folder / "cache",
        template_kwargs=kwargs,
    )


def prepare_rows(folder, rows, tokenizer=None, **settings):
    return prepare(folder, write_rows(folder / "rows.jsonl", rows), tokenizer, **settings)


def decode(ids, tokenizer=None):
    return (tokenizer or tiny_tokenizer()).backend.decode(list(ids), skip_special_tokens=False)


def target_spans(sequence):
    return np.flatnonzero(np.diff(sequence.targets, prepend=False, append=False)).reshape(-1, 2)


def trained(sequence, tokenizer=None):
    """Each run of targets, as the text before it and its own text."""
    return [
        (decode(sequence.ids[:start], tokenizer), decode(sequence.ids[start:end], tokenizer))
        for start, end in target_spans(sequence)
    ]


def answers(examples, index=0, tokenizer=None):
    runs = [run for sequence in examples.sequences(index) for run in trained(sequence, tokenizer)]
    return [text for _, text in runs]


def exchanges(examples):
    """Under the tiny template: each example as the contents of its messages."""
    texts = [decode(examples.sequences(index)[0].ids) for index in range(len(examples))]
    turns = [text.split("<|im_end|>\n")[:-1] for text in texts]
    return [tuple(turn.partition("\n")[2] for turn in example) for example in turns]


def notes(dataset):
    text = (dataset.folder / "notes.txt").read_text()
    return text.replace(f"{dataset.folder.parent}/", "").splitlines()
