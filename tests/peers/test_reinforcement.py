"""The examples of GRPO and DPO against TRL, and the trainer's bits in every kind of family."""

import copy
import importlib.util
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import trl
from decoder_checks import tiny_decoder
from peft import PeftModel
from test_decoders import EXACT, MODELS
from test_models import random_rows
from test_training import BOS, EOS, FIRST_LETTER, save_with_tokenizer
from transformers import AutoTokenizer

import pliant

RATE = 1e-2


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class Twins:
    """One model with one adapter, in Pliant and in peft."""

    def __init__(self, folder):
        base = tiny_decoder("llama", {})
        source = save_with_tokenizer(base, folder / "source")
        self.ours = pliant.lm.load(source)
        self.ours.add_adapter(rank=4)
        self.ours.save(folder / "adapter")
        self.trainer = self.ours.trainer(learning_rate=RATE, batch_size=3)
        self.base = copy.deepcopy(base)
        self.theirs = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
        trained = [weight for weight in self.theirs.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=RATE, weight_decay=0)
        end = chr(FIRST_LETTER + EOS)
        self.tokenizer = AutoTokenizer.from_pretrained(source, eos_token=end, pad_token=end)
        self.options = {"output_dir": folder / "trl", "use_cpu": True, "bf16": False}
        self.options |= {"activation_checkpointing": False, "report_to": "none"}

    def assert_same_step(self, result, loss):
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1)
        self.optimizer.step()
        assert result.loss == pytest.approx(loss.item(), abs=1e-4)
        assert result.gradient_norm == pytest.approx(norm.item(), rel=1e-3)


@pytest.fixture
def twins(tmp_path):
    return Twins(tmp_path)


def padded(rows, dtype=None):
    rows = [torch.tensor(row, dtype=dtype) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def test_dpo_follows_trl(twins):
    dpo, rows = example("dpo"), iter(random_rows(9, 4, 7, 3, 1, 12, 20, 6, 6))
    pairs = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for prompt, chosen, rejected in zip(rows, rows, rows, strict=True)
    ]
    records = [
        {"ids": x["prompt_ids"] + x[key]}
        | {"completion_mask": [0] * len(x["prompt_ids"]) + [1] * len(x[key])}
        for x in pairs
        for key in ("chosen_ids", "rejected_ids")
    ]
    letter = chr(FIRST_LETTER + 5)
    peer = trl.DPOTrainer(
        twins.theirs,
        args=trl.DPOConfig(beta=dpo.BETA, **twins.options),
        train_dataset=datasets.Dataset.from_list(
            [dict.fromkeys(("prompt", "chosen", "rejected"), letter)]
        ),
        processing_class=twins.tokenizer,
    )
    losses = []
    for _ in range(4):
        for record, scores in zip(
            records, twins.trainer.logprobs(records, reference=True), strict=True
        ):
            record["reference"] = scores
        result = twins.trainer.step(records, dpo.loss)
        twins.assert_same_step(result, peer.compute_loss(peer.model, peer.data_collator(pairs)))
        losses.append(result.loss)
    assert losses[0] == pytest.approx(np.log(2)) and losses[-1] < 0.6


def test_grpo_follows_trl(twins):
    """Later steps reuse the samples, so that ratios leave the range and are clipped."""
    grpo, prompt, advantages = example("grpo"), [BOS, 5, 6, 7], [1.5, -0.5, 0.0, -1.0]
    sampling = {"max_tokens": 9, "seed": 1, "logprobs": True} | grpo.SAMPLING
    (group,) = twins.ours.generate([prompt], num_return_sequences=4, **sampling)
    samples = [(x.ids[: 9 - 2 * i], x.logprobs[: 9 - 2 * i]) for i, x in enumerate(group)]
    records = [
        {"ids": prompt + ids, "completion_mask": [0] * 4 + [1] * len(ids)}
        | {"old": old, "advantage": advantage}
        for (ids, old), advantage in zip(samples, advantages, strict=True)
    ]
    for record, scores in zip(
        records, twins.trainer.logprobs(records, reference=True), strict=True
    ):
        record["reference"] = scores
    peer = trl.GRPOTrainer(
        twins.theirs,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(beta=grpo.BETA, epsilon=grpo.CLIP, **twins.options),
        train_dataset=datasets.Dataset.from_list([{"prompt": chr(FIRST_LETTER + 5)}]),
        processing_class=twins.tokenizer,
    )
    peer.current_gradient_accumulation_steps = 1
    completions, mask = padded(x for x, _ in samples), padded([1] * len(x) for x, _ in samples)
    inputs = {"prompt_ids": torch.tensor([prompt] * 4), "prompt_mask": torch.ones(4, 4, dtype=int)}
    with torch.no_grad():
        logits = twins.base(torch.cat([inputs["prompt_ids"], completions], 1)).logits[:, 3:-1]
    inputs |= {
        "completion_ids": completions,
        "completion_mask": mask,
        "advantages": torch.tensor(advantages),
        "old_per_token_logps": padded(old for _, old in samples),
        "ref_per_token_logps": logits.log_softmax(-1).gather(2, completions[..., None])[..., 0],
        "num_items_in_batch": mask.sum(),
    }
    for _ in range(4):
        result = twins.trainer.step(records, grpo.loss)
        twins.assert_same_step(result, peer.compute_loss(peer.model.train(), inputs))
    assert peer._metrics["train"]["clip_ratio/region_mean"][-1] > 0


OTHERS = {
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}


@pytest.mark.long
@pytest.mark.parametrize("compute", ["f32", "bf16"])
@pytest.mark.parametrize("family", [*MODELS, *OTHERS])
def test_compiled_programs_have_no_mismatch(family, compute, tmp_path):
    """Phi-3's rows stay on one side of the length at which its frequencies change."""
    settings = OTHERS[family] if family in OTHERS else EXACT | MODELS[family]
    tiny_decoder(family, settings).save_pretrained(tmp_path)
    model, rng = pliant.lm.load(tmp_path, weights=compute, compute=compute), random.Random(0)
    if (len(family) + len(compute)) % 2:
        model.add_adapter(rank=4)
    trainer = model.trainer(learning_rate=RATE, batch_size=5)
    for step in range(3):
        prompts = random_rows(rng.randrange(1, 20), rng.randrange(35, 100))
        sampling = {"max_tokens": 10, "temperature": 1, "seed": step, "logprobs": True}
        groups = model.generate(prompts, num_return_sequences=3, **sampling)
        samples = [
            (x, sample) for x, group in zip(prompts, groups, strict=True) for sample in group
        ]
        result = trainer.step([prompt + sample.ids for prompt, sample in samples])
        for row, (prompt, sample) in zip(result.logprobs, samples, strict=True):
            assert row[len(prompt) - 1 :] == sample.logprobs
