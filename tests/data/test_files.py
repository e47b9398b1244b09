"""Files as people save them give the same examples, or a message that names the line."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random

import openpyxl
import pyarrow as pa
import pytest
from compression import zstd
from pyarrow import parquet

from launcher.data.formats import json_rows
from launcher.errors import LaunchError
from launcher.run.folder import RunFolder
from launcher.run.state import update_state
from tests.data.helpers import exchanges, notes, prepare, write_rows

HEADER = ("question", "answer")
PAIRS = [
    ("Agent?", "007"),
    ("Namibia, in short?", "NA"),
    ("After 1.9?", "1.10"),
    ('Say "é"; twice|or\tthrice', '"é"\n\n"é"'),
    (" spaced ", "#N/A"),
]
ROWS = [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]
JSON = json.dumps(ROWS, indent=2, ensure_ascii=False)
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(rows=(HEADER, *PAIRS), **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, start=1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(file)
    return file.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


def as_arrow(rows):
    file, content = io.BytesIO(), pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(file, content.schema) as writer:
        writer.write(content)
    return file.getvalue()


def read(tmp_path, name, content, **settings):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(tmp_path, path, **settings)


SAME = {
    "plain.json": JSON,
    "plain.jsonl": JSONL,
    "lines.json": JSONL,
    "array.jsonl": JSON,
    "one-line.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "joined.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n\ufeff"),
    "utf16.json": JSON.encode("utf-16"),
    "no-extension": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.jsonl.zst": zstd.compress(JSONL.encode()),
    "packed.jsonl.xz": lzma.compress(JSONL.encode()),
    "packed.csv.bz2": bz2.compress(table().encode()),
    "saved.arrow": as_arrow(ROWS),
    "plain.csv": table(),
    "plain.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": 'Questions\nMade "by us, in May\n\n' + table(),
    "text-title.csv": "Text\n" + table(),
    "blank.csv": table([(), HEADER, ("", ""), *PAIRS, (), (" ", "")]),
    "names.csv": table([(" Question", "ANSWER "), *PAIRS]),
    "index.csv": table([("", *HEADER), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table([HEADER, *PAIRS[:2]]) + "\ufeff" + table([HEADER, *PAIRS[2:]]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "plain.parquet": as_parquet(ROWS),
    "plain.xlsx": workbook(a=[HEADER, *PAIRS]),
    "title.xlsx": workbook(a=[["Our data"], [], *([None, *row] for row in (HEADER, *PAIRS))]),
    "sheets.xlsx": workbook(
        about=[["Read me"], ["first"]],
        a=[HEADER, *PAIRS[:2]],
        hidden=[HEADER, ("old", "row")],
        b=[HEADER, *PAIRS[2:]],
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_the_container_changes_nothing(name, tmp_path):
    dataset = read(tmp_path, name, SAME[name])
    assert exchanges(dataset.train) == PAIRS
    assert notes(dataset) == []


def test_what_is_left_out_of_a_file_is_said(tmp_path):
    left_out = read(tmp_path, "a.xlsx", SAME["sheets.xlsx"]).summary["left_out"]
    assert [line.rpartition("/")[2] for line in left_out] == [
        "a.xlsx[hidden]: the sheet is hidden",
        "a.xlsx[about]: the sheet has no known column",
    ]
    (title,) = read(tmp_path, "a.csv", SAME["title.csv"]).summary["left_out"]
    assert title.endswith("above the header on line 4")


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_any_cell_survives_a_table(delimiter, tmp_path):
    rng = random.Random(0)
    bits = [*",;\t|\n\"' \\é", "question", "answer", "text", "\u2028"]
    pairs = [tuple("".join(rng.choices(bits, k=6)) + "x" for _ in HEADER) for _ in range(60)]
    assert (
        exchanges(read(tmp_path, "a.csv", table([HEADER, *pairs], delimiter=delimiter)).train)
        == pairs
    )


@pytest.mark.parametrize("block", [1, 7, 64])
@pytest.mark.parametrize("name", ["plain.json", "plain.jsonl"])
def test_json_is_read_alike_wherever_a_block_ends(name, block, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "BLOCK", block)
    examples = read(tmp_path, name, SAME[name]).train
    assert exchanges(examples) == PAIRS
    assert examples.origin(4).endswith(":18" if name == "plain.json" else ":5")


def test_a_tsv_may_leave_its_quotes_as_typed(tmp_path):
    examples = read(tmp_path, "a.tsv", 'question\tanswer\n"Hi" is?\t"A" word\n').train
    assert exchanges(examples) == [('"Hi" is?', '"A" word')]


def test_one_column_keeps_its_commas_and_its_first_rows(tmp_path):
    dataset = read(tmp_path, "a.csv", "text\nOne, two\nthree\nquestion, answer\n")
    assert dataset.summary["files"][0]["rows"] == 3
    assert dataset.sample_texts[0].startswith("One, two")


def test_numbers_in_json_stay_as_typed(tmp_path):
    rows = "".join(
        f'{{"question": 1, "answer": {cell}}}\n' for cell in ("1.10", "0", "1e3", "false")
    )
    assert [pair[1] for pair in exchanges(read(tmp_path, "a.jsonl", rows).train)] == [
        *("1.10", "0", "1e3", "false")
    ]


def test_spreadsheet_cells_are_what_the_spreadsheet_shows(tmp_path):
    day = datetime.datetime(2024, 3, 5, 14, 7)
    shown = {
        "42": 42,
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "007": (7, "000"),
        "1.10": (1.1, "0.00"),
        "15%": (0.15, "0%"),
        "-$1,234.50": (-1234.5, '"$"#,##0.00'),
        "2.68 €": (2.675, r"#,##0.00\ [$€-407]"),
        "2024-03-05": (day, "mm-dd-yy"),
        "05.03.2024": (day, "dd.mm.yyyy"),
        "5 Mar 24": (day, "d mmm yy"),
        "2:07 PM": (day.time(), "h:mm AM/PM"),
        "2:07 P": (day.time(), "h:mm A/P"),
        "5 M": (day, "d mmmmm"),
        "-4.0": (-4, "0.0;@"),
        "nil": (0, '0;;"nil"'),
        "14.07": (day.time(), "hh.mm"),
        "14h07": (day, 'hh"h"mm'),
        "07 00": (day.time(), "mm ss"),
        "05.03. 14.07": (day, "dd.mm. hh.mm"),
        "26:30": (datetime.timedelta(hours=26.5), "[h]:mm"),
        "(3)": (-3, "0_);(0)"),
        "none": (0, '0;-0;"none"'),
        "1 1/2": (1.5, "# ?/?"),
        "1.23E+04": (12345, "0.00E+00"),
        "012-34-5678": (12345678, "000-00-0000"),
        "0.5 kg": (0.5, '0.0# "kg"'),
        "12 in": (12, 'General" in"'),
        "a\nb": "a_x000D_\nb",
    }
    content = workbook(a=[HEADER, *(("q", cell) for cell in shown.values())])
    assert [pair[1] for pair in exchanges(read(tmp_path, "a.xlsx", content).train)] == list(shown)


def test_merged_and_hidden_cells_are_as_the_spreadsheet_shows_them(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in [
        ("system", *HEADER, "input"),
        *(("s" * (n == 2), f"q{n}", "a", "i") for n in range(2, 7)),
    ]:
        sheet.append(row)
    sheet.merge_cells("A2:A5")
    sheet.row_dimensions[3].hidden = sheet.column_dimensions["D"].hidden = True
    book.save(tmp_path / "a.xlsx")
    dataset = prepare(tmp_path, tmp_path / "a.xlsx")
    assert exchanges(dataset.train) == [*(("s", f"q{n}", "a") for n in (2, 4, 5)), ("q6", "a")]
    assert [line.partition(": ")[2] for line in dataset.summary["left_out"]] == [
        *("1 hidden or filtered row(s), from row 3", "its hidden columns")
    ]


def test_prose_in_a_text_file_is_refused_with_the_form_to_use(tmp_path):
    with pytest.raises(LaunchError, match=r'a\.txt: .*\{"text": "\.\.\."\}'):
        read(tmp_path, "a.txt", "The river runs.\nIt is wide, and slow.\n")


def test_a_float32_stays_as_it_was_typed(tmp_path):
    number = pa.array([0.1], pa.float32())
    message = pa.struct([("role", pa.string()), ("content", pa.float32())])
    chat = [{"role": role, "content": 0.1} for role in ("user", "assistant")]
    for columns in (
        {"question": number, "answer": number.cast(pa.float16())},
        {"chat": pa.array([chat], pa.list_(message))},
    ):
        parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
        assert exchanges(prepare(tmp_path, tmp_path / "a.parquet").train) == [("0.1", "0.1")]


@pytest.mark.parametrize("columns", [None, {"response": "answer"}])
def test_a_repeated_parquet_column_is_refused(columns, tmp_path):
    content = pa.table([["q"], ["a"], ["b"]], names=[*HEADER, "answer"])
    parquet.write_table(content, tmp_path / "a.parquet")
    with pytest.raises(LaunchError, match="could each be the response"):
        prepare(tmp_path, tmp_path / "a.parquet", columns=columns)


@pytest.mark.parametrize("save", [table, lambda rows: workbook(a=rows)])
@pytest.mark.parametrize(
    "cells", [("text", "Kites?"), ("chat", "Kites?"), ("question", "answer"), ("a", "b; text")]
)
def test_a_row_that_holds_a_column_name_is_no_header(cells, save, tmp_path):
    content = save([("", "kind", "asked", "replied"), (1, *cells, "Yes"), (2, "b", "c", "d")])
    with pytest.raises(LaunchError, match="Columns found: kind, asked, replied"):
        read(tmp_path, "a", content)
    mapped = read(tmp_path, "a", content, columns={"prompt": "asked", "response": "replied"})
    assert exchanges(mapped.train) == [(cells[1], "Yes"), ("c", "d")]


GOOD = '{"question": "q", "answer": "a"}\n'
MALFORMED = {
    "cut.jsonl": (GOOD + GOOD[:-2] + "\n" + GOOD, ":2: this row is not valid JSON"),
    "quote.jsonl": (GOOD * 2 + '{"question": "a "b""}\n', ":3: this row is not valid JSON"),
    "comma.jsonl": (GOOD + GOOD.replace("}", ",}"), ":2: .*trailing comma"),
    "twice.jsonl": (GOOD + GOOD.replace("}", ', "answer": "b"}'), ':2: .*"answer" is given twice'),
    "string.jsonl": (GOOD + '"hello"\n', ":2: a row must be an object"),
    "other.jsonl": (GOOD + '{"x": "y"}\n', ":2: cannot tell which columns"),
    "half.jsonl": (GOOD + GOOD.replace('"a"', '"\\ud83d"'), ":2: .*half of a character"),
    "cut.json": ("[\n" + GOOD, ":3: .*ends before its closing"),
    "latin.csv": ("question,answer\nq,a\nq,café\n".encode("cp1252"), ":3: .*'caf' is not UTF-8"),
    "wide.csv": ('question,answer\nq,"a\nb"\nq,one, two\n', ":4: .*this row has 3"),
    "broken.csv": ("question,answer\nq,first half\nsecond half\n", ":3: .*this row has 1"),
    "open.csv": ('question,answer\nq,"a\nq,b\n', ":2: a quote here is not closed"),
    "twice.csv": ("question,answer,answer\nq,a,b\n", ":2: .*could each be the response"),
    "formula.xlsx": (workbook(a=[HEADER, ("q", "=1+1")]), ":2: B2 is a formula"),
    "cut.xlsx": (SAME["plain.xlsx"][:900], ": this is not a sound .xlsx"),
    "cut.parquet": (SAME["plain.parquet"][:-20], ": damaged Parquet"),
    "cut.jsonl.gz": (SAME["packed.jsonl.gz"][:-12], ": cannot read it"),
    "old.xls": (b"\xd0\xcf\x11\xe0", ": .*Save it as plain .xlsx"),
    "stub.json": ("version https://git-lfs.github.com/spec/v1\n", ": .*git lfs pull"),
    "empty.jsonl": ("", ": no usable row"),
    "header.csv": ("question,answer\n", ": no usable row"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_file_is_refused_with_its_line(name, tmp_path):
    content, message = MALFORMED[name]
    with pytest.raises(LaunchError, match=name + message):
        read(tmp_path, name, content)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "name", ["plain.json", "plain.csv", "plain.xlsx", "plain.parquet", "packed.csv.gz"]
)
def test_damage_never_gives_a_traceback(name, tmp_path):
    rng, refused = random.Random(0), 0
    sound = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    for _ in range(25):
        content = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            read(tmp_path, name, bytes(content))
        except LaunchError:
            refused += 1
    assert refused


def named(folder, *names):
    for name in names:
        write_rows(folder / name, [{"question": name, "answer": "a"}])


def prompts(examples):
    return [pair[0] for pair in exchanges(examples)]


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    wanted = ["part2.jsonl", "part10.jsonl", "sub/a.json"]
    clutter = [".hidden/a.json", "~$open.xlsx", "dataset_info.json", "README.md"]
    named(
        tmp_path / "data",
        *wanted,
        *clutter,
        "run/preflight.json",
        "run/recipe.yaml",
        "run/metrics.jsonl",
    )
    assert prompts(prepare(tmp_path, tmp_path / "data").train) == wanted


def test_a_folder_names_the_files_that_it_does_not_read(tmp_path):
    named(tmp_path / "data", "a.jsonl", "notes.txt", "old.xls")
    left_out = prepare(tmp_path, tmp_path / "data").summary["left_out"]
    assert left_out == [f"{tmp_path}/data/{n}: not a data file" for n in ("notes.txt", "old.xls")]


@pytest.mark.parametrize("pattern", ["", "**/*.json*", "*"])
def test_a_run_among_the_data_is_not_data(pattern, tmp_path):
    named(tmp_path / "data", "a.jsonl", "out/metrics.jsonl", "out/.staging/data/summary.json")
    update_state(RunFolder(tmp_path / "data" / "out"), phase="preparing")
    assert prompts(prepare(tmp_path, tmp_path / "data" / pattern).train) == ["a.jsonl"]


def test_a_folders_test_split_is_not_trained_on(tmp_path):
    named(tmp_path / "data", "train.jsonl", "extra.jsonl", "test/train_like.jsonl")
    dataset = prepare(tmp_path, tmp_path / "data", eval=str(tmp_path / "data"))
    assert prompts(dataset.train) == ["extra.jsonl", "train.jsonl"]
    assert prompts(dataset.eval) == ["test/train_like.jsonl"]


def test_globs_and_lists_read_each_file_once(tmp_path):
    named(tmp_path, "a1.jsonl", "a2.jsonl", "b [1].jsonl")
    paths = [tmp_path / "b [1].jsonl", tmp_path / "a*.jsonl", tmp_path / "a1.jsonl"]
    assert prompts(prepare(tmp_path, paths).train) == ["b [1].jsonl", "a1.jsonl", "a2.jsonl"]


def test_a_missing_file_gets_the_nearest_name(tmp_path):
    named(tmp_path, "train.jsonl")
    with pytest.raises(LaunchError, match=r"data.path: there is no file .*Did you mean .*jsonl\?"):
        prepare(tmp_path, tmp_path / "train.json")


def test_the_limit_counts_rows_across_files_and_reads_no_further(tmp_path):
    named(tmp_path, "a.jsonl", "b.jsonl")
    with (tmp_path / "b.jsonl").open("a") as file:
        file.write("not JSON\n")
    assert prompts(prepare(tmp_path, tmp_path / "*.jsonl", limit=2).train) == ["a.jsonl", "b.jsonl"]
