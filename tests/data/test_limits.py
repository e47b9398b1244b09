"""Input past a stated limit is refused, in a process that has little memory."""

import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from launcher.data.limits import MAX_MESSAGES, MAX_ROW
from tests import tiny
from tests.data.helpers import assistant, user

# The cap is on top of what the libraries reserve when they load, which depends on the machine.
CAPPED = """
import json, pathlib, resource, sys
import openpyxl, psutil, pyarrow.parquet
from launcher.errors import LaunchError
from tests.data.helpers import prepare, tiny_tokenizer

def outcome(path, template):
    try:
        prepare(pathlib.Path(path).parent, path, tiny_tokenizer(template))
    except LaunchError as error:
        return str(error)

warm_up, cases = json.load(sys.stdin)
outcome(*warm_up)
cap = psutil.Process().memory_info().data + 600 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
print(json.dumps({name: outcome(*case) for name, case in cases.items()}))
"""
ROW = '{"question": "q", "answer": "a"}\n'
MEBIBYTE = b" " * 2**20


def nested_arguments(depth):
    call = {"name": "f", "arguments": '{"a":' * depth + "1" + "}" * depth}
    return json.dumps({"messages": [user("q"), assistant("", tool_calls=[call])]})


def sparse(path, start):
    with path.open("w") as file:
        file.write(start)
        file.truncate(2**26)


def expanding_workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", MEBIBYTE * 70)


def repeating_parquet(path):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 10**5), pa.array(["x" * 2**22]))
    parquet.write_table(pa.table({"text": column}), path, store_schema=False, compression="zstd")


FILES = {
    "long.jsonl": (
        lambda p: p.write_text(ROW + '{"text": "' + "x" * 2 * MAX_ROW),
        ":2: this row is over",
    ),
    "long.csv": (lambda p: sparse(p, "question,answer\n"), ":2: this row is over"),
    "open.csv": (
        lambda p: p.write_text('question,answer\nq,"' + ("x" * 1023 + "\n") * 2**15),
        ":2: this row is over",
    ),
    "deep.json": (lambda p: p.write_text('{"a":' * 10**6), ":1: this row nests over"),
    "arguments.jsonl": (lambda p: p.write_text(nested_arguments(150)), ":1: this row nests over"),
    "deeper.jsonl": (lambda p: p.write_text(nested_arguments(10**5)), ":1: this row nests over"),
    "turns.jsonl": (
        lambda p: p.write_text(json.dumps({"messages": [user("q")] * (MAX_MESSAGES + 1)})),
        ":1: it has 5,001 messages",
    ),
    "bomb.jsonl.gz": (lambda p: p.write_bytes(gzip.compress(MEBIBYTE) * 4096), ": it expands past"),
    "bomb.xlsx": (expanding_workbook, ": it expands past"),
    "bomb.parquet": (repeating_parquet, ": it expands past"),
}
TEMPLATES = {
    "repeat": "{{ 'x' * 10**10 }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "pad": "{{ 'x'.ljust(10**10) }}",
    "center": "{{ 'x' | center(10**10) }}",
    "format": "{{ '%9999999999d' % 1 }}",
    "double": "{% set n = namespace(s='x') %}{% for _ in range(99) %}"
    "{% set n.s = n.s ~ n.s %}{% endfor %}",
    "print": "{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
    "source": "x" * 2**21,
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    sound = folder / "sound.parquet"
    parquet.write_table(pa.table({"question": ["q"], "answer": ["a"]}), sound)
    for name, (write, _) in FILES.items():
        write(folder / name)
    cases = {name: (str(folder / name), tiny.TEMPLATE) for name in FILES}
    cases |= {name: (str(sound), source) for name, source in TEMPLATES.items()}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps([(str(sound), tiny.TEMPLATE), cases]),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(name, outcomes):
    assert name + FILES[name][1] in outcomes[name]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_past_a_limit_is_refused(name, outcomes):
    assert "the chat template" in outcomes[name]
    assert " over " in outcomes[name]
