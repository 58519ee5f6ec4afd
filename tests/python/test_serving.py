"""A model that Python has loaded, behind its server."""

import contextlib
import http.client
import json
import pathlib
import shutil
import threading

import pytest

import pliant

TOKENIZER = pathlib.Path(__file__).parents[1] / "data/tokenizers/byte_level.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blank")
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1}
    config |= {"intermediate_size": 8, "num_attention_heads": 1, "max_position_embeddings": 10**8}
    (folder / "config.json").write_text(json.dumps(config))
    return pliant.lm.load(folder, from_scratch=True)


@contextlib.contextmanager
def completion(server, key="secret", **body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.info["port"])) as link:
        link.request(
            "POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {key}"}
        )
        yield link.getresponse()


def test_it_serves_what_it_generates(model):
    wanted = model.generate("bees", max_tokens=8, temperature=1, top_k=0, seed=3, logprobs=True)
    with model.serve(port=0, name="mine", api_key="secret", batch_size=2) as server:
        asked = {"model": "mine", "prompt": "bees", "max_tokens": 8, "seed": 3}
        with completion(server, **asked, return_token_ids=True) as response:
            (choice,) = json.load(response)["choices"]
        with completion(server, "wrong", **asked) as response:
            assert response.status == 401
        assert server.info["finished_requests"] == 1
        with pytest.raises(RuntimeError, match="being served"):
            model.generate("bees")
    assert (choice["token_ids"], choice["text"]) == (wanted.ids, wanted.text)
    assert model.generate("bees", max_tokens=1).ids
    with pytest.raises(ValueError, match="closed"):
        _ = server.info


def test_a_refusal_leaves_the_model_free(model):
    with pytest.raises(pliant.ArgumentError, match="needs an API key"):
        model.serve(host="0.0.0.0")
    with pytest.raises(TypeError, match="prot"):
        model.serve(prot=0)
    assert model.generate("bees", max_tokens=1).ids


def test_closing_can_cut_a_request_short(model):
    server = model.serve(port=0)
    waiter = threading.Thread(target=server.wait)
    waiter.start()
    with completion(
        server, prompt="bees", max_tokens=10**8, ignore_eos=True, stream=True
    ) as response:
        assert response.readline().startswith(b"data: ")
        server.close(timeout=0.01)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    waiter.join()
    assert model.generate("bees", max_tokens=1).ids


def test_a_generator_shares_prefixes_within_a_salt(model):
    cached = []
    with model.generator() as generator:
        for salt in "a", "b", "a":
            generator.submit(list(range(20)), max_tokens=1, cache_salt=salt)
            cached += [update.result.cached_tokens for update in generator]
    assert cached == [0, 0, 19]
    with pytest.raises(ValueError, match="the generator is closed"):
        generator.step()
