"""The table of a tokenizer's settings against transformers, and ids against AutoTokenizer's."""

import ast
import fnmatch
import inspect
import itertools
import json
import subprocess
import textwrap

import pytest
import transformers
from conftest import PROGRAM, run_program
from huggingface_hub import hf_hub_download
from test_tokenizer import SAMPLES
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

CLASSES = ["GPT2", "Qwen2", "Llama", "GPTNeoX", "CodeLlama", "Qwen3_5", "Roberta"]
OTHER_CLASSES = ["Gemma", "Bert", "MPNet", "XLMRoberta", "T5"]
TEXTS = [text.removeprefix("<s>") for text in SAMPLES]  # a record would keep only one BOS
TEXTS += [" a<new> b <pad>c<extra> <img>d<unk> <|padding|>", "a <s> b<s>c NEW new  12"]


def keys_read_by(function):
    """The texts with which a function looks into its keywords or into the settings."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case (
                ast.Call(ast.Attribute(ast.Name(name), "get" | "pop"), [ast.Constant(key), *_])
                | ast.Subscript(ast.Name(name), ast.Constant(key))
                | ast.Compare(ast.Constant(key), [ast.In()], [ast.Name(name)])
            ) if name in ("kwargs", "init_kwargs", "local_kwargs", "tokenizer_config"):
                yield key


def test_the_table_has_the_fields_of_transformers(field_table):
    base, backend = PreTrainedTokenizerBase, TokenizersBackend
    readers = [base.__init__, base._from_pretrained, backend.__init__]
    known = {key for reader in readers for key in keys_read_by(reader)}
    known |= set(base.SPECIAL_TOKENS_ATTRIBUTES)
    for name in CLASSES + OTHER_CLASSES:
        known |= set(inspect.signature(getattr(transformers, name + "Tokenizer")).parameters)
    known = {key for key in known if not key.startswith("_")} - {"kwargs", "tokenizer"}
    assert {"split_special_tokens", "legacy", "added_tokens_decoder"} <= known
    names = [row["name"] for row in field_table("tokenizer")]
    assert known - {key for name in names for key in fnmatch.filter(known, name)} == set()
    assert "fast_tokenizer_files" in set(keys_read_by(base.from_pretrained)) & set(names)


def train(tokenizer, special, alphabet=()):
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=list(alphabet), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS * 2, trainer)
    return tokenizer


def byte_level(*steps, prefix=False):
    tokenizer = Tokenizer(models.BPE())
    last = pre.ByteLevel(add_prefix_space=prefix)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, last]) if steps else last
    tokenizer.decoder = decoders.ByteLevel()
    return framed(train(tokenizer, ["<|endoftext|>", "<s>"], pre.ByteLevel.alphabet()))


def framed(tokenizer):
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return json.loads(tokenizer.to_str())


def sentencepiece(metaspace):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Metaspace()
    train(tokenizer, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    if not metaspace:
        tokenizer.pre_tokenizer = None
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    document = framed(tokenizer)
    del document["added_tokens"][3:]
    return document


@pytest.fixture(scope="module")
def documents():
    return {
        "bytes": byte_level(),
        "prefixed": byte_level(prefix=True),
        "digits": byte_level(pre.Digits(individual_digits=True)),
        "prepend": sentencepiece(metaspace=False),
        "metaspace": sentencepiece(metaspace=True),
    }


def write(folder, document, settings, family="llama", **others):
    files = {"tokenizer": document, "tokenizer_config": settings, "config": {"model_type": family}}
    for name, value in (files | others).items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def our_ids(folder, texts=TEXTS, *options):
    records = [{"text": text} if isinstance(text, str) else text for text in texts]
    return [row["ids"] for row in run_program("tokenize", folder, records, *options)[0]]


def plain_ids(folder, texts=TEXTS):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(text).ids for text in texts]


def assert_as_transformers(folder):
    """Returns whether the settings made a difference."""
    found = our_ids(folder)
    assert found == AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    return found != plain_ids(folder)


@pytest.mark.parametrize("name", [*CLASSES, "PreTrained"])
def test_classes_and_their_settings(name, documents, tmp_path):
    kinds = ["prepend", "metaspace"] if "Llama" in name else ["bytes", "prefixed"]
    changed = False
    for kind, space, legacy in itertools.product(kinds, [None, True, False], [None, True, False]):
        if legacy is None or "Llama" in name:
            settings = {"add_prefix_space": space, "legacy": legacy}
            settings = {key: value for key, value in settings.items() if value is not None}
            settings |= {"tokenizer_class": name + "TokenizerFast", "add_eos_token": True}
            settings |= {"add_bos_token": False, "clean_up_tokenization_spaces": True}
            changed |= assert_as_transformers(write(tmp_path, documents[kind], settings))
    assert changed == (name != "PreTrained")


@pytest.mark.parametrize(
    ("family", "kind", "settings", "changes"),
    [
        ("gpt2", "bytes", {"add_prefix_space": True}, True),
        ("qwen3", "bytes", {}, True),
        ("qwen2", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}, True),
        (
            "qwen2",
            "bytes",
            {"tokenizer_class": "TokenizersBackend", "add_prefix_space": True},
            True,
        ),
        ("llama", "bytes", {"tokenizer_class": "LlamaTokenizerFast", "legacy": False}, False),
        ("qwen3_moe", "bytes", {}, True),
        ("qwen3_5", "bytes", {"tokenizer_class": "Qwen2Tokenizer"}, True),
        ("olmo2", "bytes", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, False),
        ("phi3", "prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, False),
        ("gemma2", "prepend", {}, True),
        ("llama", "prepend", {"legacy": False}, False),
        ("mistral", "prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, False),
        ("llama", "digits", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, True),
    ],
)
def test_the_class_is_that_of_transformers(family, kind, settings, changes, documents, tmp_path):
    assert assert_as_transformers(write(tmp_path, documents[kind], settings, family)) == changes


def token(text, **flags):
    usual = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized", "special"], False)
    return {"content": text} | usual | flags


def token_cases(document):
    size = len(document["model"]["vocab"])
    known = {
        str(row["id"]): token(row["content"], special=True) for row in document["added_tokens"]
    }
    new = {str(size + 1): token("new", normalized=True), str(size): token("<new>", rstrip=True)}
    stripping = {"1": token("<s>", special=True, lstrip=True, rstrip=True)}
    named = {"pad_token": "<pad>", "image_token": "<img>", "sep_token": "<new>"}
    marked = {"pad_token": token("<pad>", lstrip=True) | {"__type": "AddedToken"}}
    older = {"special_tokens_map": {"pad_token": token("<pad>", lstrip=True), "sep_token": "NEW"}}
    split = {"split_special_tokens": True}
    return [
        ({"added_tokens_decoder": known | new}, {}),
        ({"added_tokens_decoder": known | stripping}, {}),
        ({"added_tokens_decoder": known | new} | named | split, older),
        (named | {"additional_special_tokens": ["<extra>", "<s>"], "extra_special_tokens": {}}, {}),
        (marked | {"extra_special_tokens": {"image": "<img>"}, "unk_token": None}, {}),
        ({"extra_special_tokens": ["<extra>"], "additional_special_tokens": ["<img>"]}, {}),
        ({"pad_token": "<img>"}, older | {"added_tokens": {"new": size + 1, "<new>": size}}),
        (split, {"special_tokens_map": {"additional_special_tokens": ["<extra>"]}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<extra>"]}}),
    ]


@pytest.mark.parametrize("name", ["PreTrained", "GPT2", "Qwen2", "Llama"])
def test_tokens_that_only_the_settings_have(name, documents, tmp_path_factory):
    document = documents["metaspace" if name == "Llama" else "bytes"]
    for settings, others in token_cases(document):
        settings = settings | {"tokenizer_class": name + "TokenizerFast"}
        folder = write(tmp_path_factory.mktemp("tokens"), document, settings, **others)
        assert assert_as_transformers(folder), settings


def test_a_template_has_the_tokens_of_the_class(documents, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ image }}{{ eos_token }}"
    settings = {"chat_template": template, "extra_special_tokens": {"image": "<img>"}}
    write(tmp_path, documents["bytes"], settings, "gpt2")
    messages = [{"role": "user", "content": "a"}]
    wanted = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)["input_ids"]
    assert our_ids(tmp_path, [{"messages": messages}]) == [wanted] and len(wanted) == 4


def test_mistral_regex(tmp_path):
    document = byte_level(pre.Split(Regex(r"\s*\S+"), "isolated"))
    document["pre_tokenizer"]["pretokenizers"][1]["use_regex"] = False
    vocabulary = document["model"]["vocab"]
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), 100_001)}
    for version, changes in ("4.57.0", True), ("5.0.0", False):
        config = {"model_type": "mistral", "transformers_version": version}
        write(tmp_path, document, {"fix_mistral_regex": True}, config=config)
        assert assert_as_transformers(tmp_path) == changes


def test_steps_that_the_class_lacks_are_kept(tmp_path):
    """SmolLM2 was trained with its digits apart, which AutoTokenizer forgets."""
    for name in "config.json", "tokenizer_config.json", "tokenizer.json":
        (tmp_path / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    texts = ["x =  12"]
    assert our_ids(tmp_path, texts) == plain_ids(tmp_path, texts)
    assert our_ids(tmp_path, texts) != AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]


def test_refused_fields_are_refused_by_name(field_table, documents, tmp_path):
    names = [row["name"] for row in field_table("tokenizer") if row["use"] == "refused"]
    cases = [{name.replace("*", "x"): True} for name in names]
    cases.append({"add_prefix_space": True, "tokenizer_class": "CohereTokenizer"})
    for settings in cases:
        words = [PROGRAM, "tokenize", write(tmp_path, documents["bytes"], settings), "--text=a"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        assert done.returncode == 1 and f"tokenizer_config.json: {min(settings)} is" in done.stderr
