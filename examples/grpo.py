"""GRPO: a chat model learns from a reward to end a short answer with the right sum.

Usage: grpo.py [MODEL [STEPS]]
"""

import random
import re
import sys
from typing import Any

import numpy as np

import pliant
from pliant import Array

PROMPTS, GROUP, CLIP, BETA = 4, 8, 0.2, 0.02
# These sample from the model's own distribution, whatever its generation_config.json says.
SAMPLING: Any = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


def reward(sample: pliant.lm.Generation, answer: int) -> float:
    numbers = re.findall(r"\d+", sample.text or "")
    return float(sample.stop == "eos" and numbers[-1:] == [str(answer)])


def loss(logprobs: Array, mask: Array, advantage: Array, old: Array, reference: Array) -> Any:
    """TRL's default: PPO's clipped objective with a KL penalty, as a mean over sampled tokens."""
    ratio, gap = pliant.exp((logprobs - old) * mask), (reference - logprobs) * mask
    clipped = pliant.clip(ratio, 1 - CLIP, 1 + CLIP)
    gain = pliant.minimum(ratio * advantage[:, None], clipped * advantage[:, None])
    divergence = (pliant.exp(gap) - gap - 1) * ratio
    return ((BETA * divergence - gain) * mask).sum() / mask.sum()


def sample_group(model: Any, rng: random.Random) -> list[dict[str, Any]]:
    a, b = rng.randrange(10), rng.randrange(10)
    chat = model.tokenizer.render_chat([{"role": "user", "content": f"What is {a} plus {b}?"}])
    prompt, seed = model.tokenizer.encode(chat, post_process=False), rng.getrandbits(32)
    (samples,) = model.generate(
        [prompt], num_return_sequences=GROUP, max_tokens=12, logprobs=True, seed=seed, **SAMPLING
    )
    rewards = np.array([reward(sample, a + b) for sample in samples])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    return [
        {"ids": prompt + x.ids, "completion_mask": [0] * len(prompt) + [1] * len(x.ids)}
        | {"old": x.logprobs, "reward": earned, "advantage": advantage}
        for x, earned, advantage in zip(samples, rewards, advantages, strict=True)
    ]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int | str = 12) -> None:
    model, rng = pliant.lm.load(name), random.Random(0)
    model.add_adapter(rank=8)
    trainer = model.trainer(learning_rate=1e-3, batch_size=PROMPTS * GROUP)
    for _ in range(int(steps)):
        records = [record for _ in range(PROMPTS) for record in sample_group(model, rng)]
        for record, scores in zip(records, trainer.logprobs(records, reference=True), strict=True):
            record["reference"] = scores
        result = trainer.step(records, loss)
        pairs = zip(result.logprobs, (record["old"] for record in records), strict=True)
        mismatch = max(np.abs(np.subtract(new[-len(old) :], old)).max() for new, old in pairs)
        earned = np.mean([record["reward"] for record in records])
        print(f"step {result.step}: reward {earned:.2f}, mismatch {mismatch}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
