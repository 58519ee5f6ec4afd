"""DPO: a chat model learns from pairs of answers to prefer the excited one.

Usage: dpo.py [MODEL [EPOCHS]]
"""

import sys
from typing import Any

import pliant
from pliant import Array

BETA, PAIRS_IN_A_STEP = 0.1, 4
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
CAPITALS |= {"Italy": "Rome", "Norway": "Oslo", "Kenya": "Nairobi", "Cuba": "Havana"}


def loss(logprobs: Array, mask: Array, reference: Array) -> Any:
    """Records come in pairs: the chosen answer, and then the rejected one."""
    rewards = (BETA * ((logprobs - reference) * mask).sum(1)).reshape(-1, 2)
    return pliant.logaddexp(0.0, rewards[:, 1] - rewards[:, 0]).mean()


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def pair(country: str, capital: str) -> list[dict[str, Any]]:
    answers = [f"The capital of {country} is {capital}{end}" for end in "!."]
    return [
        {"prompt": question(country), "completion": [{"role": "assistant", "content": answer}]}
        for answer in answers
    ]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", epochs: int | str = 2) -> None:
    model = pliant.lm.load(name)
    model.add_adapter(rank=8)
    trainer = model.trainer(learning_rate=5e-4)

    def ask() -> None:
        (answer,) = model.generate([{"messages": question("Spain")}], max_tokens=12, temperature=0)
        print(f"Spain: {answer.text!r}")

    # The reference is the model with its adapter off, so no second copy of it is loaded.
    records = [record for fact in CAPITALS.items() for record in pair(*fact)]
    for record, scores in zip(records, trainer.logprobs(records, reference=True), strict=True):
        record["reference"] = scores

    ask()
    for _ in range(int(epochs)):
        for start in range(0, len(records), 2 * PAIRS_IN_A_STEP):
            result = trainer.step(records[start : start + 2 * PAIRS_IN_A_STEP], loss)
            print(f"step {result.step}: loss {result.loss:.4f}", flush=True)
    ask()


if __name__ == "__main__":
    main(*sys.argv[1:])
