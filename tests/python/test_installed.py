"""The installed command, run in a folder of its own, gives the answers of the Python package."""

import contextlib
import http.client
import json
import pathlib
import shutil
import subprocess
import sys
import urllib.parse

import numpy as np
import pytest

import pliant

COMMAND = pathlib.Path(sys.executable).with_name("pliant")
TOKENIZER = pathlib.Path(__file__).parents[1] / "data/tokenizers/byte_level.json"


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A folder outside the source tree, with a tiny decoder in `model`."""
    blank, folder = tmp_path_factory.mktemp("blank"), tmp_path_factory.mktemp("elsewhere")
    shutil.copy(TOKENIZER, blank / "tokenizer.json")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 1, **sizes}
    (blank / "config.json").write_text(json.dumps(config))
    pliant.lm.load(blank, from_scratch=True).save(folder / "model")
    return folder


@pytest.fixture(scope="module")
def wanted(elsewhere):
    model = pliant.lm.load(elsewhere / "model")
    ids, embedding = model.generate("bees", max_tokens=4).ids, model.embed("bees")
    assert ids and embedding.any()
    return ids, embedding.tolist()


def first_result(folder, *words):
    output = subprocess.check_output([COMMAND, *words, "--json"], cwd=folder)
    return json.loads(output.splitlines()[0])


def reply_to(url, path, body=None):
    address = urllib.parse.urlsplit(url).netloc
    with contextlib.closing(http.client.HTTPConnection(address)) as link:
        link.request("POST" if body else "GET", path, body and json.dumps(body))
        response = link.getresponse()
        assert response.status == 200
        return response.read()


def test_it_generates_and_embeds(elsewhere, wanted):
    generated = first_result(elsewhere, "generate", "model", "--prompt=bees", "--max-tokens=4")
    embedded = first_result(elsewhere, "embed", "model", "--text=bees")
    assert (generated["ids"], np.float32(embedded["embedding"]).tolist()) == wanted


def test_it_serves(elsewhere, wanted):
    words = [COMMAND, "serve", "model", "--port=0", "--json"]
    with subprocess.Popen(words, cwd=elsewhere, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            asked = {"prompt": "bees", "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            (choice,) = json.loads(reply_to(url, "/v1/completions", asked))["choices"]
            (embedded,) = json.loads(reply_to(url, "/v1/embeddings", {"input": "bees"}))["data"]
            page = reply_to(url, "/")
        finally:
            server.terminate()
        assert server.wait() == 0
    assert (choice["token_ids"], np.float32(embedded["embedding"]).tolist()) == wanted
    assert b"<html" in page
