"""The tables of a record's and a message's fields, beside what TRL and transformers read."""

import ast
import fnmatch
import inspect
import json
import re
import subprocess
import textwrap

import pytest
import trl
from conftest import PROGRAM
from ten_chats import CHATS, read_targets, write_tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils
from trl import data_utils
from trl.trainer import sft_trainer


def keys_read(code, holders):
    """The strings that the source uses as keys of variables whose names match `holders`."""
    keys = set()
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))):
        match node:
            case (
                ast.Subscript(value=holder, slice=ast.Constant(str(key)))
                | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [holder])
                | ast.Call(ast.Attribute(holder, "get" | "pop"), [ast.Constant(str(key)), *_])
            ):
                if re.fullmatch(holders, ast.unparse(holder)):
                    keys.add(key)
    return keys


def unlisted(keys, rows):
    names = [row["name"] for row in rows if row["name"] != "*"]
    return {key for key in keys if not any(fnmatch.fnmatchcase(key, name) for name in names)}


def test_each_key_of_a_record_is_listed(field_table):
    holders = r"example|examples\[0\]|\w*_example|\w*sample|column_names"
    keys = keys_read(sft_trainer, holders) | keys_read(data_utils, holders)
    keys.add(trl.SFTConfig.dataset_text_field)
    assert {"completion_mask", "chat_template_kwargs", "conversations", "label", "images"} <= keys
    rows = [row for row in field_table("record") if row.get("scope") != "kwargs"]
    assert not unlisted(keys, rows)


def test_each_argument_that_a_record_can_pass_is_listed(field_table):
    keys = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
    rows = [row for row in field_table("record") if row.get("scope") in (None, "kwargs")]
    assert not unlisted(keys - {"self", "kwargs"}, rows)


def test_each_key_of_a_message_is_listed(field_table):
    holders = r"\w*message|msg"
    keys = keys_read(chat_template_utils, holders) | keys_read(data_utils, holders)
    keys |= keys_read(sft_trainer, holders) | set(chat_template_utils._REASONING_FIELDS)
    assert {"role", "content", "from", "value"} <= keys
    assert not unlisted(keys, field_table("message"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatml")
    write_tokenizer(folder)
    return folder


def record_with(table, row):
    key, scope = row["name"].replace("*", ""), row.get("scope") or ""
    question, answer = CHATS[0]
    if table == "message":
        field = {"content": [{"type": key}]} if scope == "part" else {key: [2]}
        return key, {"messages": [question, answer | field]}
    if scope == "kwargs":
        return key, {"messages": CHATS[0], "chat_template_kwargs": {key: 2}}
    base = {"input_ids": [1, 2]} if "ids" in scope else {"messages": CHATS[0]}
    return key, base | {key: False if scope == "unpaired" else [2]}


@pytest.mark.parametrize("table", ["record", "message"])
def test_refused_fields_are_refused_and_those_without_effect_have_none(folder, field_table, table):
    plain = read_targets(folder, [{"messages": CHATS[0]}])
    for row in field_table(table):
        key, record = record_with(table, row)
        if row["use"] == "refused":
            words = [PROGRAM, "tokenize", folder, "--targets", "--data", "-"]
            done = subprocess.run(
                words, input=json.dumps(record), text=True, capture_output=True, check=False
            )
            assert done.returncode == 1, row
            assert key in done.stderr, row
        elif row["use"] != "honoured":
            assert read_targets(folder, [record]) == plain, row
