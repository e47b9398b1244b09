"""Hub data sets, through the real client, from a mock hub on loopback."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
import yaml
from huggingface_hub import constants
from pyarrow import parquet

from launcher.errors import LaunchError
from tests.data.helpers import exchanges, prepare

COMMIT = "c" * 40


def shard(name):
    row = {"instruction": name, "input": "", "output": "a", "text": "Below is an instruction"}
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist([row]), file)
    return file.getvalue()


def line(name):
    return json.dumps({"question": name, "answer": "a"}).encode()


def repository(*names, **card):
    text = f"---\n{yaml.safe_dump(card or {'license': 'mit'})}---\n"
    return {"README.md": text.encode()} | {name: shard(name) for name in names}


def subset(name):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]
    return {"config_name": name, "data_files": files}


TRAIN = ["data/train-00000-of-00002-a09b.parquet", "data/train-00001-of-00002-74b3.parquet"]
REPOSITORIES = {
    "owner/alpaca": repository(*TRAIN, "data/test-00000-of-00001.parquet"),
    "owner/chat": repository(*(f"data/train_{k}-00000-of-00001.parquet" for k in ("sft", "gen"))),
    "owner/maths": repository(
        *(f"{name}/{split}-0.parquet" for name in ("main", "hard") for split in ("train", "test")),
        configs=[subset("main"), subset("hard")],
    ),
    "owner/bare": {"rows.json": b'[{"question": "bare", "answer": "a"}]'},
    "owner/folders": {name: line(name) for name in ("train/a.jsonl", "test/train_like.jsonl")},
    "owner/copies": repository("train.parquet") | {"train.jsonl": line("train.parquet")},
    "owner/parts": {name: line(name) for name in ("a.jsonl", "b.jsonl")},
    "owner/lines": {"train.txt": b"One, two\nthree\n"},
    "owner/field": repository(
        "a.json", configs=[subset("main") | {"data_files": "a.json", "field": "x"}]
    ),
    "owner/photos": {"train/a.jpg": b"", "train/b.jpg": b""},
    "owner/script": {"README.md": b"", "script.py": b"raise SystemExit"},
}


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append(path)
        name, _, file = path.partition("/datasets/")[2].partition("/resolve/")
        name = "/".join(name.split("/")[:2])
        files, headers, status = REPOSITORIES.get(name), {"X-Repo-Commit": COMMIT}, 200
        if files is None:
            gated = name == "owner/gated"
            status, body = (403 if gated else 404), b"{}"
            headers["X-Error-Code"] = "GatedRepo" if gated else "RepoNotFound"
        elif file:
            body = files[file.partition("/")[2]]
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def requests(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.requests, address = [], f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.requests
        server.shutdown()


def prompts(examples):
    return [pair[0] for pair in exchanges(examples)]


@pytest.mark.parametrize(
    ("path", "settings", "expected"),
    [
        ("owner/alpaca", {}, TRAIN),
        ("owner/alpaca", {"split": "test"}, ["data/test-00000-of-00001.parquet"]),
        ("owner/chat@train_sft", {}, ["data/train_sft-00000-of-00001.parquet"]),
        ("owner/maths:hard", {}, ["hard/train-0.parquet"]),
        ("owner/bare", {}, ["bare"]),
        ("owner/folders", {}, ["train/a.jsonl"]),
        ("owner/copies", {}, ["train.parquet"]),
    ],
)
def test_one_split_is_downloaded_and_read(path, settings, expected, requests, tmp_path):
    assert prompts(prepare(tmp_path, path, **settings).train) == expected
    assert len({request for request in requests if ".parquet" in request}) <= len(expected)


def test_evaluation_takes_the_test_split(requests, tmp_path):
    dataset = prepare(tmp_path, "owner/maths:main", eval="owner/maths:main")
    assert prompts(dataset.eval) == ["main/test-0.parquet"]
    assert dataset.eval.origin(0) == "owner/maths/main/test-0.parquet:1"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("owner/chat", "no split `train`, only train_gen, train_sft.*owner/chat@SPLIT"),
        ("owner/maths", "several subsets.*owner/maths:main"),
        ("owner/maths:easy", "no subset `easy`"),
        ("owner/script", "If a script loads it"),
        ("owner/field", "its card sets field"),
        ("owner/photos", "only text can be trained on"),
        ("owner/gated", "gated"),
        ("owner/missing", "not found"),
    ],
)
def test_each_failure_has_its_remedy(path, message, requests, tmp_path):
    with pytest.raises(LaunchError, match=message):
        prepare(tmp_path, path)


def test_a_text_file_has_a_row_a_line(requests, tmp_path):
    texts = prepare(tmp_path, "owner/lines").sample_texts
    assert texts == ["One, two<|im_end|>", "three<|im_end|>"]


@pytest.mark.parametrize(
    ("path", "files"), [("owner/alpaca", TRAIN), ("owner/parts", ["a.jsonl", "b.jsonl"])]
)
def test_offline_a_whole_split_is_read_and_part_of_one_is_not(
    path, files, requests, tmp_path, monkeypatch
):
    prepare(tmp_path, path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    requests.clear()
    assert prompts(prepare(tmp_path / "again", path).train) == files
    next(tmp_path.glob(f"hub/*/snapshots/*/{files[1]}")).unlink()
    with pytest.raises(LaunchError, match="not wholly in the cache"):
        prepare(tmp_path, path)
    assert requests == []


@pytest.mark.parametrize("path", ["private/train.jsonl", "present/train", "train"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path, requests, tmp_path):
    (tmp_path / "present").mkdir()
    with pytest.raises(LaunchError, match="there is no file"):
        prepare(tmp_path, path)
    assert requests == []
