"""What training loops and experiments do around an optimized model, against eager PyTorch."""

import pickle

import architectures
import peft
import pytest
import torch
import transformers
from architectures import PADDING, padded_batch
from optimize_checks import (
    assert_close,
    assert_same_gradients,
    assert_same_logits,
    assert_trains_alike,
    bert,
    counted,
    llama,
    pair,
    runs_padded,
    unlabelled,
)
from test_optimize import BATCH, REAL, interpreted, with_layer  # noqa: F401
from test_optimize_generate import PROMPTS, assert_same_tokens
from torch.utils.checkpoint import checkpoint

import pliant.torch
from pliant.torch._optimize import check
from pliant.torch._optimize.refusal import Unpackable

INPUTS = unlabelled(BATCH)


def masked_loss(result):
    return result.logits[REAL].square().mean()


# ---- Padding that the caller reads ----


def divided_in_place(result):
    return result.logits.div_(2).sum() / 100


@pytest.mark.parametrize(
    ("arguments", "loss_of"),
    [
        (INPUTS, lambda x: x.logits.square().mean()),  # whose gradient at zeros would be zero
        (INPUTS | {"logits_to_keep": 7}, lambda x: x.logits.logsumexp(-1).mean()),
        (INPUTS | {"output_hidden_states": True}, lambda x: x.hidden_states[1].mean(1).norm()),
        (BATCH, lambda x: x.loss + x.logits.square().mean()),
        (INPUTS, divided_in_place),
    ],
)
def test_a_loss_that_reads_padding(arguments, loss_of):
    ours, own = pair(llama(), strict=False)
    with runs_padded("loss depends on positions of padding"):
        for _ in range(2):
            assert_trains_alike(ours, own, arguments, loss_of)
    with torch.no_grad():
        assert_close(*(loss_of(model(**arguments)) for model in (ours, own)))


def test_padding_that_is_read_reaches_inputs_and_hooks_once():
    ours, own = pair(llama().train(), strict=False)
    x, found = torch.randn(*REAL.shape, 32, requires_grad=True), []
    with runs_padded("positions of padding"):
        for model in ours, own:
            model.gradient_checkpointing_enable({"use_reentrant": True})
            model.lm_head.weight.register_hook(lambda gradient: gradient * 3)
            model(inputs_embeds=x * 2, attention_mask=REAL).logits.square().mean().backward()
            found, x.grad = [*found, x.grad], None
    assert_close(*found)
    assert_same_gradients(ours, own)


def test_only_the_first_step_computes_padding():
    ours, own = pair(llama())
    assert_close(ours(**INPUTS).logits, own(**INPUTS).logits)
    assert_trains_alike(ours, own, INPUTS, masked_loss)
    assert_close(ours(**INPUTS).logits, own(**INPUTS).logits * REAL[..., None])


def test_a_loss_that_reads_padding_only_later_is_refused():
    ours, own = pair(llama(), strict=False)
    assert_trains_alike(ours, own, INPUTS, masked_loss)
    with pytest.raises(pliant.UnsupportedError, match="padding, whose results were zeros"):
        divided_in_place(ours(**INPUTS)).backward()
    ours.zero_grad()
    with runs_padded("loss depends on positions of padding"):
        assert_trains_alike(ours, own, INPUTS, divided_in_place)


def test_a_row_of_nothing_but_padding():
    batch = padded_batch("right", (5, 0, 3))
    assert_trains_alike(*pair(llama()), batch)
    models = {"pooler_output": bert(transformers.BertModel), "logits": distilbert_classifier()}
    for field, model in models.items():
        with runs_padded("padding"), torch.no_grad():
            assert_close(*(x(**unlabelled(batch))[field] for x in pair(model, strict=False)))


def distilbert_classifier():
    config = architectures.tiny_model("masked:distilbert").config
    return transformers.DistilBertForSequenceClassification(config).eval()


@torch.no_grad()
def test_a_head_that_reads_padding_a_little():
    """16 bits allow a large error, and here the bias is most of the result."""
    model = distilbert_classifier().bfloat16()
    model.classifier.bias += 0.5
    ours, own = pair(model, strict=False)
    with runs_padded("its head reads padding"):
        assert torch.equal(ours(**PROMPTS).logits, own(**PROMPTS).logits)


@torch.no_grad()
def test_a_loss_function_that_reads_padding_in_evaluation():
    ours, own = pair(llama(), strict=False)
    for model in ours, own:
        model.loss_function = lambda logits, **_: logits.square().mean()
    with runs_padded("its head reads padding"):
        assert_close(ours(**BATCH).loss, own(**BATCH).loss)


# ---- Differences that are too slight for a tolerance ----


@torch.no_grad()
def test_joined_sequences_that_the_model_does_not_keep_apart():
    """With a cache, transformers ignores where positions start again."""
    ours, own = pair(llama(initializer_range=0.02), strict=False)
    ids = BATCH["input_ids"][:1, :20]
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(20)[None] % 10}
    with runs_padded("position_ids start again"):
        assert ours(**batch).loss == own(**batch).loss


@pytest.mark.parametrize(
    "scale", [lambda n: n, lambda n: n**-0.5, lambda n: 1 / n, lambda n: n * 0.01]
)
@torch.no_grad()
def test_the_length_as_a_number_in_16_bits(scale):
    model = with_layer(lambda _, x: x * scale(x.shape[1]) * 1e-3).bfloat16()
    with pytest.raises(pliant.UnsupportedError, match=r"number of tokens|on the length"):
        pair(model)[0](**INPUTS)


def test_one_unlucky_sample_is_no_refusal_in_16_bits(monkeypatch):
    ours, own = pair(llama().bfloat16())
    require_close, verdicts = check.require_close, [Unpackable("rounding was magnified")]

    def fail_once(*comparison):
        if verdicts:
            raise verdicts.pop()
        require_close(*comparison)

    monkeypatch.setattr(check, "require_close", fail_once)
    assert_close(ours(**BATCH).loss, own(**BATCH).loss, 0.01)
    assert not verdicts


@torch.no_grad()
def test_attention_that_is_causal_only_where_there_is_padding():
    """sdpa gets no mask for a batch with none, and then asks the layer."""
    model = llama()
    model.model.layers[0].self_attn.is_causal = False
    ours, own = pair(model, strict=False)
    assert_same_logits(ours, own, BATCH)
    with runs_padded("differs"):
        assert_same_logits(ours, own, padded_batch("right", (6, 6)))


@torch.no_grad()
def test_an_encoder_and_a_decoder_whose_inputs_have_one_shape():
    ours, own = pair(architectures.tiny_model("masked:bart").bfloat16(), strict=False)
    batch = INPUTS | {"decoder_input_ids": BATCH["input_ids"].flip(0), "use_cache": False}
    with runs_padded("does not follow attention_mask"):
        assert torch.equal(ours(**batch).logits, own(**batch).logits)


@torch.no_grad()
def test_cross_attention_with_a_mask_of_its_own():
    model = bert(transformers.BertModel, is_decoder=True, add_cross_attention=True).bfloat16()
    other = {"encoder_hidden_states": torch.randn(*REAL.shape, 32).bfloat16()}
    batch = INPUTS | other | {"encoder_attention_mask": REAL.flip(0)}
    with runs_padded("does not follow attention_mask"):
        assert torch.equal(*(x(**batch).pooler_output for x in pair(model, strict=False)))


def test_a_mask_that_the_model_makes_from_the_ids():
    class Masking(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask=None, **others):
            mask = input_ids != PADDING if attention_mask is None else attention_mask
            return super().forward(input_ids, mask, **others)

    ours, own = pair(llama(Masking), strict=False)
    with runs_padded("differs"), torch.no_grad():
        assert_close(*(model(PROMPTS["input_ids"])[0] for model in (ours, own)))


# ---- Logits beside a loss ----


@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_that_reads_logits_after_the_step(fused):
    found = []
    for model in pair(llama()):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        for _ in range(2):
            result = model(**BATCH)
            result.loss.backward()
            optimizer.step()
            found.append(result.logits[REAL])
    assert_close(found[:2], found[2:], 1e-4)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("convert", [torch.tensor, torch.as_tensor])
def test_logits_that_are_converted(convert):
    found = [convert(model(**BATCH).logits, dtype=torch.float64) for model in pair(llama())]
    assert_close(found[0][REAL], found[1][REAL])


def update_by_hand(model):
    for parameter in model.parameters():
        parameter.data -= parameter.grad


@pytest.mark.parametrize(
    "update", [update_by_hand, lambda x: torch.optim.AdamW(x.parameters(), fused=True).step()]
)
def test_logits_that_come_too_late_are_refused(update):
    ours, _ = pair(llama())
    for _ in range(2):
        result = ours(**BATCH)
        result.loss.backward()
        update(ours)
    assert result.logits.shape[:2] == REAL.shape
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        result.logits.argmax(-1)


@torch.no_grad()
def test_a_references_logits_after_its_adapter_is_back():
    found = []
    for model in pair(llama()):
        adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
        with adapted.disable_adapter():
            result = adapted(**BATCH)
        found.append(result.logits[REAL])
    assert_close(*found)


# ---- Hooks and autograd ----


def test_hooks_see_no_trial_calls():
    found = []
    with runs_padded("hook"):
        for model in pair(llama(), strict=False):
            found.append(seen := [])
            with model.lm_head.weight.register_hook(seen.append):
                model(**BATCH).loss.backward()
            for module in model, model.lm_head:
                with module.register_forward_hook(lambda *_, seen=seen: seen.append(1)):
                    model(**BATCH)
                    model.generate(**PROMPTS, max_new_tokens=5)
    assert_close(*found)


def test_what_a_replaced_forward_closes_over_is_seen():
    found = []
    for model in pair(llama()):
        mlp, scale = model.model.layers[0].mlp, [1.0]
        mlp.forward = lambda x, forward=mlp.forward: forward(x) * scale[0]  # noqa: B023
        first = model(**BATCH).loss
        scale[0] = 3.0
        found.append((first, model(**BATCH).loss))
    assert_close(*found)


def test_a_checkpoint_around_the_model():
    ours, own = pair(llama())
    for model in ours, own:
        masked_loss(checkpoint(model, **INPUTS, use_cache=False, use_reentrant=False)).backward()
    assert_same_gradients(ours, own)


def test_a_second_derivative_is_refused():
    ours, _ = pair(llama())
    with pytest.raises(pliant.UnsupportedError, match="first derivatives"):
        torch.autograd.grad(ours(**BATCH).loss, ours.lm_head.weight, create_graph=True)


def test_an_unpickled_model_can_be_optimized_again():
    ours, own = pair(llama())
    ours, before = pliant.torch.optimize(pickle.loads(pickle.dumps(ours))), counted("traces")
    assert_same_logits(ours, own, BATCH)
    assert counted("traces") > before


# ---- Generating ----


def test_a_repetition_penalty_counts_padding():
    ours, own = pair(llama())
    real = PROMPTS["attention_mask"] == 1
    favourite = own.generate(**PROMPTS, max_new_tokens=1)[1, -1]
    prompts = PROMPTS | {"input_ids": PROMPTS["input_ids"].where(real, favourite)}
    assert_same_tokens(ours, own, prompts, repetition_penalty=5.0)


def test_a_window_that_only_the_cache_has():
    ours, own = pair(llama(sliding_window=30), strict=False)
    with runs_padded("cache keeps 30 tokens"):
        assert_same_tokens(ours, own, max_new_tokens=30)


def test_end_tokens_that_only_a_criterion_has():
    criteria = transformers.StoppingCriteriaList([transformers.EosTokenCriteria([*range(40)])])
    with runs_padded("only stopping_criteria has end tokens"):
        ours, own = pair(llama(), strict=False)
        assert_same_tokens(ours, own, eos_token_id=None, stopping_criteria=criteria)


def test_a_beam_search_that_returns_a_dict():
    settings = {"num_beams": 2, "max_new_tokens": 3, "return_dict_in_generate": True}
    with runs_padded("return_dict_in_generate"):
        results = [model.generate(**PROMPTS, **settings) for model in pair(llama(), strict=False)]
    assert torch.equal(results[0].beam_indices, results[1].beam_indices)


def test_generating_after_accelerate_has_wrapped_forward_in_autocast():
    ours, own = pair(llama())
    ours.forward = torch.autocast("cpu", torch.bfloat16)(ours.forward)
    assert_same_tokens(ours, own)
