"""The Python and the commands in the README and the docs. A small model stands for each name."""

import json
import os
import pathlib
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
import tiny_gguf
from snippets import NEED_JAX, NEED_TORCH, PAGES, PYTHON, ROOT, blocks_of, covered_by, run, runs

import pliant
from pliant import nn

MODELS = ["MODEL", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
CLASSIFIERS = ["cross-encoder/ms-marco-MiniLM-L6-v2"]
CLASSIFIERS += ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    blank, folder = tmp_path_factory.mktemp("blank"), tmp_path_factory.mktemp("model")
    tokenizer = json.loads((ROOT / "tests/data/tokenizers/byte_level.json").read_text("utf-8"))
    tokenizer |= {"added_tokens": [], "post_processor": None}
    vocabulary = tokenizer["model"]["vocab"]
    for character in string.ascii_letters + string.punctuation:
        vocabulary.setdefault(character, len(vocabulary))
    (blank / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"model_type": "llama", "vocab_size": 3200, "eos_token_id": 299, "hidden_size": 8}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (blank / "config.json").write_text(json.dumps(config))
    (blank / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
    (blank / "chat_template.jinja").write_text(TEMPLATE)
    pliant.lm.load(blank, from_scratch=True).save(folder)
    return folder


@pytest.fixture(scope="module")
def encoder_folder(model_folder, tmp_path_factory):
    blank, folder = tmp_path_factory.mktemp("blank"), tmp_path_factory.mktemp("encoder")
    shutil.copy(model_folder / "tokenizer.json", blank)
    config = json.loads((model_folder / "config.json").read_text()) | {"model_type": "bert"}
    config |= {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
    (blank / "config.json").write_text(json.dumps(config))
    pliant.lm.load(blank, from_scratch=True).save(folder)
    return folder


@pytest.fixture
def here(model_folder, encoder_folder, tmp_path, monkeypatch):
    """A working folder with the files that the docs speak of."""
    for name in MODELS:
        shutil.copytree(model_folder, tmp_path / name)
    for name in CLASSIFIERS:
        shutil.copytree(encoder_folder, tmp_path / name)
    for name in ENCODERS:
        config = shutil.copytree(encoder_folder, tmp_path / name) / "config.json"
        config.write_text(config.read_text().replace("ForSequenceClassification", "Model"))
    shutil.copytree(ROOT / "tests/docs/graphs", tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in "notes", "train", "held-out":
        (tmp_path / f"{name}.jsonl").write_text('{"text": "bees 21"}\n{"text": "sea"}\n')
    turns = [{"role": "user", "content": "bees"}, {"role": "assistant", "content": "sea"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    tiny_gguf.write(tmp_path / "smollm2-135m-Q4_K_M.gguf", TEMPLATE)
    shutil.copy(tmp_path / "sums.txt", tmp_path / "graph.txt")
    np.save(tmp_path / "x.npy", np.ones(3, "f4"))
    pliant.Store({"total": np.array(1, "f4")}).save(tmp_path / "weights.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}")
    return tmp_path


# ---- Python ----


def test_each_block_has_a_test():
    assert covered_by(globals()) == set(PYTHON) - NEED_TORCH - NEED_JAX
    assert len(PYTHON) == sum(page.read_text("utf-8").count("```python") for page in PAGES)


@runs("jit-a-function: Update a cache in place")
def test_first_program(request):
    before = pliant.stats()["compiles"]
    found = run(request)
    assert found["seen"] == 1025 and found["cache"].sum() == 1025 * 64
    assert pliant.stats()["compiles"] == before + 1


@runs("jit-a-function: Keep sizes symbolic")
def test_symbolic_sizes(request):
    found = run(request, pliant=pliant, np=np)
    assert (found["short"], found["long"]) == pytest.approx((1.5, 10))


@runs("write-a-model: Define it")
def test_own_model(request, here):
    assert run(request)["small"].info["quantization"] == "int8"


@runs("learn-from-rewards: Reinforce what earns a reward")
def test_weights_from_rewards(request, here):
    assert run(request)["result"].step == 10


@runs("learn-from-rewards: Write a loss")
def test_a_loss_of_preferences(request, here):
    model = pliant.lm.load("MODEL")
    model.add_adapter()
    losses = run(request, pliant=pliant, trainer=model.trainer(learning_rate=1e-2))["losses"]
    assert losses[0] == pytest.approx(np.log(2)) and losses == sorted(set(losses), reverse=True)
    assert (here / "tuned/adapter_config.json").exists()


def test_the_examples_of_grpo_and_dpo(here, capsys):
    grpo, dpo = (runpy.run_path(f"examples/{name}.py")["main"] for name in ("grpo", "dpo"))
    grpo.__globals__["reward"] = lambda sample, _: sum(sample.ids) % 2
    grpo(steps=3)
    assert re.findall("mismatch (.*)", capsys.readouterr().out) == ["0.0"] * 3
    dpo.__globals__["BETA"] = 10.0  # the tiny model moves too little to show in four digits
    dpo(epochs=4)
    first, *_, last = map(float, re.findall("loss (.*)", capsys.readouterr().out))
    assert last < first == 0.6931


@runs("generating: Several adapters")
def test_several_adapters(request, here):
    tuned = pliant.lm.load("MODEL")
    tuned.add_adapter(1)
    tuned.save("tuned")
    assert len(run(request, model=pliant.lm.load("MODEL"))["results"]) == 2


@runs("deploy: Your own function")
def test_deploying(request, here):
    run(request)
    assert (here / "project.h").exists()
    run_commands(DEPLOYING)  # they use what the block wrote


@runs("recurrent: A layer that prefills and decodes")
def test_a_recurrent_layer(request):
    before = pliant.stats()["compiles"]
    found = run(request)
    assert found["last"].any() and found["last"].tobytes() == found["whole"][49:].tobytes()
    assert pliant.stats()["compiles"] == before + 1


@runs("convolution: A classifier of any length")
def test_a_convolutional_classifier(request):
    before = pliant.stats()["compiles"]
    scores = np.array(run(request)["scores"])
    assert scores.shape == (3, 2, 4) and np.isfinite(scores).all() and scores.std(0).all()
    assert pliant.stats()["compiles"] == before + 1


@runs("sequences: Speech to labels")
def test_speech_to_labels(request):
    before = pliant.stats()["compiles"]
    short, long = run(request)["losses"]
    assert 0 < short < long < np.inf and pliant.stats()["compiles"] == before + 1


@runs("python: Annotations")
def test_annotations(request):
    f = run(request, pliant=pliant, Annotated=Annotated, Any=Any)["f"]
    f(np.ones((2, 768), "f4"), np.ones((2, 5), bool), 0, 1, 4)
    with pytest.raises(pliant.ArgumentError, match="mask"):
        f(np.ones((2, 768), "f4"), np.ones((3, 5), bool), 0, 1, 4)


@runs("python: Variables from outside")
def test_variables_from_outside(request):
    before = pliant.stats()["traces"]
    cell = run(request, pliant=pliant, np=np)["cell"]
    np.testing.assert_allclose(cell.h, np.tanh(np.tanh(np.e) + np.exp(0.9)), rtol=1e-6)
    assert pliant.stats()["traces"] == before + 1


@runs("python: Constants")
def test_constants(request):
    found = run(request, pliant=pliant, nn=nn, np=np)
    mlp, y = found["mlp"], found["y"]
    exact = pliant.jit(mlp.__wrapped__)(found["params"], np.ones((1, 64), "f4"))
    assert 0 < np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)
    assert mlp.stats.compiles == 1 and mlp.explain().count("stored as int4") == 2


@runs("python: Quantised stores")
def test_quantised_stores(request):
    blocks = (np.float16(0.5).tobytes() + bytes([2] * 32)) * (64 * 256 // 32)
    weight, x = np.ones((256, 64), "f4"), np.ones((1, 64), "f4")
    found = run(request, pliant=pliant, weight=weight, blocks=blocks, x=x)
    np.testing.assert_allclose(found["y"], np.full((1, 64), 64 * 256), rtol=1e-2)
    assert found["held"].quantization == "int4"


class Carry(NamedTuple):
    total: Any
    done: Any


@runs("python: Loops and conditions")
def test_loops(request):
    def body(carry, *x):
        following = Carry(carry.total + 1, carry.total >= 2)
        return (following, carry.total) if x else following

    @pliant.jit
    def traced(xs, n, flag):
        found = run(
            request,
            **{"pliant": pliant, "body": body, "xs": xs, "n": n, "flag": flag, "x": xs},
            init=Carry(xs.sum() * 0, xs.sum() < 0),
            condition=lambda carry: carry.total < 5,
            if_true=lambda x: x + 1,
            if_false=lambda x: x - 1,
        )
        return found["ys"], found["carry"].total, found["y"]

    ys, total, y = traced(np.ones(2, "f4"), 6, np.array(True))
    assert (ys.tolist(), total, y.tolist()) == ([0, 1, 2, 0, 0, 0], 5, [2, 2])


def batches():
    return [(np.eye(n, 16, dtype="f4"), np.arange(n) % 4) for n in (3, 5)]


@runs("train-on-variable-lengths: A ragged batch")
def test_training(request, here):
    found = run(request)
    assert found["state"].info["updates"] == 40 and found["state"].cache.info["misses"] == 1
    assert found["result"].loss < 0.05 and (here / "run.safetensors").exists()


@runs("python-models: KV caches")
def test_caches(request):
    class Model(NamedTuple):
        table: Any

        def project(self, ids, positions):
            return [(self.table[ids] + positions).reshape(*ids.shape, 1, 1)] * 3

    ids = np.int64([[0, 1, 2], [2, 1, 0]])
    found = run(
        request, pliant=pliant, model=Model(np.ones(3, "f4")), prompts=ids, next_ids=ids[:, :1]
    )
    assert list(found["cache"].lengths) == [0, 4]


@runs("python-models: Language models")
def test_language_models(request, here):
    found = run(request, pliant=pliant, pathlib=pathlib)
    assert len(found["results"]) == 2 and (found["logprobs"] < 0).all()
    assert (here / "tuned/adapter_model.safetensors").exists()


@runs("embed-and-rerank: Search from Python")
def test_searching(request, here, monkeypatch):
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    found = run(request)
    assert found["vectors"].shape == (3, 8) and found["scores"].shape == (2,)
    assert found["best"] in found["passages"]


@runs("serve-a-model: From Python")
def test_serving(request, here, monkeypatch):
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert run(request)["chunk"].choices[0].finish_reason in ("stop", "length")


@runs("clusters: From Python")
def test_ranks(request, here):
    def loss(layer, x, targets):
        return nn.cross_entropy(layer(x), targets).sum(), len(targets)

    params = nn.Linear.create(16, 4, seed=0)
    found = run(request, pliant=pliant, params=params, loss=loss, batches=batches())
    assert found["result"].targets == 5 and (here / "run.safetensors").exists()


# ---- Commands ----

SYNOPSIS = re.compile(r"\[OPTIONS\]|\[list|\[TABLE\]|FILE\.\.\.")
COMMAND = re.compile(r"(\$ )?((?:mpirun|srun) .*? )?(?:build/)?(pliant (?!graph)[a-z]+\b.*)")
HERE_DOCUMENT = re.compile(r"^(?:\$ )?cat > (\S+) <<'EOF'\n(.*?)^EOF$", re.M | re.S)
DEPLOYING = ROOT / "docs/guides/deploy.md"


def commands_of(page):
    """Each command of Pliant's, with the output that follows a `$`."""
    for block in blocks_of(page):
        for part in re.split(r"^(?=\$ )", block.text, flags=re.M) if not block.language else ():
            lines = part.splitlines(keepends=True)
            for line in lines:
                found = COMMAND.match(line)
                if found and not SYNOPSIS.search(line):
                    output = "".join(lines[1:]) if found[1] else None
                    yield SimpleNamespace(launcher=found[2], words=found[3], output=output)


def launcher_here(launcher):
    """A command for a cluster runs as one process."""
    if not re.fullmatch(r"mpirun -n \d ", launcher or "") or not shutil.which("mpicc"):
        return []
    return [ROOT / "scripts/mpirun-here.sh", *launcher.split()[1:]]


def comparable(output):
    """Leaves out what depends on the CPU, or on the real model's vocabulary."""
    output = re.sub(r"for (portable|avx2|avx512-bf16|avx512|amx|neon)", "", output)
    return re.sub(r"tokens \d+  targets \d+", "", output)


def run_server(words):
    """Until it listens, on a free port in place of its own."""
    with subprocess.Popen([*words, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        listens = any("listening at http://127.0.0.1:" in line for line in server.stderr)
        server.terminate()
        assert listens and server.wait() == 0, words


def run_commands(page):
    for block in blocks_of(page):
        for name, text in HERE_DOCUMENT.findall(block.text):
            pathlib.Path(name).write_text(text)
    for command in commands_of(page):
        words = launcher_here(command.launcher) + shlex.split(command.words, comments=True)
        if words[1] == "serve":
            run_server(words)
            continue
        done = subprocess.run(words, input="bees\n", capture_output=True, text=True)
        assert done.returncode == 0, f"{command.words}\n{done.stderr}"
        if command.output is not None:
            assert comparable(done.stdout) == comparable(command.output)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x != DEPLOYING and any(commands_of(x))], ids=lambda x: x.stem
)
def test_commands(page, here, monkeypatch):
    # Interpreting so small a model is quicker than compiling it. An export needs the compiler.
    if page.stem not in ("README", "deploying"):
        monkeypatch.setenv("PLIANT_CC", "no-compiler")
    run_commands(page)


def test_make_targets_exist():
    rules = re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), flags=re.M)
    targets = set(" ".join(rules).split())
    text = "".join(page.read_text("utf-8") for page in PAGES)
    named = set(re.findall(r"(?:^ {4}|`)make ([a-z][\w-]*)", text, flags=re.M))
    assert "test" in named and named <= targets
