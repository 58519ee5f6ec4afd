"""Pliant and huggingface_hub share one cache: each uses what the other downloaded."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PLIANT = Path(__file__).parents[2] / "build" / "pliant"
REPO = "owner/model"
COMMIT = "1234567890abcdef" * 2 + "12345678"
TEXT = "one cache"


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


FILES = {"config.json": b"{}", "tokenizer.json": byte_tokenizer().to_str().encode()}

# The hub names a small file by git's hash, and a large one by SHA-256.
ETAGS = {
    "config.json": hashlib.sha1(b"blob 2\0{}").hexdigest(),
    "tokenizer.json": hashlib.sha256(FILES["tokenizer.json"]).hexdigest(),
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rsplit("/", 1)[1]
        self.send_response(200 if name in FILES else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(FILES.get(name, b""))))
        if name in FILES:
            self.send_header("ETag", f'"{ETAGS[name]}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return name

    def do_GET(self):
        name = self.do_HEAD()
        if name in FILES:
            self.server.downloads.append(name)
            self.wfile.write(FILES[name])


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.downloads = []
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def check_pliant_tokenizes(hub, cache, offline):
    settings = {
        "HF_ENDPOINT": hub.endpoint,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    command = [PLIANT, "tokenize", REPO, "--text", TEXT, "--json"]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert json.loads(output.splitlines()[0])["ids"] == byte_tokenizer().encode(TEXT).ids


def python_download(hub, cache, name, offline):
    path = huggingface_hub.hf_hub_download(
        REPO, name, cache_dir=cache, endpoint=hub.endpoint, token=False, local_files_only=offline
    )
    return Path(path).read_bytes()


@pytest.mark.parametrize("offline", [True, False])
def test_python_uses_what_pliant_downloaded(hub, tmp_path, offline):
    check_pliant_tokenizes(hub, tmp_path, offline=False)
    for name, contents in FILES.items():
        assert python_download(hub, tmp_path, name, offline) == contents
    assert sorted(hub.downloads) == sorted(FILES)

    absent = huggingface_hub.try_to_load_from_cache(REPO, "chat_template.jinja", tmp_path)
    assert absent is huggingface_hub._CACHED_NO_EXIST
    scan = huggingface_hub.scan_cache_dir(tmp_path)
    assert scan.warnings == []
    assert [(repo.repo_id, list(repo.refs)) for repo in scan.repos] == [(REPO, ["main"])]


@pytest.mark.parametrize("offline", [True, False])
def test_pliant_uses_what_python_downloaded(hub, tmp_path, offline):
    for name in FILES:
        python_download(hub, tmp_path, name, offline=False)
    check_pliant_tokenizes(hub, tmp_path, offline)
    assert sorted(hub.downloads) == sorted(FILES)
