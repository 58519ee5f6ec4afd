"""An optimized model in Trainer, TRL, peft and sentence-transformers, against the plain model."""

import datasets
import peft
import pytest
import sentence_transformers
import torch
import transformers
import trl
from architectures import padded_batch
from optimize_checks import (
    assert_close,
    assert_same_logits,
    assert_trains_alike,
    bert,
    counted,
    llama,
    pair,
    unlabelled,
)
from test_optimize_generate import assert_same_tokens, word_tokenizer

import pliant.torch

BATCH = padded_batch("right", (23, 4, 17, 2, 9, 30, 5, 12))
ROWS = [
    row[real == 1].tolist()
    for row, real in zip(BATCH["input_ids"], BATCH["attention_mask"], strict=True)
]
TEXTS = [" ".join(f"w{i}" for i in row) for row in ROWS]
LORA = {
    "r": 4,
    "target_modules": "all-linear",
    "init_lora_weights": False,
    "task_type": "CAUSAL_LM",
}
RUN = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
RUN |= {"optim": "sgd", "learning_rate": 0.3, "logging_steps": 1, "use_cpu": True}
RUN |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def assert_runs_alike(ours, own, trainer_of):
    logs = []
    for model in ours, own:
        trainer = trainer_of(model)
        trainer.train()
        trainer.evaluate()
        names = ("loss", "grad_norm", "eval_loss", "mean_token_accuracy", "eval_greatest")
        logs.append([x[name] for x in trainer.state.log_history for name in names if name in x])
    assert len(logs[0]) > 6 and logs[0] == pytest.approx(logs[1], rel=1e-3)
    for x, y in zip(ours.parameters(), own.parameters(), strict=True):
        assert_close(x, y, 1e-4)


def test_trainer(tmp_path):
    rows = [{"input_ids": row} for row in ROWS]

    def greatest(found):
        return {"greatest": found.predictions[found.label_ids >= 0].max()}

    def trainer_of(model):
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **RUN),
            transformers.DataCollatorForLanguageModeling(word_tokenizer(), mlm=False),
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=greatest,
        )

    assert_runs_alike(*pair(llama()), trainer_of)


@pytest.mark.parametrize(("adapts", "packs"), [(False, False), (True, False), (False, True)])
def test_sft_trainer(tmp_path, adapts, packs):
    data = datasets.Dataset.from_dict({"text": TEXTS})

    def trainer_of(model):
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, bf16=False, packing=packs, max_length=32, **RUN),
            train_dataset=data,
            eval_dataset=data,
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(**LORA) if adapts else None,
        )

    assert_runs_alike(*pair(llama()), trainer_of)


def test_dpo_trainer(tmp_path, monkeypatch):
    """Each step turns the adapter and checkpointing off and on, and none may trace again."""
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    answers = [f" {text}" for text in TEXTS]
    columns = {"prompt": TEXTS, "chosen": answers[::-1], "rejected": answers}
    data, traces = datasets.Dataset.from_dict(columns), []

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            traces.append(counted("traces"))

    def trainer_of(model):
        torch.manual_seed(0)
        return trl.DPOTrainer(
            model,
            args=trl.DPOConfig(tmp_path, bf16=False, **RUN),
            train_dataset=data,
            eval_dataset=data,
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(**LORA),
            callbacks=[Counter()],
        )

    assert_runs_alike(*pair(llama()), trainer_of)
    assert traces[0] == traces[2]


def test_peft():
    ours, own = pair(llama())
    assert_trains_alike(ours, own, BATCH)
    adapted = []
    for model in ours, own:
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(**LORA)).eval())
    ours, own = adapted
    assert_trains_alike(ours, own, BATCH)
    assert_same_tokens(ours, own)
    with ours.disable_adapter(), own.disable_adapter():
        assert_same_logits(ours, own, BATCH)
    assert_same_tokens(ours, own)
    before = counted("traces")
    assert_same_tokens(ours, own)
    assert counted("traces") == before
    assert_same_tokens(ours.merge_and_unload(), own.merge_and_unload())


def test_sentence_transformers(tmp_path):
    bert(transformers.BertModel).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    ours, own = (
        sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu") for _ in range(2)
    )
    assert pliant.torch.optimize(ours, strict=True) is ours
    before = counted("compiles")
    assert_close(*(model.encode(TEXTS, batch_size=3) for model in (ours, own)))
    assert counted("compiles") == before + 1
    for model in ours, own:
        model(dict(unlabelled(BATCH)))["sentence_embedding"].square().sum().backward()
    assert_close(*(next(model.parameters()).grad for model in (ours, own)), 1e-3)
