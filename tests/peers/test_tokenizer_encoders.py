"""Compares WordPiece, Unigram, pairs and truncation with `tokenizers` and with AutoTokenizer."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from test_tokenizer import LONG_TEXTS, SAMPLES, random_texts
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

import pliant.lm

FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"]
MARKED = "[CLS] a [SEP]b[MASK] [sep] <mask> x<mask></s> <S> <pad><unk> <extra_id_7> NewTok newtok"
# Runs of one character can be cut in several ways that have the same score but for rounding.
RUNS = [letter * count for letter in "abhoz019.-!" for count in range(2, 26)]
TEXTS = [*SAMPLES, MARKED, "it 's do not ' a n't . x 've ?", "é" * 100, "é" * 101, " ".join(RUNS)]
TEXTS += RUNS + random_texts(300, seed=2)


def download(name):
    return Path(snapshot_download(name, allow_patterns=[*FILES, "vocab.txt"]))


def random_calls(count):
    """Two texts or one, and a limit that is often below both lengths."""
    rng = random.Random(0)
    pool = [text for text in SAMPLES + random_texts(300, seed=2) if text]
    for _ in range(count):
        first = rng.choice(pool)
        yield first, rng.choice([None, first, *rng.choices(pool, k=4)]), rng.randint(5, 60)


def assert_as_tokenizers(peer, path, texts=TEXTS):
    """`path` must not be named tokenizer.json, so that no settings apply."""
    ours = pliant.lm.Tokenizer(path)
    side = (peer.truncation or {"direction": "right"})["direction"]
    peer.no_truncation()
    peer.no_padding()
    for text in texts:
        ids = peer.encode(text).ids
        assert ours.encode(text) == ids, ascii(text[:200])
        assert ours.decode(ids) == peer.decode(ids), ascii(text[:200])
    for index, (first, second, limit) in enumerate(random_calls(150)):
        special = index % 4 > 0
        peer.no_truncation()
        full_length = len(peer.encode(first, second, add_special_tokens=special))
        peer.enable_truncation(limit, direction=side)
        wanted = peer.encode(first, second, add_special_tokens=special)
        found = ours.encode_pair(first, second, max_length=limit, post_process=special)
        assert (found.ids, found.type_ids) == (wanted.ids, wanted.type_ids)
        assert found.full_length == full_length


def assert_as_transformers(folder):
    ours, peer = pliant.lm.Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.max_length == (peer.model_max_length if peer.model_max_length < 1e20 else None)
    for text, ids in zip(TEXTS, peer(TEXTS)["input_ids"], strict=True):
        assert ours.encode(text) == ids, ascii(text[:200])
        assert ours.decode(ids) == peer.decode(ids, skip_special_tokens=True), ascii(text[:200])
    for first, second, limit in random_calls(50):
        wanted = peer(first, second, truncation=True, max_length=limit)
        found = ours.encode_pair(first, second, max_length=limit)
        assert found.ids == wanted["input_ids"]
        assert found.type_ids == wanted.get("token_type_ids", [0] * len(found.ids))


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "google/flan-t5-small",
    ],
)
def test_published_file(name, tmp_path):
    path = tmp_path / "alone.json"
    path.symlink_to(hf_hub_download(name, "tokenizer.json"))
    assert_as_tokenizers(Tokenizer.from_file(str(path)), path, TEXTS + LONG_TEXTS)


@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "dslim/bert-base-NER",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ],
)
def test_published_folder(name):
    assert_as_transformers(download(name))


SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "[UNK]", "[CLS]", "[SEP]"]


def wordpiece(normalizer, prefix="##", **options):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]", **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(prefix, cleanup=prefix == "##")
    trainer = trainers.WordPieceTrainer(
        vocab_size=2000,
        special_tokens=SPECIAL,
        continuing_subword_prefix=prefix,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS[:-150], trainer)
    # The trainer's ids vary from run to run, which would make a failure hard to repeat.
    pieces = sorted(tokenizer.get_vocab().keys() - set(SPECIAL))
    vocab = {piece: index for index, piece in enumerate(SPECIAL + pieces)}
    options |= {"unk_token": "[UNK]", "continuing_subword_prefix": prefix}
    tokenizer.model = models.WordPiece(vocab, **options)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 6), ("[CLS]", 5))
    return tokenizer


def unigram(seed, byte_fallback=False):
    """Few scores, so that ties are common; and some tokens occur twice."""
    rng = random.Random(seed)
    text = "".join(TEXTS[:-150]).replace(" ", "▁")
    starts = (rng.randrange(len(text)) for _ in range(4000))
    pieces = SPECIAL + [text[start : start + rng.randint(1, 4)] for start in starts]
    pieces += [f"<0x{byte:02X}>" for byte in range(0xF0) if byte_fallback]
    scores = [-rng.uniform(1, 12) for _ in range(5)]
    vocab = [(piece, rng.choice(scores)) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocab, 3, byte_fallback))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Metaspace(), decoders.Metaspace()
    tokenizer.add_tokens(["NewTok"])
    return tokenizer


def check_file(tokenizer, folder):
    path = folder / "alone.json"
    tokenizer.save(str(path))
    assert_as_tokenizers(Tokenizer.from_file(str(path)), path)


@pytest.mark.parametrize(
    "flags", [(True, False, None, False), (False, True, True, False), (False, False, False, True)]
)
def test_wordpiece(flags, tmp_path):
    check_file(wordpiece(normalizers.BertNormalizer(*flags)), tmp_path)


@pytest.mark.parametrize("prefix", ["", "▁@"])
def test_wordpiece_with_other_stages(prefix, tmp_path):
    steps = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    tokenizer = wordpiece(normalizers.Sequence(steps), prefix, max_input_chars_per_word=7)
    special = [("<s>", 0), ("</s>", 2)]
    templates = "$A:2 </s>:1", "<s>:3 $B:0 </s> </s>:1 $A:2"
    tokenizer.post_processor = processors.TemplateProcessing(*templates, special_tokens=special)
    tokenizer.enable_truncation(3, direction="left")
    check_file(tokenizer, tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_unigram(seed, tmp_path):
    tokenizer = unigram(seed, byte_fallback=seed % 2 == 1)
    if seed >= 2:
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    check_file(tokenizer, tmp_path)


def test_lowercase_comes_before_the_normalizer(tmp_path):
    peer = wordpiece(normalizers.BertNormalizer(lowercase=False))
    peer.add_tokens(["NewTok"])
    peer.save(str(tmp_path / "tokenizer.json"))
    ours = pliant.lm.Tokenizer(tmp_path)
    peer.normalizer = normalizers.Sequence([normalizers.Lowercase(), peer.normalizer])
    for text in TEXTS:
        assert ours.encode_pair(text, lowercase=True).ids == peer.encode(text).ids


def test_bert_classes_each_character_as_tokenizers_does(tmp_path):
    """The Unicode tables of `tokenizers` are older than the system's, and the ids must not tell."""
    codes = [*range(0x80, 0x3500), *range(0x9F00, 0xAD00), *range(0xF800, 0x20010)]
    codes += [*range(0x2A6D0, 0x2FA30, 8), *range(0xE0000, 0xE0200)]
    # `tokenizers` does not decompose U+11938, as the reference says.
    known = unicodedata.category
    letters = [chr(code) for code in codes if known(chr(code)) != "Cn" and code != 0x11938]
    texts = ["a".join(letters[start : start + 64]) for start in range(0, len(letters), 64)]
    # The ids spell the normalized text in bytes, with a marker before each word.
    pieces = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    peer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    peer.normalizer = normalizers.BertNormalizer()
    peer.pre_tokenizer = pre.Sequence([pre.BertPreTokenizer(), pre.Metaspace()])
    peer.save(str(tmp_path / "tokenizer.json"))
    ours = pliant.lm.Tokenizer(tmp_path)
    for text, wanted in zip(texts, peer.encode_batch_fast(texts), strict=True):
        assert ours.encode(text) == wanted.ids, ascii(text)


CLASS_CASES = [
    ("bert", None),
    ("bert", {"do_lower_case": False, "tokenize_chinese_chars": False, "max_len": 9}),
    ("bert", {"strip_accents": False, "truncation_side": "left", "unk_token": "<unk>"}),
    ("bert", {"do_lower_case": False, "strip_accents": True, "cls_token": "<new>"}),
    ("bert", {"tokenizer_class": "DistilBertTokenizer", "clean_up_tokenization_spaces": True}),
    (
        "bert",
        {"model_input_names": ["input_ids"], "never_split": ["a"], "do_basic_tokenize": False},
    ),
    ("mpnet", {"model_max_length": 1e30}),
]


@pytest.mark.parametrize("only_lines", [False, True])
def test_wordpiece_classes(only_lines, tmp_path):
    tokenizer = wordpiece(normalizers.NFC())
    if only_lines:
        lines = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
        (tmp_path / "vocab.txt").write_text(" \r\n".join(lines))
    else:
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    for family, settings in CLASS_CASES:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
        if settings:
            (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xlm-roberta", {"add_prefix_space": False, "clean_up_tokenization_spaces": True}),
        ("xlm-roberta", {"bos_token": "[CLS]"}),
        ("t5", {"extra_ids": 8, "add_prefix_space": False}),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("modernbert", {"tokenizer_class": "T5Tokenizer", "model_input_names": ["token_type_ids"]}),
    ],
)
def test_unigram_classes(family, settings, tmp_path):
    tokenizer = unigram(0, byte_fallback=True)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_as_transformers(tmp_path)
