"""Hub ids, against a mock hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.preflight import cases, folders
from tests.preflight.helpers import contents, written

COMMIT = "c" * 40
TOKEN = "hf_not_a_real_token"
# The client reads its address once, at import, so each set of conditions gets a process.
INSPECT = """
import json, sys
from launcher.preflight import inspect
options = {"must_train": True, "avoid_torch": True}
found = {}
for name in sys.argv[1:]:
    found[name] = inspect(name, download_weights="small" not in name, **options).to_json()
print(json.dumps(found))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path.startswith("/token/"):
            return self.answer(200, b"{}", **self.xet_access(self.path.removeprefix("/token/")))
        if self.path.startswith("/storage/"):
            return self.answer(int(self.path.split("/")[2]))
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name, listing = "/".join(parts[:2]), self.path.startswith("/api/")
        files = self.server.repositories.get(name)
        if files is None:
            return self.answer(401 if name == "team/private" else 404, error="RepoNotFound")
        if listing:
            siblings = [{"rfilename": file} for file in files]
            return self.answer(
                200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
            )
        if name == "team/gated":
            return self.answer(401, error="GatedRepo")
        file, xet = "/".join(parts[4:]), {}
        if name.startswith("xet/") and file.endswith(".safetensors"):
            route = f"http://127.0.0.1:{self.server.server_port}/token/{parts[1]}"
            xet = {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": route}
        return self.answer(200, files[file], **xet)

    do_HEAD = do_GET

    def xet_access(self, status):
        """Access to a storage service that answers every request with `status`."""
        url = f"http://127.0.0.1:{self.server.server_port}/storage/{status}/{TOKEN}"
        expiry = str(2**32)
        return {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": TOKEN, "X-Xet-Token-Expiration": expiry}

    def answer(self, status, body=b"", error=None, **headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    sharded = folders.chat_folder()
    sharded.split_weights()
    sharded.files |= {"pytorch_model.bin": b"other format", "onnx/config.json": {}}
    adapter = cases.adapter_without_new_rows().folder
    adapter.files["adapter_config.json"]["base_model_name_or_path"] = "team/gated"
    gptq = folders.chat_folder()
    gptq.files["config.json"]["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    made = {
        "gptq": gptq,
        "sound": sharded,
        "small": sharded,
        "gated": sharded,
        "stub": cases.pointer_model_only().folder,
        "adapter": adapter,
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.repositories = {
            f"team/{name}": contents(written(folder, tmp_path / name))
            for name, folder in made.items()
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def ask(hub, tmp_path, *models, **variables):
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
    environment |= {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1", **variables}
    command = [sys.executable, "-c", INSPECT, *models]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert TOKEN not in done.stdout + done.stderr and "127.0.0.1" not in done.stdout + done.stderr
    return json.loads(done.stdout)


def test_one_weight_format_is_fetched_and_only_after_the_small_files_pass(hub, tmp_path):
    found = ask(hub, tmp_path, "team/sound", "team/stub", "team/small", "team/adapter", "team/gptq")
    assert [result["verdict"] for result in found.values()] == [
        "healthy",
        "refuse",
        "healthy",
        "healthy",
        "refuse",
    ]
    weights = {path for path in hub.requests if path.endswith((".safetensors", ".bin"))}
    shards = {f"/team/sound/resolve/{COMMIT}/model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    assert weights == shards | {f"/team/adapter/resolve/{COMMIT}/adapter_model.safetensors"}
    assert not any("gated" in path or "onnx" in path for path in hub.requests)


def test_each_failure_has_its_own_remedy(hub, tmp_path):
    words = {"team/gated": "Accept its terms", "team/private": "private", "team/typo": "not found"}
    for variables in ({}, {"HF_TOKEN": TOKEN}):
        found = ask(hub, tmp_path, *words, **variables)
        for model, word in words.items():
            assert word in found[model]["findings"][0]["message"]


def test_a_failed_xet_download_gives_its_status_and_no_address(hub, tmp_path):
    models = [f"xet/{status}" for status in (401, 403, 429, 500)]
    hub.repositories |= dict.fromkeys(models, hub.repositories["team/sound"])
    retries = {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    found = ask(hub, tmp_path, *models, HF_HUB_DISABLE_XET="0", **retries)
    for model in models:
        message = found[model]["findings"][-1]["message"]
        assert f"storage answered with status {model[-3:]}" in message


def test_a_mirrors_advice_of_an_endless_timeout_does_no_harm(hub, tmp_path):
    found = ask(hub, tmp_path, "team/sound", HF_HUB_ETAG_TIMEOUT="1500000000")
    assert found["team/sound"]["verdict"] == "healthy"


def test_offline_the_cache_is_used_and_a_folder_needs_no_network(hub, tmp_path):
    ask(hub, tmp_path, "team/sound")
    hub.requests.clear()
    assert (
        ask(hub, tmp_path, str(tmp_path / "sound"))[str(tmp_path / "sound")]["verdict"] == "healthy"
    )
    assert hub.requests == []
    hub.shutdown()
    hub.socket.close()
    for variables, word in (({}, "cannot be reached"), ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE")):
        found = ask(hub, tmp_path, "team/sound", "team/stub", **variables)
        assert found["team/sound"]["verdict"] == "healthy"
        assert word in found["team/stub"]["findings"][0]["message"]
