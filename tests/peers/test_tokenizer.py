"""Compares the ids of `pliant tokenize` with those of the `tokenizers` library."""

import functools
import itertools
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PLIANT = Path(__file__).resolve().parents[2] / "build" / "pliant"

SAMPLES = [
    "The capital of France is Paris, isn't it? I'LL say they've 1234567 reasons; it'ſ 3.14.",
    "Crème brûlée, naïve façade, Ångström, İstanbul, ΟΔΥΣΣΕΥΣ, Straße, ǅ, ﬁn, Tiếng Việt",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u0301 \u212b \u0958 \u1112\u1161\u11ab 가\u11a7",
    "日本語のテキスト、中文文本。한국어 ｆｕｌｌ ｶﾞ ①②½ x² ٣٤٥ Ⅳ",
    "Привет, мир! مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี",
    "😀 👩\u200d👩\u200d👧 🇫🇷 👍🏽 ❤\ufe0f ok😀😀",
    'def f(x):\n\tif x <= 0x1F:  # why\r\n        return {"a_b": [1, 22, 333]}\n\n\n',
    "  two  spaces   three\t\ttabs \n \n  end   ",
    "a\u00a0b\u2003c\u3000d\u180e e \u180e\u180ef\u0085g\u2028h\u200bi\x0bj\x1c k",
    "nul \0 and\0\0 controls \x01\x04\x7f\xad\ufeff\ufffd\U0010ffff",
    "<s>hi</s> <s> there<|endoftext|><|im_start|>user\nx<|im_end|>\n<|im_ <0x41>",
    "a <left> b <right>  c <both> <both> cat concat cat_ cat. MiXed mixed <x><x>y",
    "▁already ▁▁marked Ġand spelled",
    " ",
    "\n",
    "",
]

LONG_TEXTS = [
    "a" * 30_000,
    " " * 30_000 + "x",
    "\r\n" * 15_000,
    "漢字" * 5_000,
    "e" + "\u0301\u0323" * 5_000,
    "".join(random.Random(1).choices("etaoinshrdlu", k=30_000)),
]


def characters_of(database):
    """The assigned characters of one Unicode release. The two sides' tables differ in age."""
    characters = map(chr, range(0x30000))
    return [c for c in characters if database.category(c) not in ("Cn", "Cs", "Co")]


@functools.cache
def random_texts(count, seed):
    rng = random.Random(seed)
    by_category = {}
    for character in characters_of(unicodedata.ucd_3_2_0):
        by_category.setdefault(unicodedata.category(character), []).append(character)
    categories = list(by_category.values())
    words = " ".join(SAMPLES).split(" ")
    makers = [
        lambda: rng.choice(rng.choice(categories)),
        lambda: chr(rng.randrange(0x1F600, 0x1F650)),
        lambda: chr(rng.randrange(0x100)),
        lambda: rng.choice(words),
        lambda: rng.choice(" \t\r\n") * rng.randint(1, 3),
        lambda: " ",
    ]
    return ["".join(rng.choice(makers)() for _ in range(rng.randint(1, 24))) for _ in range(count)]


@pytest.fixture(scope="module")
def texts():
    return SAMPLES + LONG_TEXTS + random_texts(600, seed=0)


def assert_same_ids(folder, texts, scratch):
    data = scratch / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = [PLIANT, "tokenize", folder, "--data", data, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    *records, last = map(json.loads, result.stdout.splitlines())
    assert "summary" in last
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text, record in zip(texts, records, strict=True):
        assert record["ids"] == peer.encode(text).ids, ascii(text[:200])


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizer(name, texts, tmp_path):
    assert_same_ids(Path(hf_hub_download(name, "tokenizer.json")).parent, texts, tmp_path)


def train(normalizer, pre_tokenizer, alphabet=(), **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    special = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{b:02X}>" for b in range(256) if model_options.get("byte_fallback")]
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=special + byte_tokens,
        initial_alphabet=list(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(SAMPLES * 2 + random_texts(20, seed=1), trainer)
    # Byte tokens belong to the vocabulary alone, as in files converted from SentencePiece.
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = spec["added_tokens"][: len(special)]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("cat", single_word=True, normalized=False),
            AddedToken("MiXed", normalized=True),
            AddedToken("<x>", normalized=False),
            AddedToken("<x>y", normalized=False),
        ]
    )
    return tokenizer


def byte_level(normalizer, digits, **model_options):
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [
        pre.Split(Regex(words), "isolated"),
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    return train(normalizer, pre.Sequence(steps), pre.ByteLevel.alphabet(), **model_options)


def byte_fallback(normalizer, pre_tokenizer):
    tokenizer = train(
        normalizer, pre_tokenizer, unk_token="<unk>", fuse_unk=True, byte_fallback=True
    )
    tokenizer.post_processor = template("<s> $A")
    return tokenizer


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def llama3():
    tokenizer = byte_level(None, r"\p{N}{1,3}", ignore_merges=True)
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), template("<s> $A </s>")]
    )
    return tokenizer


def llama2():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return byte_fallback(normalizers.Sequence(steps), None)


def cleaned():
    steps = [
        normalizers.Strip(),
        normalizers.NFKC(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(" {2,}"), " "),
    ]
    words = pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first")])
    return train(normalizers.Sequence(steps), words, unk_token="<unk>")


PIPELINES = {
    "llama3": llama3,
    "qwen2": lambda: byte_level(normalizers.NFC(), r"\p{N}"),
    "llama2": llama2,
    "metaspace_first": lambda: byte_fallback(
        None, pre.Metaspace(prepend_scheme="first", split=False)
    ),
    "metaspace_always": lambda: byte_fallback(None, pre.Metaspace()),
    "metaspace_never": lambda: byte_fallback(None, pre.Metaspace(prepend_scheme="never")),
    "cleaned": cleaned,
    "prefix_space": lambda: train(normalizers.NFD(), pre.ByteLevel(add_prefix_space=True)),
    "whitespace": lambda: train(
        normalizers.NFKD(), pre.Whitespace(), unk_token="<unk>", fuse_unk=True
    ),
    "punctuation": lambda: byte_fallback(
        None, pre.Sequence([pre.WhitespaceSplit(), pre.Punctuation(), pre.Metaspace()])
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_trained_tokenizer(name, texts, tmp_path):
    PIPELINES[name]().save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, texts, tmp_path)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behavior(behavior, invert, texts, tmp_path):
    # Metaspace marks the start of each part, so that every cut shows in the ids.
    steps = [pre.Split(Regex(r"[\s[,.]]|\d+|^\w"), behavior, invert), pre.Metaspace()]
    byte_fallback(None, pre.Sequence(steps)).save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, texts, tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_merges_in_any_order(seed, tmp_path):
    # Files converted from SentencePiece make a token in several ways, some before its parts.
    rng = random.Random(seed)
    words = ["".join(w) for size in range(1, 6) for w in itertools.product("ab", repeat=size)]
    merges = [(word[:cut], word[cut:]) for word in words for cut in range(1, len(word))]
    rng.shuffle(merges)
    vocab = {word: index for index, word in enumerate(words)}
    Tokenizer(models.BPE(vocab, merges)).save(str(tmp_path / "tokenizer.json"))
    texts = ["".join(rng.choices("aab", k=size)) for size in [*range(1, 600, 7), 20_000]]
    assert_same_ids(tmp_path, texts, tmp_path)
