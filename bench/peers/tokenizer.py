"""Encodes text with Pliant and with `tokenizers`, in turn, from a string to a list of ids.

Both use one thread, and the times are the process's CPU time. Run it as
`python -m bench.peers.tokenizer [NAME or FILE ...]`.
"""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import pliant.lm

MEGABYTE = 1 << 20
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PUBLISHED += ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"]
ROOT = Path(__file__).parents[2]
# Letters with one leading mark, single digits, runs of marks, and white space.
WORDS = r"(?i:'[stmd]|'re|'ve|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

Encoder = Callable[[list[str]], list[list[int]]]


def filled(text: str) -> str:
    """Repeats or cuts the text to one megabyte."""
    data = text.encode()
    return (data * (MEGABYTE // len(data) + 1))[:MEGABYTE].decode(errors="ignore")


def make_texts() -> dict[str, list[str]]:
    prose = filled("".join(topics.values()))
    code = "".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.c")))
    han = random.Random(0).choices(range(0x4E00, 0x5A00), k=MEGABYTE // 3)
    return {
        "prose": [prose],
        "its lines": [line for line in prose.splitlines() if line],
        "code": [filled(code)],
        "one word": [filled("".join(filter(str.isalpha, prose)))],
        "one letter": [filled("a")],
        "Chinese": ["".join(map(chr, han))],
    }


def trained(folder: Path, texts: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    """The two other pipelines in wide use: those of Qwen and Llama 3, and of Llama 2."""
    split = Tokenizer(models.BPE())
    split.normalizer = normalizers.NFC()
    split.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    spaced = Tokenizer(models.BPE(byte_fallback=True))
    spaced.pre_tokenizer = pre_tokenizers.Metaspace()
    for name, tokenizer in (("NFC and a pattern", split), ("metaspace", spaced)):
        trainer = trainers.BpeTrainer(
            vocab_size=16000,
            show_progress=False,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            special_tokens=[f"<0x{byte:02X}>" for byte in range(256) if tokenizer is spaced],
        )
        tokenizer.train_from_iterator(texts["prose"] + texts["code"], trainer)
        if tokenizer is spaced:  # it is trained on words, but encodes the text unsplit
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.save(str(folder / name))
        yield name, str(folder / name)


def encoders(path: str) -> tuple[Encoder, Encoder]:
    """The peer uses its fastest call, which tracks no offsets."""
    with tempfile.TemporaryDirectory() as folder:  # away from the settings, which the peer ignores
        ours = pliant.lm.Tokenizer(shutil.copy(path, folder))
    theirs = Tokenizer.from_file(path)
    theirs.no_truncation()
    theirs.no_padding()
    return (
        lambda texts: [ours.encode(text) for text in texts],
        lambda texts: [found.ids for found in theirs.encode_batch_fast(texts)],
    )


def seconds(encode: Encoder, texts: list[str]) -> float:
    start = time.process_time()
    encode(texts)
    return time.process_time() - start


def compare(name: str, path: str, all_texts: dict[str, list[str]], rounds: int) -> None:
    ours, theirs = encoders(path)
    for kind, texts in all_texts.items():
        if ours(texts) != theirs(texts):
            raise SystemExit(f"{name}: the ids of {kind} differ")
        size = sum(len(text.encode()) for text in texts) / 1e6
        quarter = [texts[0][: len(texts[0]) // 4]] if len(texts) == 1 else texts[::4]
        turns = [(ours, texts), (theirs, texts), (ours, quarter)]
        times = [[seconds(*turn) for turn in turns] for _ in range(rounds)]
        own, peer, part = map(statistics.median, zip(*times, strict=True))
        print(
            f"| {name} | {kind} | {size / own:.1f} | {size / peer:.1f} | {peer / own:.1f} "
            f"| {own / part:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.peers.tokenizer", description=__doc__)
    parser.add_argument("names", nargs="*", help="default: four published, and two trained here")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = make_texts()
    print("| Tokenizer | Text | Pliant, MB/s | tokenizers, MB/s | Ratio | Whole / quarter |")
    print("|---|---|---|---|---|---|")
    for name in arguments.names or PUBLISHED:
        path = name if os.path.isfile(name) else hf_hub_download(name, "tokenizer.json")
        compare(name, path, texts, arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        for name, path in [] if arguments.names else trained(Path(folder), texts):
            compare(name, path, texts, arguments.rounds)


if __name__ == "__main__":
    main()
