"""`pliant train` and `--adapter` against the same work in PyTorch, transformers and peft."""

import json
import random
from dataclasses import dataclass

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from test_models import GPT2, LLAMA, SHARED, VOCABULARY, make_model, random_rows
from tokenizers import Tokenizer, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_scheduler

STEPS = 20
BOS, EOS = SHARED["bos_token_id"], SHARED["eos_token_id"]
FIRST_LETTER = 0x100  # token i is the character FIRST_LETTER + i
IGNORED = -100


@dataclass
class Recipe:
    """Options for both sides, with the defaults of `pliant train`."""

    optimizer: str = "adamw"
    lr: float = 5e-5
    momentum: float | None = None
    weight_decay: float = 0
    clip: float = 1
    schedule: str = "constant"
    warmup: int = 0
    batch_size: int = 8
    accumulate: int = 1

    def options(self):
        usual = vars(Recipe())
        changed = {key: value for key, value in vars(self).items() if value != usual[key]}
        words = [f"--{key.replace('_', '-')}={value}" for key, value in changed.items()]
        return [*words, "--steps", STEPS, "--no-shuffle"]


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({chr(FIRST_LETTER + i): i for i in range(VOCABULARY)}, []))
    start = chr(FIRST_LETTER + BOS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def mixed_records(count=21):
    """Records of all three kinds, and the ids and labels that each stands for."""

    def spell(ids):
        return "".join(chr(FIRST_LETTER + token) for token in ids)

    rng = random.Random(1)
    records, rows = [], []
    for index, ids in enumerate(random_rows(*(rng.randrange(2, 70) for _ in range(count)))):
        cut = len(ids) // 2
        whole = [BOS, *ids, EOS]
        if index % 3 == 0:
            records.append({"ids": ids})
            rows.append((ids, ids))
        elif index % 3 == 1:
            records.append({"text": spell(ids)})
            rows.append((whole, whole))
        else:
            records.append({"prompt": spell(ids[:cut]), "completion": spell(ids[cut:])})
            rows.append((whole, [IGNORED] * (1 + cut) + whole[1 + cut :]))
    return records, rows


def mean_loss(model, rows):
    """Padding on the right is beyond the sight of every real token."""
    longest = max(len(ids) for ids, _ in rows)
    inputs = torch.tensor([ids + [0] * (longest - len(ids)) for ids, _ in rows])
    labels = torch.tensor([row + [IGNORED] * (longest - len(row)) for _, row in rows])
    return model(input_ids=inputs, labels=labels).loss, (labels[:, 1:] != IGNORED).sum().item()


def reference_steps(model, rows, recipe):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [w for w in trained if w.dim() == 1], "weight_decay": 0},
    ]
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, lr=recipe.lr, momentum=recipe.momentum or 0)
    else:
        optimizer = torch.optim.AdamW(groups, lr=recipe.lr)
    name = "constant_with_warmup" if recipe.schedule == "constant" else recipe.schedule
    schedule = get_scheduler(name, optimizer, recipe.warmup, STEPS)
    size = recipe.batch_size * recipe.accumulate
    epoch = [rows[start : start + size] for start in range(0, len(rows), size)]
    for step in range(STEPS):
        loss, tokens = mean_loss(model, epoch[step % len(epoch)])
        yield {"loss": loss.item(), "tokens": tokens, "lr": schedule.get_last_lr()[0]}
        optimizer.zero_grad()
        loss.backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(trained, recipe.clip)
        optimizer.step()
        schedule.step()


@pytest.fixture
def follow(record_property):
    """Trains the reference, and checks Pliant's steps against it."""

    def check(steps, model, rows, recipe):
        wanted = list(reference_steps(model, rows, recipe))
        assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
        assert [step["tokens"] for step in steps] == [step["tokens"] for step in wanted]
        assert [step["lr"] for step in steps] == pytest.approx([step["lr"] for step in wanted])
        error = max(abs(a["loss"] - b["loss"]) for a, b in zip(steps, wanted, strict=True))
        record_property("loss_error", error)
        assert error < 1e-3

    return check


def load_whole(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.float32
    return model


RECIPES = {
    "gpt2": Recipe(lr=3e-3, weight_decay=0.5, schedule="linear", warmup=3),
    "gpt2-options": Recipe("sgd", lr=0.1, momentum=0.9, weight_decay=0.01, clip=0),
    "llama": Recipe(lr=3e-3, schedule="cosine", batch_size=3, accumulate=3, clip=0.3),
    "llama-options": Recipe("sgd", lr=0.5, warmup=4),
    "mistral": Recipe(),
    "qwen2-window-yarn": Recipe(lr=3e-3, weight_decay=0.1, clip=0),
    "qwen3-options": Recipe(lr=3e-3, schedule="cosine", warmup=5, batch_size=5),
}


@pytest.mark.parametrize("name", RECIPES)
def test_full_training(name, tmp_path, train, follow):
    records, rows = mixed_records()
    model = make_model(name)
    model.config.pad_token_id = BOS  # which most records hold
    source, out = save_with_tokenizer(model, tmp_path / "source"), tmp_path / "out"
    steps, summary = train(source, records, out, *RECIPES[name].options())
    assert summary["compiles"] == 1
    model = load_whole(source)
    follow(steps, model, rows, RECIPES[name])

    ids = torch.tensor([[BOS, *random_rows(50)[0]]])
    assert (load_whole(out)(ids).logits - model(ids).logits).abs().max() < 1e-3


def test_buckets_and_evaluation(tmp_path, train, follow):
    records, rows = mixed_records()
    model, recipe = make_model("mistral"), Recipe(lr=3e-3, batch_size=2)
    source, held_out = save_with_tokenizer(model, tmp_path / "source"), tmp_path / "held-out.jsonl"
    held_out.write_text("\n".join(map(json.dumps, records[:5])))
    options = ["--batching=buckets", "--buckets=48,80", "--eval", held_out, *recipe.options()]
    steps, summary = train(source, records, tmp_path / "out", *options)
    assert summary["compiles"] == 3
    follow(steps, model, rows, recipe)
    assert summary["eval_loss"] == pytest.approx(mean_loss(model, rows[:5])[0].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        ("gpt2", torch.float32, []),
        ("qwen2", torch.bfloat16, ["--lora-alpha=10", "--lora-targets=q_proj,0.mlp.down_proj"]),
    ],
)
def test_lora(name, dtype, settings, tmp_path, train, follow, score_error):
    records, rows = mixed_records()
    source = save_with_tokenizer(make_model(name).to(dtype), tmp_path / "source")
    recipe, lora = Recipe(lr=1e-2, weight_decay=0.1), ["--lora", 4, *settings]
    lora += ["--compute", "f32"]
    train(source, records, tmp_path / "start", *lora, "--steps", 0)
    steps, _ = train(source, records, tmp_path / "adapter", *lora, *recipe.options())
    train(source, records, tmp_path / "merged", *lora, *recipe.options(), "--merge")

    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True).eval()
    for key, weight in model.named_parameters():
        if "lora_A" in key:  # uniform, as peft starts it
            assert 0.9 < weight.abs().max() * weight.shape[1] ** 0.5 <= 1
    follow(steps, model, rows, recipe)

    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    ids = torch.tensor(random_rows(50))
    for other in (loaded, load_whole(tmp_path / "merged")):
        assert (other(ids).logits - model(ids).logits).abs().max() < 1e-3
    options = ["--adapter", tmp_path / "adapter", "--kv", "f32", "--compute", "f32"]
    assert score_error(source, loaded, random_rows(50, 9), *options) < 1e-4


ADAPTERS = {
    "gpt2": {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True, "lora_alpha": 3},
    "llama": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\.mlp\..*": 5},
        "alpha_pattern": {"0.self_attn.o_proj": 20},
    },
    "mistral": {"target_modules": r".*\.(q|up)_proj", "exclude_modules": ["1.mlp.up_proj"]},
    "qwen3": {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_from_peft(name, tmp_path, score_error, train):
    source, adapter, copy = tmp_path / "source", tmp_path / "adapter", tmp_path / "copy"
    base = make_model(name)
    base.save_pretrained(source)
    settings = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **ADAPTERS[name])
    model = get_peft_model(base, settings).eval()
    model.save_pretrained(adapter)
    assert score_error(source, model, random_rows(50, 9), "--adapter", adapter) < 1e-4

    train(source, [{"ids": [1, 2]}], copy, "--adapter", adapter, "--steps", 0)
    ids = torch.tensor(random_rows(50))
    assert torch.equal(
        AutoPeftModelForCausalLM.from_pretrained(copy)(ids).logits, model(ids).logits
    )


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_weights_from_scratch(family, tmp_path, train):
    settings = {**SHARED, **(GPT2 if family == "gpt2" else LLAMA)}
    config = AutoConfig.for_model(family, initializer_range=0.3, pad_token_id=5, **settings)
    config.save_pretrained(tmp_path / "config")
    train(tmp_path / "config", [{"ids": [1, 2]}], tmp_path / "out", "--from-scratch", "--steps", 0)
    ours = load_whole(tmp_path / "out").state_dict()
    torch.manual_seed(0)
    for key, theirs in AutoModelForCausalLM.from_config(config).state_dict().items():
        assert ours[key].std().item() == pytest.approx(theirs.std().item(), rel=0.1), key
        assert ours[key].mean().item() == pytest.approx(theirs.mean().item(), abs=0.05), key
        assert torch.equal(ours[key] == 0, theirs == 0), key


def harbour_records(numbers):
    return [{"text": f"Harbour log, day {n}: {3 * n} ships in, wind {n % 7}."} for n in numbers]


@pytest.mark.long
@pytest.mark.parametrize("options", [["--lr=1e-4"], ["--lr=2e-3", "--lora=8"]], ids=["all", "lora"])
def test_real_gpt2(options, tmp_path, train, score_error, record_property):
    held_out, out = tmp_path / "held-out.jsonl", tmp_path / "out"
    unseen = harbour_records(range(40, 44))
    held_out.write_text("\n".join(map(json.dumps, unseen)))
    options = [*options, "--batch-size=4", "--eval", held_out]
    _, summary = train("openai-community/gpt2", harbour_records(range(24)), out, *options)
    record_property("held_out", (summary["initial_eval_loss"], summary["eval_loss"]))
    assert summary["eval_loss"] < summary["initial_eval_loss"] - 1

    adapted = "--lora=8" in options
    model = AutoPeftModelForCausalLM.from_pretrained(out) if adapted else load_whole(out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    rows = [[*tokenizer(record["text"]).input_ids, tokenizer.eos_token_id] for record in unseen]
    with torch.no_grad():
        loss, _ = mean_loss(model, [(row, row) for row in rows])
    assert summary["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert score_error(out, model, rows) < 1e-3
    for large in out.glob("*.safetensors"):  # pytest keeps its folders, and these are 2 GB
        large.unlink()
