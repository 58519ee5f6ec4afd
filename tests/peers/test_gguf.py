"""GGUF files written by the `gguf` package, against transformers on the weights that it decodes."""

import json
import random

import gguf
import pytest
import torch
from conftest import run_program
from decoder_checks import randomized
from gguf import GGMLQuantizationType as Type
from gguf_models import TYPES, finish, write_gguf
from test_tokenizer import SAMPLES, random_texts
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)
from transformers.tokenization_utils_base import generate_merges

VOCABULARY = 75
EXACT = ["--compute", "f32", "--kv", "f32"]


def write_model(path, family, kinds, settings=None, **options):
    """Writes a model whose matrices take the types in turn, and gives transformers' equal."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "gpt2":
        sizes["n_inner"] = 512
    else:
        sizes |= {"intermediate_size": 512, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 128}
    config = AutoConfig.for_model(
        family, **sizes | (settings or {}), bos_token_id=1, eos_token_id=2
    )
    model = randomized(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    write_gguf(path, model, kinds, **options)
    return model


ROWS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (100, 2, 33)]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_type(kind, tmp_path, score_error):
    model = write_model(tmp_path / "x.gguf", "llama", [kind])
    assert score_error(tmp_path / "x.gguf", model, ROWS, *EXACT) < 1e-3


def stretched(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | parameters}


ORIGINAL = {"original_max_position_embeddings": 32}
ARCHITECTURES = {
    "gpt2": {},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": stretched("linear"),
    "llama-llama3": stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "mistral": {"sliding_window": 7, "head_dim": 128},
    "qwen2": stretched("yarn", beta_fast=4.0, **ORIGINAL),
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 256},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
    | {"norm_topk_prob": True},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_with_mixed_types(name, tmp_path, score_error):
    kinds = [Type.Q6_K, Type.F16, Type.Q4_K, Type.Q8_0, Type.F32, Type.IQ4_XS, Type.Q5_1]
    model = write_model(tmp_path / "x.gguf", name.split("-")[0], kinds, ARCHITECTURES[name])
    assert score_error(tmp_path / "x.gguf", model, ROWS, *EXACT) < 1e-3


def test_split_file(tmp_path, score_error):
    options = {"split_max_tensors": 8, "small_first_shard": True}
    model = write_model(tmp_path / "x.gguf", "llama", [Type.Q4_0], **options)
    assert score_error(tmp_path / "x-00003-of-00004.gguf", model, ROWS, *EXACT) < 1e-3


def write_tokenizer(path, peer, pre=None, scores=None):
    """A file with nothing but the peer's tokenizer: byte-level, or with scores SentencePiece."""
    writer = gguf.GGUFWriter(path, "llama")
    tokens = peer.convert_ids_to_tokens(range(len(peer)))
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for index, added in peer.added_tokens_decoder.items():
        kinds[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    if scores:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, 0.0) for token in tokens])
        kinds[3:259] = [gguf.TokenType.BYTE] * 256
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        merges = json.loads(peer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_eos_token_id(peer.eos_token_id)
    if peer.chat_template:
        writer.add_chat_template(peer.chat_template)
    finish(writer)


TEXTS = [text for text in SAMPLES if text] + random_texts(300, seed=0)


def assert_same_ids(path, peer):
    results, _ = run_program("tokenize", path, [{"text": text} for text in TEXTS])
    for text, result in zip(TEXTS, results, strict=True):
        assert result["ids"] == peer.encode(text), ascii(text)


def test_published_tokenizer_and_chat_template(tmp_path):
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in tokenizer.json.
    peer = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    write_tokenizer(tmp_path / "x.gguf", peer, "smollm")
    assert_same_ids(tmp_path / "x.gguf", peer)
    messages = [{"role": "user", "content": SAMPLES[0]}]
    (result,), _ = run_program("tokenize", tmp_path / "x.gguf", [{"text": SAMPLES[0]}], "--chat")
    wanted = peer.apply_chat_template(messages, add_generation_prompt=True)
    assert result["ids"] == wanted["input_ids"]


def train_without_words(pre_tokenizer, **options):
    """Merges that run across any cut between words, so that a missing cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=3000, max_token_length=6, show_progress=False, **options
    )
    tokenizer.train_from_iterator(TEXTS[:100], trainer)
    return json.loads(tokenizer.to_str())["model"]


@pytest.mark.parametrize(
    ("pre", "kind"),
    [("gpt-2", GPT2Tokenizer), ("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)],
)
def test_byte_level_tokenizer(pre, kind, tmp_path):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = train_without_words(spelling, initial_alphabet=spelling.alphabet())
    peer = kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    peer.add_tokens(["<both>"])
    write_tokenizer(tmp_path / "x.gguf", peer, pre)
    assert_same_ids(tmp_path / "x.gguf", peer)


def test_sentencepiece_tokenizer(tmp_path):
    pieces = train_without_words(pre_tokenizers.Metaspace(split=False))["vocab"]
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    rng = random.Random(0)
    scores = {piece: -float(rng.randrange(500)) for piece in pieces if piece not in first}
    vocab = {token: index for index, token in enumerate([*first, *scores])}
    peer = LlamaTokenizer(vocab=vocab, merges=generate_merges(vocab, scores), add_bos_token=True)
    write_tokenizer(tmp_path / "x.gguf", peer, scores=scores)
    assert_same_ids(tmp_path / "x.gguf", peer)
