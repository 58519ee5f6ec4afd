"""What every decoder family must do, for the tests of each group of families."""

import copy

import pytest
import torch
from conftest import run_program
from peft import AutoPeftModelForCausalLM, PeftModel
from test_models import LLAMA, SHARED, random_rows
from test_training import BOS, load_whole, mean_loss, mixed_records, save_with_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

LENGTHS = (128, 2, 33, 1, 32, 70)
STEPS, BATCH, RATE = 7, 3, 3e-3
TRAINING = [f"--steps={STEPS}", f"--batch-size={BATCH}", f"--lr={RATE}", "--no-shuffle"]


def randomized(model):
    """Every weight matters: transformers' own start has unit gains, zero biases and flat logits."""
    torch.manual_seed(0)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_gain = weight.dim() == 1 and key.endswith("weight")
            weight.normal_(weight.mean().item() if is_gain else 0.0, 0.2)
    return model.eval()


def tiny_decoder(family, settings):
    config = AutoConfig.for_model(
        family, **copy.deepcopy(SHARED | LLAMA | {"pad_token_id": BOS} | settings)
    )
    return randomized(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def largest_gap(model, other):
    ids = torch.tensor([[BOS, *random_rows(50)[0]]])
    with torch.no_grad():
        return (model(ids).logits - other(ids).logits).abs().max().item()


def assert_training_follows(steps, model):
    """Trains the reference on mixed_records. Each record runs alone, since with padding the longest
    would choose longrope's frequencies for all."""
    _, rows = mixed_records(STEPS * BATCH)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr=RATE, weight_decay=0), []
    for start in range(0, len(rows), BATCH):
        means = [mean_loss(model, [row]) for row in rows[start : start + BATCH]]
        loss = sum(mean * count for mean, count in means) / sum(count for _, count in means)
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
    assert [step["loss"] for step in steps] == pytest.approx(losses, abs=1e-3)


def check_full_training(model, folder):
    source, (records, _) = save_with_tokenizer(model, folder / "source"), mixed_records()
    steps, summary = run_program("train", source, records, "--out", folder / "out", *TRAINING)
    assert summary["compiles"] == 1
    assert_training_follows(steps, model)
    assert largest_gap(load_whole(folder / "out"), model) < 1e-3


def check_lora(model, folder):
    source, (records, _) = save_with_tokenizer(model, folder / "source"), mixed_records()
    run_program("train", source, records, "--out", folder / "start", "--lora=4", "--steps=0")
    steps, _ = run_program("train", source, records, "--out", folder / "out", "--lora=4", *TRAINING)
    model = PeftModel.from_pretrained(model, folder / "start", is_trainable=True).eval()
    assert_training_follows(steps, model)
    assert largest_gap(AutoPeftModelForCausalLM.from_pretrained(folder / "out"), model) < 1e-3


class InferenceChecks:
    """A subclass has the fixture `model`, which gives a tiny_decoder. They share one program."""

    @pytest.fixture
    def source(self, model, tmp_path):
        return save_with_tokenizer(model, tmp_path / "source")

    def test_scores(self, model, source, score_error):
        assert score_error(source, model, random_rows(*LENGTHS), "--chunk", 50) < 1e-4

    def test_bits_do_not_depend_on_the_batch(self, source, pliant):
        records = [{"ids": row} for row in random_rows(*LENGTHS)]
        alone = pliant("score", source, records, "--batch-size=1", "--chunk=1", "--threads=1")
        assert pliant("score", source, records) == alone

    def test_greedy_tokens(self, model, source, pliant, continuation):
        prompts = random_rows(1, 25, 40)
        results = pliant("generate", source, [{"ids": row} for row in prompts], "--max-tokens=12")
        wanted = [continuation(model, prompt, max_new_tokens=12) for prompt in prompts]
        assert [result["ids"] for result in results] == wanted
