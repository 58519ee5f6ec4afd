"""Ten chats in each layout that Pliant reads, and a small tokenizer to read them with."""

import json
import subprocess
from pathlib import Path

import trl
from conftest import PROGRAM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(trl.__file__).parent / "chat_templates"

# Each is a system message or None, then the user's and the assistant's texts in turn.
TEXTS = [
    (None, "Hi", "Hello!"),
    ("Be brief.", "Why is the sky blue?", "Air scatters blue light."),
    (None, "Translate into French.\nThe cat sleeps.", "Le chat dort."),
    (None, "What is 6 * 7?", "42"),
    (None, 'Say "yes", then a tab.', 'yes,\t"yes"'),
    (None, "Write a loop.", "for i in range(3):\n    print(i)\n"),
    ("Réponds en 日本語.", "Ça va ? 😀", "元気です。"),
    (None, "One?", "One.", "Two?", "Two.", "Three?", "Three."),
    ("You count.", "Start", " 1, 2 ", "Go on\nfrom there", "3, 4"),
    (None, "{{ x }} \\n <b>", "<b>null</b>"),
]


def _messages(system, *texts):
    turns = [("system", system)] if system else []
    turns += [("assistant" if i % 2 else "user", text) for i, text in enumerate(texts)]
    return [{"role": role, "content": text} for role, text in turns]


CHATS = [_messages(*texts) for texts in TEXTS]


def _sharegpt(chat):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in chat]}


def _alpaca(chat, about="input", answer="output"):
    texts = [message["content"] for message in chat]
    system = texts.pop(0) if chat[0]["role"] == "system" else ""
    instruction, _, rest = texts[-2].partition("\n")
    history = [texts[i : i + 2] for i in range(0, len(texts) - 2, 2)]
    row = {"instruction": instruction, about: rest, answer: texts[-1]}
    return row | {"system": system, "history": history}


def _prompt_and_completion(chat):
    first = [message["role"] for message in chat].index("assistant")
    return {"prompt": chat[:first], "completion": chat[first:]}


def _openai(chat):
    def message(role, content):
        parts = [{"type": "text", "text": text} for text in (content[:1], content[1:])]
        return {"role": role, "content": parts, "weight": 1 if role == "assistant" else None}

    return {"messages": [message(**each) for each in chat]}


LAYOUTS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "sharegpt": [_sharegpt(chat) for chat in CHATS],
    "alpaca": [_alpaca(chat) for chat in CHATS],
    "dolly": [_alpaca(chat, "context", "response") for chat in CHATS],
    "prompt_and_completion": [_prompt_and_completion(chat) for chat in CHATS],
    "openai": [_openai(chat) for chat in CHATS],
}


def write_tokenizer(folder, template="smollm2"):
    """Saves a ChatML tokenizer with one of the published templates, and returns it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=380,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator([m["content"] for chat in CHATS for m in chat], trainer)
    saved = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|endoftext|>",
        chat_template=(TEMPLATES / f"{template}.jinja").read_text("utf-8"),
    )
    saved.save_pretrained(folder)
    return saved


def read_targets(folder, data, *options):
    """Each record's "input_ids" and "labels", from a file or a list of records."""
    in_memory = isinstance(data, list)
    words = [PROGRAM, "tokenize", folder, "--targets", "--json", *options]
    done = subprocess.run(
        [*words, "--data", "-" if in_memory else data],
        input="".join(json.dumps(record) + "\n" for record in data) if in_memory else "",
        text=True,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return [
        {
            "input_ids": result["ids"],
            "labels": [
                token if target else -100
                for token, target in zip(result["ids"], result["targets"], strict=True)
            ],
        }
        for result in map(json.loads, done.stdout.splitlines()[:-1])
    ]
