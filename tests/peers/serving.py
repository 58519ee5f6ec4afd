"""What the tests of `pliant serve` share: small chat models, and a server on a loopback port."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from conftest import PROGRAM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
BOS, EOS = "<|begin_of_text|>", "<|im_end|>"
SPECIAL = [BOS, EOS, "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
WIDTH = 64

# No proxy may stand between a test and its server.
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))


def spelled(text):
    """A character for each byte, as a byte-level tokenizer has them."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitter.pre_tokenize_str(text)[0][0]


def write_tokenizer(folder, template, pieces=()):
    """Text becomes single bytes, so the ids of `pieces`, from 256, never come from a prompt."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=BOS, eos_token=EOS)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text("utf-8")
    tokenizer.save_pretrained(folder)
    return tokenizer


def new_model(tokenizer):
    """All have one shape, and so one compiled program."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=384,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.2,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config).eval()


def random_model(folder, template="qwen2_5"):
    tokenizer = write_tokenizer(folder, template)
    model = new_model(tokenizer)
    model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, tokenizer=tokenizer, model=model)


@torch.no_grad()
def scripted_model(folder, template, reply):
    """It answers every prompt with `reply`, in tokens that cut through tags and characters."""
    pieces, rest = [], spelled(reply)
    while rest:
        length = 5
        while length < len(rest) and (rest[:length] in pieces or len(rest) - length < 5):
            length += 1
        pieces.append(rest[:length])
        rest = rest[length:]
    tokenizer = write_tokenizer(folder, template, pieces)
    model, ids = new_model(tokenizer), [256 + i for i in range(len(pieces))]
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    places, embedding = torch.eye(WIDTH), model.model.embed_tokens.weight
    embedding[:] = places[0]
    embedding[ids] = places[1 : len(ids) + 1]
    model.lm_head.weight[[*ids, tokenizer.eos_token_id]] = 100 * places[: len(ids) + 1]
    model.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def serving(folder, *options):
    """Gives the URL and the process. Afterwards it has the `summary` and the `log` too."""
    words = [PROGRAM, "serve", folder, "--port", 0, "--name", "tiny", "--json", "--threads", 1]
    with subprocess.Popen(
        [*map(str, [*words, *options])], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            server = SimpleNamespace(url=json.loads(line)["url"], process=process)
            yield server
            process.terminate()
            rest, server.log = process.communicate(timeout=120)
            assert process.returncode == 0, server.log
            server.summary = json.loads(rest)["summary"]
        finally:
            process.kill()
