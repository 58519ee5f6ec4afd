"""Log-probabilities, masks and the rest of what a request may ask for, from Python."""

import json
import pathlib
import shutil

import pytest

import pliant

TOKENIZER = pathlib.Path(__file__).parents[1] / "data/tokenizers/byte_level.json"
PROMPT = [5, 9, 200, 31, 77, 5, 9, 200, 31, 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    blank, folder = tmp_path_factory.mktemp("blank"), tmp_path_factory.mktemp("model")
    shutil.copy(TOKENIZER, blank / "tokenizer.json")
    config = {"model_type": "llama", "vocab_size": 300, "eos_token_id": 299, "hidden_size": 32}
    config |= {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (blank / "config.json").write_text(json.dumps(config))
    pliant.lm.load(blank, from_scratch=True).save(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return pliant.lm.load(folder)


def test_log_probabilities_are_the_scores(model):
    options = {"max_tokens": 5, "temperature": 2, "seed": 1, "presence_penalty": 1}
    options |= {"logprobs": True, "prompt_logprobs": True, "top_logprobs": 2}
    [result] = model.generate([PROMPT], **options)
    [scores] = model.score([PROMPT + result.ids])
    assert result.prompt_logprobs + result.logprobs == scores.tolist()
    assert [len(top) for top in result.prompt_top_logprobs + result.top_logprobs] == [2] * 14
    with model.generator() as generator:
        generator.submit(PROMPT, **options)
        updates = list(generator)
    assert [value for update in updates for value in update.logprobs] == result.logprobs
    assert updates[-1].result == result
    assert model.generate([PROMPT], max_tokens=2, logit_bias={8: 100})[0].ids == [8, 8]


def test_a_mask_chooses_tokens_and_its_errors_are_kept(model):
    def count_up(query):
        query.allow_only([(query.ids or [62])[-1] + 1])

    def fail(error):
        def mask(query):
            raise error

        return mask

    assert model.generate([PROMPT], max_tokens=3, token_mask=count_up)[0].ids == [63, 64, 65]
    with pytest.raises(KeyError, match="lost"):
        model.generate([PROMPT], token_mask=fail(KeyError("lost")))
    with model.generator() as generator:
        generator.submit(PROMPT, token_mask=fail(KeyError("lost")))
        generator.submit(PROMPT, max_tokens=2, token_mask=count_up)
        failed, *_, last = generator
        assert failed.error == "the token mask raised KeyError('lost')"
        assert last.result.ids == [63, 64]
        generator.submit(PROMPT, token_mask=fail(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            generator.step()


def test_speculation_changes_no_result(folder, model):
    options = {"max_tokens": 30, "logprobs": True, "logit_bias": {5: 1.0}}
    wanted = model.generate([PROMPT], **options)
    for way in ("lookup", pliant.lm.load(folder)):
        assert model.generate([PROMPT], speculate=way, **options) == wanted
        assert model.throughput["accepted_tokens"] > 10
    with model.generator(speculate=pliant.lm.load(folder), draft_tokens=3) as generator:
        generator.submit(PROMPT, **options)
        assert list(generator)[-1].result == wanted[0]
        assert generator.info["accepted_tokens"] > 10
    with pytest.raises(TypeError, match="lookup"):
        model.generate([PROMPT], speculate="guess")
    with pytest.raises(pliant.ArgumentError, match="itself"):
        model.generate([PROMPT], speculate=model)


def test_requests_choose_adapters_and_reuse_their_own_prefixes(folder, model, tmp_path):
    tuned, text = pliant.lm.load(folder), "bees see the sea, and the sea sees bees"
    tuned.add_adapter(2)
    tuned.train([text], steps=2, learning_rate=0.1)
    tuned.save(tmp_path)
    options = {"max_tokens": 3, "logprobs": True}
    wanted = [each.generate(text, **options) for each in (model, tuned)]
    assert wanted[0] != wanted[1]
    with model.generator(cache_bytes=1 << 20) as generator:
        adapter = generator.load_adapter(tmp_path)
        for again in (False, True):
            for choice in (None, adapter):
                generator.submit(text, adapter=choice, **options)
            results = [update.result for update in generator if update.result]
            assert results == wanted
            assert [result.cached_tokens > 0 for result in results] == [again, again]
    with model.generator() as generator, pytest.raises(ValueError, match="this generator"):
        generator.submit(text, adapter=adapter)
