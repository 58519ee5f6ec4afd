"""The tokens and targets of records in each layout, beside what TRL's SFTTrainer trains on."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import trl
from ten_chats import CHATS, LAYOUTS, TEMPLATES, read_targets, write_tokenizer
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

LLAMA2_STYLE = Path(__file__).parents[1] / "data" / "records"
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture
def in_trl(tmp_path):
    """The batch that SFTTrainer makes of each row. A first label is never used."""

    def prepare(tokenizer, records, **options):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
        )
        config = trl.SFTConfig(
            tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", **options
        )
        rows = datasets.Dataset.from_list(records)
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
        return [
            {
                "input_ids": batch["input_ids"][0].tolist(),
                "labels": [-100, *batch["labels"][0, 1:].tolist()],
            }
            for batch in batches
        ]

    return prepare


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatml")
    return folder, write_tokenizer(folder)


def test_ten_chats_are_the_same_in_each_layout_and_in_trl(chatml, in_trl):
    folder, tokenizer = chatml
    wanted = in_trl(tokenizer, LAYOUTS["messages"], assistant_only_loss=True)
    assert len(wanted) == 10
    for name, records in LAYOUTS.items():
        assert read_targets(folder, records) == wanted, name
    assert in_trl(tokenizer, LAYOUTS["prompt_and_completion"], assistant_only_loss=True) == wanted

    def mask(row):
        return [int(label != -100) for label in row["labels"]]

    def padded(row, left, right):
        fillers = {"input_ids": 0, "labels": -100, "attention_mask": 0}
        row = row | {"attention_mask": [1] * len(row["labels"])}
        return {key: [fill] * left + row[key] + [fill] * right for key, fill in fillers.items()}

    assert read_targets(folder, wanted) == wanted
    assert (
        read_targets(folder, [padded(row, i % 3, i % 4) for i, row in enumerate(wanted)]) == wanted
    )
    for name in "completion_mask", "assistant_masks":
        records = [{"input_ids": row["input_ids"], name: mask(row)} for row in wanted]
        assert read_targets(folder, records) == wanted
        assert in_trl(tokenizer, records, completion_only_loss=True) == wanted

    packed = trl.pack_dataset(datasets.Dataset.from_list(wanted), 512).to_list()
    assert len(packed) < 10
    assert sorted(map(str, read_targets(folder, packed))) == sorted(map(str, wanted))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_each_container(tmp_path, chatml, layout):
    folder, table = chatml[0], datasets.Dataset.from_list(LAYOUTS[layout])
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_json(tmp_path / "rows.jsonl.gz", compression="gzip")
    cells = [
        {key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()} for row in table
    ]
    datasets.Dataset.from_list(cells).to_csv(tmp_path / "rows.csv")
    wanted = read_targets(folder, LAYOUTS["messages"])
    for name in "rows.parquet", "rows.jsonl.gz", "rows.csv":
        assert read_targets(folder, tmp_path / name) == wanted, name


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "qwen3_training"])
def test_only_the_completion_is_learned(tmp_path, in_trl, template):
    tokenizer = write_tokenizer(tmp_path, template)
    records = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS]
    wanted = in_trl(tokenizer, records)
    assert read_targets(tmp_path, records) == wanted
    weighted = [[*(m | {"weight": 0} for m in chat[:-1]), chat[-1]] for chat in CHATS]
    assert read_targets(tmp_path, [{"messages": chat} for chat in weighted]) == wanted


def test_texts_and_completions(in_trl):
    tokenizer = AutoTokenizer.from_pretrained(LLAMA2_STYLE)
    pairs = [("Sky:", " blue"), ("Sky: ", "blue"), ("Sky: blu", "e</s>"), ("a\n", "\nb"), ("a", "")]
    for records in (
        [{"prompt": prompt, "completion": completion} for prompt, completion in pairs],
        [{"text": text} for text in ("ab", "ab</s>", "a</s>b", "ab</s>\n")],
    ):
        assert read_targets(LLAMA2_STYLE, records) == in_trl(tokenizer, records)


def test_tools_and_variables(tmp_path, in_trl):
    """Qwen3's template writes arguments that are a string as they are."""
    tokenizer = write_tokenizer(tmp_path, "qwen3")
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    question = {"role": "user", "content": "Add", "tool_calls": None}
    records = [
        {
            "prompt": [question],
            "completion": [answer],
            "tools": json.dumps(tools),
            "chat_template_kwargs": {"enable_thinking": thinking},
        }
        for tools, thinking in [([TOOL], True), ([TOOL], False), ([], False)]
    ]
    found = read_targets(tmp_path, records)
    assert found == in_trl(tokenizer, records)
    assert len({str(row) for row in found}) == 3


@pytest.mark.parametrize("as_files", [True, False])
def test_the_template_for_tools_is_chosen_as_in_transformers(tmp_path, chatml, as_files):
    tokenizer = AutoTokenizer.from_pretrained(chatml[0])
    for_tools = (TEMPLATES / "qwen2_5.jinja").read_text("utf-8")
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": for_tools}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists() == as_files
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for tools in None, [TOOL]:
        (found,) = read_targets(tmp_path, [{"messages": CHATS[0], "tools": tools}])
        assert found["input_ids"] == loaded.apply_chat_template(CHATS[0], tools)["input_ids"]
        assert ("<tools>" in loaded.decode(found["input_ids"])) == bool(tools)


def test_published_templates_mark_what_their_training_variants_mark(tmp_path, chatml):
    """TRL marks the assistant's text by hand, in a copy of each template. Pliant finds it."""
    shutil.copytree(chatml[0], tmp_path, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<|eot_id|>", "<end_of_turn>", "<|end|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    chats = [CHATS[0], CHATS[7]]
    for name in "llama3", "llama3_2", "qwen2", "gemma", "gemma3", "phi3", "phi4", "mistral":
        shutil.copy(TEMPLATES / f"{name}.jinja", tmp_path / "chat_template.jinja")
        marked = tokenizer.apply_chat_template(
            chats,
            chat_template=(TEMPLATES / f"{name}_training.jinja").read_text("utf-8"),
            return_assistant_tokens_mask=True,
        )
        found = read_targets(tmp_path, [{"messages": chat} for chat in chats])
        assert [row["input_ids"] for row in found] == marked["input_ids"], name
        masks = [[int(label != -100) for label in row["labels"]] for row in found]
        assert masks == marked["assistant_masks"], name
