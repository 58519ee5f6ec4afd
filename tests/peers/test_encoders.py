"""Encoders and sentence-transformers' folders, against transformers and sentence-transformers."""

import dataclasses
import inspect
import json
import re
import subprocess
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
import transformers
from conftest import PROGRAM
from decoder_checks import randomized
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

SIZES = {"vocab_size": 37, "hidden_size": 30, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"intermediate_size": 21, "max_position_embeddings": 150}
BERT = {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2, "type_vocab_size": 3}
MODERN = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2}
MODERN |= {"sep_token_id": 3, "num_hidden_layers": 3}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
FAMILIES = {
    "bert": BERT,
    "distilbert": {"hidden_dim": 19, "activation": "relu"},
    "roberta": BERT | {"pad_token_id": 4},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {"hidden_act": "silu", "relative_attention_num_buckets": 35},
    "modernbert": MODERN
    | BIASES
    | {"local_attention": 7, "global_attn_every_n_layers": 2, "norm_eps": 1e-2}
    | {"global_rope_theta": 900.0, "local_rope_theta": 20.0, "hidden_activation": "silu"}
    | {"classifier_pooling": "mean", "classifier_activation": "relu"},
}
TEXTS = ["a b c", "", "D e [SEP] f g h i j k l m n o p", "z", "q r s t u v w x y z a b c d e f g"]


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Interpreting a tiny model is quicker than compiling it."""
    if "published_" not in request.node.name and "all_modules" not in request.node.name:
        monkeypatch.setenv("PLIANT_CC", "no-compiler")


def write_tiny(folder, family="bert", kind=transformers.AutoModel, template=None, **settings):
    model = randomized(kind.from_config(AutoConfig.for_model(family, **SIZES | settings)))
    model.save_pretrained(folder)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz", "0", "1"]
    tokenizer = Tokenizer(models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = dict(zip(["unk_token", "pad_token", "cls_token", "sep_token"], words, strict=False))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, chat_template=template, **names
    ).save_pretrained(folder)
    return model


def edit(path, without=(), **changes):
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in settings.items() if k not in without} | changes))


def as_records(texts):
    return [{"text": text} for text in texts]


def column(results, key):
    return np.array([result[key] for result in results])


def assert_close(got, wanted, tolerance=1e-4):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=0)


def random_records(config):
    """The longest has every position, and the ids include the padding id."""
    generator = np.random.default_rng(0)
    offset = config.pad_token_id + 1 if "roberta" in config.model_type else 0
    longest = config.max_position_embeddings - (2 if config.model_type == "mpnet" else offset)
    records = [{"ids": generator.integers(5, 37, longest).tolist()}]
    records += [{"ids": generator.integers(0, 8, n).tolist()} for n in (1, 2, 33, 17)]
    for record in records if hasattr(config, "type_vocab_size") else []:
        types = generator.integers(0, config.type_vocab_size, len(record["ids"]))
        record["token_type_ids"] = types.tolist()
    return records


@torch.no_grad()
def outputs_of(model, records):
    for record in records:
        inputs = {key: torch.tensor([values]) for key, values in record.items()}
        yield model(inputs.pop("ids"), **inputs)


def logits_of(model, records):
    return torch.cat([output.logits for output in outputs_of(model, records)]).numpy()


def means_of(model, records):
    return torch.cat([out.last_hidden_state.mean(1) for out in outputs_of(model, records)]).numpy()


# ---- The families ----


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_follows_transformers(pliant, tmp_path, family):
    labels = {"id2label": dict(enumerate("xyz"))}
    kind = AutoModelForSequenceClassification
    model = write_tiny(tmp_path, family, kind, **FAMILIES[family], **labels)
    records = random_records(model.config)
    results, wanted = pliant("classify", tmp_path, records), logits_of(model, records)
    assert_close(column(results, "logits"), wanted)
    assert list(column(results, "label")) == ["xyz"[i] for i in wanted.argmax(1)]
    if family in ("mpnet", "roberta"):  # Positions show in every token, and not only the first.
        got = column(pliant("embed", tmp_path, records), "embedding")
        assert_close(got, means_of(model.base_model, records))


def test_modernbert_as_it_was_first_published(pliant, tmp_path):
    write_tiny(tmp_path, "modernbert", AutoModelForSequenceClassification, **MODERN)
    older = {"global_rope_theta": 50.0, "local_rope_theta": 7.0, "local_attention": 10}
    edit(tmp_path / "config.json", ["layer_types", "rope_parameters"], **older)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    records = random_records(model.config)
    assert_close(column(pliant("classify", tmp_path, records), "logits"), logits_of(model, records))


def test_a_pretraining_checkpoint_with_old_names_loads_quietly(tmp_path):
    model = write_tiny(tmp_path, "bert", transformers.AutoModelForPreTraining)
    path = tmp_path / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(150)[None]}, path)
    words = [PROGRAM, "embed", tmp_path, "--ids", "2,9,3", "--json"]
    done = subprocess.run(words, capture_output=True, check=True)
    assert b"tensors" not in done.stderr
    got = np.array([json.loads(done.stdout.splitlines()[0])["embedding"]])
    assert_close(got, means_of(model.bert, [{"ids": [2, 9, 3]}]))


def has_row(rows, scope, key):
    """A row that takes any key does not count."""
    return any(
        row["name"] != "*"
        and fnmatchcase(key, row["name"])
        and scope in (row.get("scope") or scope).split()
        for row in rows
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_of_a_family_has_a_row(field_table, family):
    kind, rows = type(AutoConfig.for_model(family)), field_table("config")
    source = inspect.getsource(inspect.getmodule(transformers.MODEL_MAPPING[kind]))
    read = set(re.findall(r"\bconfig\.(?!json\b)([a-z]\w+)", source))
    keys = {field.name for field in dataclasses.fields(kind)}
    keys |= {key for key in read if not hasattr(kind, key)}
    assert sorted(key for key in keys if not has_row(rows, family, key)) == []


# ---- The folders of sentence-transformers ----


@pytest.mark.parametrize(
    "name", ["Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"]
)
def test_every_field_of_a_module_has_a_row(field_table, name):
    keys, rows = getattr(modules, name).config_keys, field_table("sentence")
    assert keys
    assert sorted(key for key in keys if not has_row(rows, name, key)) == []


def assert_embeds_alike(pliant, folder, *options, texts=TEXTS, **arguments):
    wanted = SentenceTransformer(str(folder), device="cpu").encode(texts, **arguments)
    got = column(pliant("embed", folder, as_records(texts), "--truncate", *options), "embedding")
    assert_close(got, wanted)


def test_all_modules_follow_sentence_transformers_and_are_saved_for_it(pliant, tmp_path):
    write_tiny(tmp_path / "trunk")
    parts = [
        modules.Transformer(str(tmp_path / "trunk"), max_seq_length=12),
        modules.Pooling(30, modules.Pooling.POOLING_MODES[::-1], include_prompt=False),
        modules.Dense(180, 11, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(0.5),
        modules.Dense(11, 11, bias=False, use_residual=True),
        modules.LayerNorm(11),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "q r ", "title": "t"}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=parts, truncate_dim=9, device="cpu", **prompts)
    randomized(model).save(str(tmp_path / "model"), create_model_card=False)
    assert_embeds_alike(pliant, tmp_path / "model")
    subprocess.run([PROGRAM, "convert", tmp_path / "model", "--out", tmp_path / "copy"], check=True)
    copy = SentenceTransformer(str(tmp_path / "copy"), device="cpu")
    assert_close(copy.encode(TEXTS), model.encode(TEXTS), 0)
    options = "--prompt-name", "title", "--dimensions", "4", "--normalize"
    arguments = {"prompt_name": "title", "truncate_dim": 4, "normalize_embeddings": True}
    assert_embeds_alike(pliant, tmp_path / "copy", *options, **arguments)


def test_the_first_layout_of_the_folders(pliant, tmp_path):
    write_tiny(tmp_path / "0_Transformer", "distilbert", hidden_dim=8)
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(["Transformer", "Pooling"])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    trunk = tmp_path / "0_Transformer" / "sentence_distilbert_config.json"
    edit(trunk, max_seq_length=9, do_lower_case=True)
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    edit(tmp_path / "1_Pooling" / "config.json", word_embedding_dimension=30, **flags)
    assert_embeds_alike(pliant, tmp_path)


QWEN = {"num_key_value_heads": 1, "head_dim": 6}
TEMPLATE = "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} [SEP] e {% endfor %}"


def test_a_decoder_with_last_token_pooling(pliant, tmp_path):
    write_tiny(tmp_path / "trunk", "qwen3", **QWEN)
    parts = [modules.Transformer(str(tmp_path / "trunk")), modules.Pooling(30, "lasttoken")]
    model = SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert_embeds_alike(pliant, tmp_path / "model", "--prompt", "i n ", prompt="i n ")


def test_a_plain_chat_model_gets_its_template(pliant, tmp_path):
    write_tiny(tmp_path, "qwen3", transformers.AutoModelForCausalLM, TEMPLATE, **QWEN)
    edit(tmp_path / "tokenizer_config.json", model_max_length=16)
    assert_embeds_alike(pliant, tmp_path, "--prompt", "i n", prompt="i n")


def assert_reranks_alike(pliant, folder, query="c a t", texts=TEXTS[::2]):
    wanted = CrossEncoder(str(folder), device="cpu").predict([(query, text) for text in texts])
    results = pliant("rerank", folder, as_records(texts), "--query", query, "--truncate")
    assert_close(column(results, "score"), wanted)


def test_rerankers_follow_cross_encoder(pliant, tmp_path):
    write_tiny(tmp_path / "plain", "bert", AutoModelForSequenceClassification, num_labels=1)
    edit(tmp_path / "plain" / "tokenizer_config.json", model_max_length=14)
    assert_reranks_alike(pliant, tmp_path / "plain", texts=TEXTS)
    settings = {"prompts": {"find": "f "}, "default_prompt_name": "find", "max_length": 9}
    model = CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Tanh(), **settings)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_reranks_alike(pliant, tmp_path / "saved", "a b c d e f g")


def test_a_reranker_may_score_by_pooling(pliant, tmp_path):
    write_tiny(tmp_path / "trunk")
    scoring = modules.Dense(30, 1, activation_function=None, module_output_name="scores")
    parts = [modules.Transformer(str(tmp_path / "trunk")), modules.Pooling(30, "cls"), scoring]
    CrossEncoder(modules=parts).save(str(tmp_path / "model"), create_model_card=False)
    assert_reranks_alike(pliant, tmp_path / "model")


def test_a_language_model_may_score_by_its_next_token(pliant, tmp_path):
    write_tiny(tmp_path / "plain", "qwen3", transformers.AutoModelForCausalLM, TEMPLATE, **QWEN)
    plain = str(tmp_path / "plain")
    trunk = modules.Transformer(plain, transformer_task="text-generation", max_seq_length=24)
    prompts = {"prompts": {"find": "f"}, "default_prompt_name": "find"}
    model = CrossEncoder(modules=[trunk, LogitScore(9, 17)], **prompts)
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert_reranks_alike(pliant, tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    words = [PROGRAM, "rerank", tmp_path / "model", "--query", "a", "--text", "b"]
    assert b"so it cannot rerank" in subprocess.run(words, capture_output=True, check=False).stderr


@pytest.mark.parametrize(("family", "settings"), [("qwen3", QWEN), ("gpt2", {})])
def test_a_decoder_classifies_by_its_last_token_that_is_no_padding(
    pliant, tmp_path, family, settings
):
    kind = AutoModelForSequenceClassification
    model = write_tiny(tmp_path, family, kind, num_labels=3, pad_token_id=1, **settings)
    records = [{"ids": ids} for ids in ([5, 1, 6], [1, 1], [7, 8, 1, 1], [1], [9])]
    assert_close(column(pliant("classify", tmp_path, records), "logits"), logits_of(model, records))


# ---- Published models, fetched by name ----

PROSE = [
    "The ferry leaves the harbour at 7:45, unless there's fog.",
    "  Crème brûlée à l'ancienne, s'il vous plaît! Größe: ½ Maß.\n",
    "Паром отходит от пристани без четверти восемь.",
    "渡轮七点四十五分从港口出发。フェリーは朝に出ます。배가 아침에 떠납니다.",
    "تغادر العبارة الميناء في الصباح. नौका सुबह बंदरगाह से निकलती है। เรือออกตอนเช้า ⛴️",
    "",
]
LONG = "Tides, timetables and tickets for every crossing of the sound. " * 50


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", [*PROSE, LONG]),
        pytest.param("FacebookAI/xlm-roberta-base", PROSE, marks=pytest.mark.long),
    ],
    ids=["MiniLM", "XLM-R"],
)
def test_a_published_embedder(pliant, name, texts):
    assert_embeds_alike(pliant, name, texts=texts)


def write_pooling(folder, mode):
    listed = [("", "Transformer"), ("1_Pooling", "Pooling")]
    entries = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=30, pooling_mode=mode)


def test_an_untied_embedder_needs_no_head_whatever_its_class(pliant, tmp_path):
    write_tiny(tmp_path, "qwen3", num_key_value_heads=1, head_dim=4, tie_word_embeddings=False)
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    write_pooling(tmp_path, "lasttoken")
    assert_embeds_alike(pliant, tmp_path)


def test_an_adapters_pooling_replaces_the_models(pliant, tmp_path):
    settings = LoraConfig(
        target_modules=["query"], task_type="FEATURE_EXTRACTION", init_lora_weights=False
    )
    model = get_peft_model(write_tiny(tmp_path / "base"), settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    write_pooling(tmp_path / "adapter", "cls")
    ids = [2, 9, 7, 3]
    (result,) = pliant(
        "embed", tmp_path / "base", [{"ids": ids}], "--adapter", tmp_path / "adapter"
    )
    wanted = model(input_ids=torch.tensor([ids])).last_hidden_state[0, 0]
    assert_close(np.array(result["embedding"]), wanted.detach().numpy())


def test_a_converted_encoder_claims_no_head_that_it_lacks(tmp_path):
    write_tiny(tmp_path / "tagger", kind=transformers.AutoModelForTokenClassification)
    subprocess.run([PROGRAM, "convert", tmp_path / "tagger", "--out", tmp_path / "out"], check=True)
    assert AutoConfig.from_pretrained(tmp_path / "out").architectures == ["BertModel"]


def test_a_published_reranker(pliant):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert_reranks_alike(pliant, name, "When does the ferry leave?", [*PROSE[:-1], LONG])
