"""The same ten chats give the same tokens and targets, whatever holds them."""

import csv
import datetime
import gzip
import json
import os
import subprocess

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from conftest import PROGRAM

import pliant
from pliant._binding.c import check, ffi, lib
from pliant.lm._text import data_of

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}{% if m.name is defined %} {{ m.name }}{% endif %}>"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c | tojson }}{{ c.function.arguments }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    } | more


def with_call(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    fields = {key: {"type": "string"} for key in arguments}
    record = chat("Call it.", "", tools=[{"name": name, "parameters": fields}])
    record["messages"][1]["tool_calls"] = [call]
    record["messages"] += [
        {"role": "tool", "content": "7", "name": name},
        {"role": "assistant", "content": "Seven."},
    ]
    return record


CHATS = [
    chat("Hi", "Hello"),
    with_call("weather", {"city": "Zürich", "id": "x"}),
    chat('He said "no", twice', "Lines\nand\ttabs"),
    chat("1", "2", "null", "NaN"),
    with_call("scale", {"rates": [0.5, 2.0, 1e-07], "ID": "y", "exact": True}),
    chat("“Café” €5", "Voilà"),
    chat("", " spaces "),
    {"messages": [{"role": "system", "content": "Be brief."}, *chat("Why?", "So.")["messages"]]},
    chat("back\\slash", "{[,]}"),
    chat("x" * 300, "The end"),
]


def lines_of(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def arrow_table(records=CHATS):
    return pa.Table.from_struct_array(pa.array(records))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model whose tokens are bytes."""
    path = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(path)
    config = transformers.GPT2Config(
        vocab_size=257, n_embd=16, n_layer=1, n_head=1, bos_token_id=256, eos_token_id=256
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(path)
    return path


def run(folder, *words, **options):
    words = [PROGRAM, "tokenize", folder, "--json", "--targets", "--data", *words]
    return subprocess.run(list(map(str, words)), capture_output=True, check=False, **options)


def tokens(folder, *words, **options):
    done = run(folder, *words, **options)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return [(row["ids"], row["targets"]) for row in map(json.loads, done.stdout.splitlines()[:-1])]


def reference_ids(folder, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        tokenizer.apply_chat_template(r["messages"], tools=r.get("tools"), return_dict=False)
        for r in records
    ]


@pytest.fixture(scope="module")
def wanted(folder):
    found = tokens(folder, "-", input=lines_of(CHATS).encode())
    assert [ids for ids, _ in found] == reference_ids(folder, CHATS)
    assert all(any(targets) and not all(targets[1:]) for _, targets in found)
    return found


# ---- Files ----


def write_table(path, separator, encoding):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["messages", "tools"])
        for record in CHATS:
            cells = (record["messages"], record.get("tools"))
            writer.writerow(json.dumps(c, ensure_ascii=False) if c else "" for c in cells)


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def write_published(path):
    (path / "data").mkdir(parents=True)
    for name in ("README.md", ".gitattributes", "dataset_info.json"):
        (path / name).write_text("{}")
    for i, chats in enumerate((CHATS[:1], CHATS[1:4], CHATS[4:])):
        pq.write_table(arrow_table(chats), path / f"data/train-{i:05}-of-00003.parquet")


def write_numbered(path):
    path.mkdir()
    for number, record in enumerate(CHATS, start=1):
        (path / f"part{number}.jsonl.gz").write_bytes(gzip.compress(lines_of([record]).encode()))


def with_json_type():
    return datasets.Dataset.from_list(
        [{"tools": None} | c for c in CHATS], on_mixed_types="use_json"
    )


WRITERS = {
    "a.json": lambda p: p.write_text(json.dumps(CHATS, indent=2)),
    "a.jsonl.gz": lambda p: p.write_bytes(gzip.compress(lines_of(CHATS).encode())),
    "a.jsonl.zst": lambda p: p.write_bytes(zstd(lines_of(CHATS[:4])) + zstd(lines_of(CHATS[4:]))),
    "utf-16.jsonl": lambda p: p.write_text(lines_of(CHATS), "utf-16"),
    "a.csv": lambda p: write_table(p, ",", "utf-8-sig"),
    "a.tsv": lambda p: write_table(p, "\t", "utf-8"),
    "groups.parquet": lambda p: pq.write_table(arrow_table(), p, 3, compression="zstd"),
    "pandas.parquet": lambda p: pd.DataFrame(CHATS, index=range(0, 20, 2)).to_parquet(p),
    "datasets.parquet": lambda p: datasets.Dataset(arrow_table()).to_parquet(p),
    "json-type.parquet": lambda p: with_json_type().to_parquet(p),
    "published": write_published,
    "numbered": write_numbered,
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(folder, wanted, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert tokens(folder, tmp_path / name) == wanted


def test_an_encoding_and_several_files(folder, wanted, tmp_path):
    table, parquet = tmp_path / "a.csv", tmp_path / "b.parquet"
    write_table(table, ";", "cp1252")
    pq.write_table(arrow_table(), parquet)
    assert b"--encoding" in run(folder, table).stderr
    assert tokens(folder, table, parquet, "--encoding", "windows-1252") == wanted * 2
    assert records_of(folder, pliant.lm.Data([table, parquet], encoding="cp1252")) == wanted * 2


def test_a_parquet_name_is_only_a_name(folder, wanted, tmp_path):
    pq.write_table(arrow_table(CHATS[:1]), tmp_path / "ab.parquet")
    (tmp_path / "messages=1").mkdir()
    for name in ("a*.parquet", "a') --.parquet", "messages=1/a.parquet"):
        pq.write_table(arrow_table(), tmp_path / name)
        assert tokens(folder, name, cwd=tmp_path) == wanted


def test_parquet_is_read_as_it_is_needed(folder, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": [str(i) for i in range(40_000)]}), path, 2_000)
    last = pq.read_metadata(path).row_group(19).column(0).data_page_offset
    with open(path, "r+b") as file:
        file.seek(last)
        file.write(b"\x7f" * 64)
    data = data_of(path)
    tokenizer, record = pliant.lm.Tokenizer(folder), ffi.new("pli_record **")
    with pytest.raises(pliant.Error, match=r"a\.parquet:3\d{4}: cannot read the Parquet data"):
        for _ in range(40_001):
            check(lib.pli_data_next(data, tokenizer._pointer, record))


def test_what_cannot_be_read_says_what_to_do(folder, tmp_path):
    datasets.Dataset(arrow_table()).save_to_disk(tmp_path / "saved")
    assert b"to_parquet" in run(folder, tmp_path / "saved").stderr
    pq.write_table(arrow_table(), tmp_path / "a.parquet")
    done = run(folder, tmp_path / "a.parquet", env=os.environ | {"PLIANT_DUCKDB": str(tmp_path)})
    assert b"pip install duckdb" in done.stderr


def test_numbers_are_printed_as_python_prints_them(folder):
    numbers = "12345678901234567890, -9223372036854775809, 7, 7.0, 1E2, -0, 0.1, 1e999, NaN"
    line = lines_of([with_call("f", {"n": "@", "s": '"NaN 1e999'})])
    line = line.replace('"@"', f"[{numbers}, -Infinity, {'9' * 400}]")
    ((ids, _),) = tokens(folder, "-", input=line.encode())
    assert [ids] == reference_ids(folder, [json.loads(line)])
    assert records_of(folder, [json.loads(line)])[0][0] == ids


# ---- Tables in Python ----


def records_of(folder, source):
    data, tokenizer, found = data_of(source), pliant.lm.Tokenizer(folder), []
    pointer = ffi.new("pli_record **")
    while True:
        check(lib.pli_data_next_with_targets(data, tokenizer._pointer, pointer))
        if not (record := pointer[0]):
            return found
        found.append(
            (ffi.unpack(record.ids, record.count), ffi.unpack(record.targets, record.count))
        )


def reordered():
    """Its Arrow table has other rows, in another order."""
    rows = [{"n": -1} | CHATS[0], *({"n": n} | record for n, record in enumerate(CHATS))]
    dataset = datasets.Dataset(arrow_table(rows[::-1])).shuffle(seed=1)
    return dataset.filter(lambda row: row["n"] >= 0).sort("n")


TABLES = {
    "dicts": lambda: CHATS,
    "dataset": lambda: datasets.Dataset(arrow_table()),
    "selected": lambda: datasets.Dataset(arrow_table(CHATS[::-1])).select(range(9, -1, -1)),
    "reordered": reordered,
    "formatted": lambda: datasets.Dataset(arrow_table()).with_format("pandas"),
    "json type": with_json_type,
    "json type in arrow": lambda: with_json_type().data.table,
    "iterable": lambda: datasets.Dataset(arrow_table()).to_iterable_dataset().map(lambda row: row),
    "frame": lambda: pd.DataFrame(CHATS).assign(day=pd.NaT, n=pd.NA, logo=object(), raw=b"\xff"),
    "frame from arrow": lambda: arrow_table().to_pandas(),
    "frame of arrow": lambda: arrow_table().to_pandas(types_mapper=pd.ArrowDtype),
    "table": arrow_table,
    "reader": lambda: arrow_table().to_reader(3),
    "structs": lambda: pa.array(CHATS),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(folder, wanted, name):
    assert records_of(folder, TABLES[name]()) == wanted


def test_null_content_is_the_same_as_none(folder, tmp_path):
    record = with_call("f", {"a": 1})
    record["messages"][1]["content"] = None
    pq.write_table(arrow_table([record]), tmp_path / "a.parquet")
    for source in ([record], arrow_table([record]), tmp_path / "a.parquet"):
        assert records_of(folder, source) == records_of(folder, [with_call("f", {"a": 1})])


def test_a_null_that_was_given_stays(folder, tmp_path):
    records = [with_call("f", {"a": None}), with_call("g", {"b": 1})]
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (dataset, tmp_path / "a.parquet", pd.DataFrame(records)):
        assert [ids for ids, _ in records_of(folder, source)] == reference_ids(folder, records)


def test_columns_and_cells(folder):
    frame = pd.DataFrame({"body": ["a", "b"], "ids": [np.arange(2), np.arange(3)]})
    frame["day"] = datetime.date(2020, 1, 2)
    texts = records_of(folder, ["a", "b"])
    assert records_of(folder, pliant.lm.Data(frame, columns="body")) == texts
    assert records_of(folder, frame["body"]) == texts
    assert records_of(folder, pa.chunked_array([["a"], ["b"]])) == texts
    assert records_of(folder, frame) == records_of(folder, [[0, 1], [0, 1, 2]])
    with pytest.raises(pliant.Error, match=r"record 1: .*null"):
        records_of(folder, pd.DataFrame({"text": ["a", np.nan]}))
    with pytest.raises(TypeError, match="record 1"):
        data_of(pd.Series(["a", None]))


def test_what_is_not_one_table_is_refused():
    dataset = datasets.Dataset.from_dict({"text": ["a"]})
    with pytest.raises(pliant.Error, match="DatasetDict: train, test"):
        data_of(datasets.DatasetDict(train=dataset, test=dataset))
    with pytest.raises(TypeError, match="not a dict"):
        data_of(dataset[:1])
    with pytest.raises(pliant.Error, match="two columns named 'text'"):
        data_of(pd.DataFrame([["a", "b"]], columns=["text", "text"]))


def test_a_model_takes_tables(folder):
    model, records = pliant.lm.load(folder), [{"text": "ab"}, {"text": "cde"}]
    for found, scores in zip(model.score(pd.DataFrame(records)), model.score(records), strict=True):
        np.testing.assert_array_equal(found, scores)
    table = arrow_table(records)
    assert model.generate(table, max_tokens=2) == model.generate(records, max_tokens=2)
    tuned = model.train(datasets.Dataset(table), held_out=table, steps=1)
    again = pliant.lm.load(folder).train(records, held_out=records, steps=1)
    assert tuned["eval_loss"] == again["eval_loss"] > 0
