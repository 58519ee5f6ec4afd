"""The grpo workload: one step samples groups, rewards them and updates an adapter."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pliant

from .contest import (
    PLIANT,
    Contest,
    Entrant,
    Entry,
    Measure,
    Settings,
    Target,
    Timings,
    seconds_for,
)
from .models import hub_folder, pliant_compiles

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, NEW_TOKENS, RANK, RATE = 8, 32, 8, 1e-5
QUESTIONS = [
    "A baker makes 14 loaves an hour for 6 hours, and sells 59 of them. How many are left?",
    "Which is longer, three quarters of an hour or 2,000 seconds? Explain your answer.",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
CHECKED = list(range(1000, 1064))  # the ids whose log-probabilities must agree
# PyTorch in bf16 rounds its residual stream too. Unrelated results differ by 1.4.
TOLERANCES = {"f32": 0.005, "bf16": 0.1}


def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) + sum(ids) % 7 / 7 for ids in completion_ids]


def with_pliant(folder: Path, weights: str) -> Entry:
    """With one update for each sample, every ratio is 1, and TRL's loss is a weight for each."""
    model: Any = pliant.lm.load(folder, weights=weights)
    model.add_adapter(RANK)
    trainer = model.trainer(learning_rate=RATE, batch_size=len(CHATS) * GROUP)
    sampling = {"temperature": 1, "top_k": 0, "min_tokens": NEW_TOKENS, "max_tokens": NEW_TOKENS}

    def step() -> None:
        texts = map(model.tokenizer.render_chat, CHATS)
        prompts = [model.tokenizer.encode(text, post_process=False) for text in texts]
        groups, records = model.generate(prompts, num_return_sequences=GROUP, **sampling), []
        for prompt, group in zip(prompts, groups, strict=True):
            earned = np.array(rewards([sample.ids for sample in group]))
            advantages = (earned - earned.mean()) / (earned.std(ddof=1) + 1e-4)
            for sample, advantage in zip(group, advantages, strict=True):
                mask = np.repeat([0, 1], [len(prompt), len(sample.ids)])
                records.append(
                    {"ids": prompt + sample.ids, "loss_mask": mask, "weights": advantage * mask[1:]}
                )
        assert trainer.step(records).outcome == "applied"

    def outputs() -> dict[str, Any]:
        found = {"logprobs": model.score([CHECKED])[0]}
        step()
        return found

    def timings(_measure: str) -> Timings:
        while True:
            yield seconds_for(step)

    version = "{isa}, with activations in {compute}".format(**model.info)
    return Entry(outputs, timings, pliant_compiles, version)


def with_trl(folder: Path, weights: str) -> Entry:
    """GRPOTrainer's own loop, without the recomputation that it has by default."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from . import pytorch

    model, times = pytorch.load_model(folder, weights), list[float]()
    # For the last token of each prompt, a strided view, PyTorch would copy the head for each row.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    options = trl.GRPOConfig(
        output_dir=folder.parent / "trl",
        use_cpu=True,
        bf16=weights == "bf16",
        activation_checkpointing=False,
        learning_rate=RATE,
        per_device_train_batch_size=len(CHATS) * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        max_steps=1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        model,
        rewards,
        options,
        datasets.Dataset.from_dict({"prompt": CHATS}),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        callbacks=[Clock()],
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"),
    )
    trainer.remove_callback(transformers.PrinterCallback)

    def outputs() -> dict[str, Any]:
        ids = torch.tensor([CHECKED])
        with torch.no_grad():
            logprobs = trainer.model(ids).logits[0, :-1].float().log_softmax(-1)
        trainer.train()
        return {"logprobs": logprobs.gather(1, ids[0, 1:, None])[:, 0].numpy()}

    def timings(_measure: str) -> Timings:
        while True:
            trainer.train()
            yield times[-1] - times[-2]

    return Entry(outputs, timings, version=f"{pytorch.VERSION}, TRL {trl.__version__}")


def contests(settings: Settings) -> Iterator[Contest]:
    entrants = [
        Entrant(PLIANT, "pliant", "grpo.with_pliant"),
        Entrant("TRL", "eager", "grpo.with_trl"),
    ]
    measures = [Measure("a step", "ms", targets=[Target(3)])]
    for weights, tolerance in TOLERANCES.items():
        if not settings.weights or weights in settings.weights:
            given = {"folder": hub_folder(settings.files, MODEL), "weights": weights}
            yield Contest(f"grpo, {weights}", entrants, measures, tolerance, given)
