"""`generate` through pliant.torch.optimize, against transformers' own loop."""

import http.client
import json
from urllib.parse import urlsplit

import pytest
import torch
import transformers
from architectures import VOCABULARY, padded_batch
from optimize_checks import assert_close, counted, llama, pair, runs_padded, unlabelled
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.llama import modeling_llama

import pliant.torch
from pliant._binding.c import lib
from pliant.torch._optimize import lowering

PROMPTS = unlabelled(padded_batch("left"))
ENDS = list(range(10, 22))


@pytest.fixture(scope="module")
def both():
    return pair(llama())


def assert_same_tokens(ours, own, prompts=PROMPTS, **settings):
    found, wanted = (
        x.generate(**prompts, **{"max_new_tokens": 12} | settings) for x in (ours, own)
    )
    assert found.tolist() == wanted.tolist()
    return found


def word_tokenizer():
    words = Tokenizer(models.WordPiece({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", eos_token="w3"
    )


def test_no_prompt_compiles_again(both):
    assert_same_tokens(*both)
    before = counted("traces"), counted("compiles")
    for lengths in (1,), (40, 40), (2, 1, 100):
        assert_same_tokens(
            *both, unlabelled(padded_batch("left", lengths)), eos_token_id=lengths[0]
        )
    assert (counted("traces"), counted("compiles")) == before


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": ENDS},
        {"eos_token_id": ENDS, "min_new_tokens": 7, "pad_token_id": 0},
        {"eos_token_id": None, "max_new_tokens": None, "max_length": 30},
        {
            "repetition_penalty": 1.5,
            "suppress_tokens": [*range(40, 60)],
            "bad_words_ids": [[7], [8, 9]],
        },
        {"num_beams": 3, "eos_token_id": ENDS},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "eos_token_id": ENDS},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"do_sample": True, "top_p": 1e-6, "top_k": 0},
        {"num_beams": 2, "eos_token_id": ENDS, "pad_token_id": 0},
        {"sequence_bias": [[[9], 3.0]], "eos_token_id": ENDS},
        {"logits_processor": [lambda _, scores: -scores]},
        {"no_repeat_ngram_size": 1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_settings(both, settings):
    assert_same_tokens(*both, **settings)


def test_samples_follow_the_seed_and_the_distribution(both):
    ours, own = both
    ids, settings = (
        PROMPTS["input_ids"][:1, :3],
        {"do_sample": True, "temperature": 0.7, "top_k": 5},
    )

    def sampled(seed):
        torch.manual_seed(seed)
        return ours.generate(ids, max_new_tokens=1, num_return_sequences=2000, **settings)[:, -1]

    assert torch.equal(sampled(0), sampled(0)) and not torch.equal(sampled(0), sampled(1))
    logits, tokens = own(ids).logits[0, -1].detach().topk(5)
    shares = (sampled(0)[:, None] == tokens).float().mean(0)
    assert_close(shares, (logits / 0.7).softmax(0), 0.04)


def test_scores_and_the_samples_that_come_with_them(both):
    results = []
    for model in both:
        torch.manual_seed(0)
        settings = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        results.append(model.generate(**PROMPTS, do_sample=True, max_new_tokens=5, **settings))
    for name in "sequences", "scores", "logits":
        assert_close(*(result[name] for result in results))


def test_stop_strings(both):
    letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(VOCABULARY)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    prompt = {"input_ids": PROMPTS["input_ids"][:1]}
    stop = tokenizer.decode(assert_same_tokens(*both, prompt)[0, -8:-6])
    assert assert_same_tokens(*both, prompt, stop_strings=stop, tokenizer=tokenizer).shape[1] == 29


class Streamer:
    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(ids.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("ends", [ENDS, None])
def test_a_streamer_and_stopping_criteria(both, ends):
    criteria = transformers.StoppingCriteriaList([lambda ids, _: ids[:, -1] % 5 == 0])
    streamers = Streamer(), Streamer()
    for model, streamer in zip(both, streamers, strict=True):
        settings = {"stopping_criteria": criteria, "eos_token_id": ends, "max_new_tokens": 12}
        model.generate(**PROMPTS, streamer=streamer, **settings)
    assert streamers[0].calls == streamers[1].calls


@pytest.mark.parametrize(
    ("why", "settings"),
    [
        ("SequenceBiasLogitsProcessor in a beam", {"sequence_bias": [[[9], 9.0]], "num_beams": 2}),
        ("cache_implementation", {"cache_implementation": "static"}),
        ("not on its left", {"prompts": unlabelled(padded_batch("right"))}),
    ],
)
def test_other_settings_run_the_own_loop_and_say_so(why, settings):
    with runs_padded(why):
        assert_same_tokens(*pair(llama(), strict=False), **settings)


@pytest.mark.parametrize("weights", [None, "shared"])
def test_changed_weights_are_seen(weights):
    ours, own = pair(llama(), weights=weights)
    before = assert_same_tokens(ours, own)
    for model in ours, own:
        model.model.layers[0].mlp.down_proj.weight.data.neg_()
    assert not torch.equal(assert_same_tokens(ours, own), before)


@pytest.mark.parametrize(
    ("weights", "is_small", "autocasts", "copies"),
    [
        (None, True, False, 1),
        (None, False, False, 0),
        (None, False, True, 0.5),
        ("shared", True, True, 0),
        ("f32", False, False, 1),
    ],
)
def test_what_is_copied(weights, is_small, autocasts, copies, monkeypatch):
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    ours, own = pair(llama(), weights=weights)
    matrices = sum(x.weight.nbytes for x in own.modules() if isinstance(x, torch.nn.Linear))
    monkeypatch.setattr(lowering, "_MOST_COPIED", matrices if is_small else matrices // 4)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        assert_same_tokens(ours, own, max_new_tokens=1)
    in_store = lib.pli_store_bytes(ours._pliant.library.weights.pointer)
    copied = in_store - sum(x.nbytes for x in own.parameters())
    assert copied / matrices == pytest.approx(copies, abs=0.15)


@pytest.mark.parametrize(("weights", "most"), [("bf16", 0.03), ("int8", 0.05), ("int4", 0.5)])
def test_rounded_weights_are_for_inference_only(weights, most):
    ours, own = pair(llama(), weights=weights)
    ids = PROMPTS["input_ids"][:1]
    assert_close(ours(ids).logits, own(ids).logits)
    with torch.no_grad():
        found, wanted = ours(ids).logits, own(ids).logits
    assert most / 30 < (found - wanted).norm() / wanted.norm() < most
    assert ours.generate(ids, max_new_tokens=1)[0, -1] == found[0, -1].argmax()


class ScalesByItsInput(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        scale = x.sum(-1).tanh()
        return (super().forward(x, **others).movedim(-1, 0) * scale).movedim(0, -1)


class ScalesByASign(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        return super().forward(x, **others) * (x[..., :1] > 0)


@pytest.mark.parametrize("kind", [ScalesByItsInput, ScalesByASign])
def test_the_last_layer_may_read_more_than_its_residual(kind, monkeypatch):
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    model = llama(num_hidden_layers=1)
    model.model.layers[0].__class__ = kind
    ours, own = pair(model)
    assert_same_tokens(ours, own, max_new_tokens=3)
    assert_same_tokens(ours, own, max_new_tokens=3, logits_processor=[lambda _, scores: scores])


def test_as_a_model_of_pliants(both):
    ours, own = both
    model = pliant.torch.language_model(ours, word_tokenizer())
    wanted = own.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[0, 3:].tolist()
    result = model.generate("w5 w6 w7", max_tokens=4)
    assert (result.ids, result.text.split()) == (wanted, [f"w{i}" for i in wanted])
    request = json.dumps({"prompt": "w5 w6 w7", "max_tokens": 4, "temperature": 0, "model": "tiny"})
    with model.serve(port=0, name="tiny") as server:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
        connection.request("POST", "/v1/completions", request, {"Content-Type": "application/json"})
        assert json.load(connection.getresponse())["choices"][0]["text"] == result.text
    with pytest.raises(pliant.UnsupportedError, match="weights are PyTorch's"):
        model.train([[5, 6]])
    with pytest.raises(TypeError, match="that `optimize` has changed"):
        pliant.torch.language_model(own, word_tokenizer())
