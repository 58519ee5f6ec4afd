"""`forward` through pliant.torch.optimize, against the same model in eager PyTorch."""

import copy
import functools
import inspect
import pickle
import types

import architectures
import pytest
import torch
import transformers
from architectures import PADDING, VOCABULARY, padded_batch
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
from transformers.models.llama import modeling_llama

import pliant.torch

BATCH = padded_batch("right")
REAL = BATCH["attention_mask"] == 1


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Most tests here build graphs of their own, and compiling those would take most of the time.
    The other files' tests compile theirs."""
    monkeypatch.setenv("PLIANT_CC", "no-compiler")


@pytest.mark.parametrize(
    "name", ["causal:gpt2", "causal:gemma2", "causal:mixtral", "causal:bart", "masked:roberta"]
)
def test_a_sample_of_the_architectures(name):
    assert architectures.outcome(name) == ("packed", [])


def test_the_sweep_finds_a_wrong_model(monkeypatch):
    def spoil(model):
        model.model.norm.variance_epsilon = 0.01
        return model

    monkeypatch.setattr(pliant.torch, "optimize", spoil)
    assert architectures.outcome("causal:llama")[0] == "wrong"


# ---- Batches ----


def test_one_trace_and_one_compile_serve_every_batch():
    ours, own = pair(llama())
    assert_trains_alike(ours, own, BATCH)
    before = counted("traces"), counted("compiles")
    for side, lengths in (
        ("left", (9, 70, 2)),
        ("right", (2,)),
        ("left", (11, 11)),
        ("left", (3, 1)),
    ):
        assert_trains_alike(ours, own, padded_batch(side, lengths))
    gaps = padded_batch("right", (30, 30))
    gaps["attention_mask"][0, 4:9], gaps["labels"][0, 4:10] = 0, -100
    assert_trains_alike(ours, own, gaps)
    assert_trains_alike(ours, own, {"input_ids": BATCH["input_ids"], "labels": BATCH["labels"]})
    assert (counted("traces"), counted("compiles")) == before


def test_padding_is_not_computed():
    ours, own = pair(llama())
    beyond = BATCH["input_ids"].where(REAL, VOCABULARY)
    for mask in {"attention_mask": REAL}, {}:  # with none, the labels say where a row ends
        assert_close(ours(beyond, labels=BATCH["labels"], **mask).loss, own(**BATCH).loss)
    with pytest.raises(IndexError, match=f"index {VOCABULARY}"):
        ours(beyond)
    with pytest.raises(IndexError, match="Target -5"):
        ours(**BATCH | {"labels": BATCH["labels"].where(~REAL, -5)})


def test_a_batch_with_no_target():
    ours, own = pair(llama())
    for model in ours, own:
        loss = model(**BATCH | {"labels": torch.full_like(BATCH["labels"], -100)}).loss
        loss.backward()
        assert loss.isnan()
    assert_same_gradients(ours, own)


def test_the_options_of_a_call():
    ours, own = pair(llama())
    assert_trains_alike(ours, own, BATCH | {"num_items_in_batch": torch.tensor(70)})
    assert_trains_alike(ours, own, BATCH, lambda result: result.loss / 3)
    with torch.no_grad():
        batch = unlabelled(padded_batch("left", (9, 4)))
        for more in {"logits_to_keep": 3}, {"logits_to_keep": 1, "return_dict": False}:
            assert_close(*(model(**batch, **more)[0] for model in (ours, own)))
        assert_close(*(model(torch.tensor([[5], [6]])).logits for model in (ours, own)))
        found, wanted = (model(**BATCH, output_hidden_states=True) for model in (ours, own))
    assert_close(found.loss, wanted.loss)
    for x, y in zip(found.hidden_states, wanted.hidden_states, strict=True):
        assert_close(x, y * REAL[..., None])


def test_sequences_that_a_collator_has_joined():
    ours, own = pair(llama())
    rows = [
        {"input_ids": row[real].tolist()}
        for row, real in zip(BATCH["input_ids"], REAL, strict=True)
    ]
    batch = transformers.DataCollatorWithFlattening()(rows) | {"use_cache": False}
    assert_trains_alike(ours, own, batch)
    assert_close(ours(**batch).loss, own(**BATCH).loss)


def test_embeddings_as_input_get_their_gradient():
    ours, own = pair(llama().requires_grad_(False))
    x = torch.randn(*REAL.shape, 32, requires_grad=True)
    batch = {"inputs_embeds": x, "attention_mask": REAL, "labels": BATCH["labels"]}
    assert_close(*(torch.autograd.grad(model(**batch).loss, x) for model in (ours, own)))


def test_a_second_backward_pass_and_a_write_before_the_first():
    ours, own = pair(llama())
    for model in ours, own:
        loss = model(**BATCH).loss
        (2 * loss).backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(ours, own)
    logits = ours(**unlabelled(BATCH)).logits
    with torch.no_grad():
        ours.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits[REAL].sum().backward()


def test_gradient_checkpointing():
    own = llama().train()
    own.gradient_checkpointing_enable()
    ours = pliant.torch.optimize(llama().train(), strict=True)
    ours.gradient_checkpointing_enable({"use_reentrant": True})
    assert_trains_alike(ours, own, BATCH)


def test_dropout_is_seeded_and_is_the_same_in_the_backward_pass():
    ours, own = pair(
        bert(transformers.BertModel, attention_probs_dropout_prob=0.2).double().train()
    )
    bias = ours.embeddings.LayerNorm.bias

    def loss(seed=0):
        torch.manual_seed(seed)
        return ours(**unlabelled(BATCH)).last_hidden_state[REAL][:, 0].sum()

    first = loss()
    assert first == loss() != loss(1)
    first.backward()
    with torch.no_grad():
        bias[3] += 1e-6
    assert_close((loss() - first) / 1e-6, bias.grad[3], 1e-3)
    with torch.no_grad():
        own.embeddings.LayerNorm.bias.copy_(bias)
        assert_close(*(model.eval()(**unlabelled(BATCH)).pooler_output for model in (ours, own)))


# ---- Results that are computed when they are read ----


def test_logits_beside_a_fused_loss():
    ours, own = pair(llama())
    for _ in range(2):  # deferred, and then not
        assert_trains_alike(ours, own, BATCH, lambda x: x.loss + x.logits[REAL].square().mean())


def test_a_gradient_of_deferred_logits_is_not_lost():
    ours, own = pair(llama())
    with pytest.raises(RuntimeError, match=r"logits\.contiguous"):
        _Reversed.apply(ours(**BATCH).logits)[REAL].sum().backward()
    ours, own = pair(own)
    assert_trains_alike(
        ours, own, BATCH, lambda x: _Reversed.apply(x.logits.contiguous())[REAL].mean()
    )


@torch.no_grad()
def test_a_loop_that_passes_the_cache_on():
    def second_logits(model):
        cache = model(BATCH["input_ids"][:1]).cache
        return model(torch.tensor([[7]]), cache=cache).logits

    ours, own = pair(llama(), strict=False)
    with runs_padded("cache"):
        assert_close(second_logits(ours), second_logits(own))


# ---- What can change after the trace ----


def double_a_weight(model, _):
    model.model.layers[1].mlp.up_proj.weight.data.mul_(2)


def replace_a_weight(model, _):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def replace_its_memory(model, _):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T


def drop_a_layer(model, _):
    model.config.num_hidden_layers = 1


def set_an_attribute(model, _):
    model.model.layers[0].self_attn.scaling = 1.0


def freeze_a_layer(model, _):
    model.model.layers[0].requires_grad_(False)


def replace_a_module(model, _):
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()


def replace_a_method(_, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x)


def replace_a_function(_, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def widen(model, _):
    model.double()


CHANGES = [double_a_weight, replace_a_weight, replace_its_memory, drop_a_layer, set_an_attribute]
CHANGES += [freeze_a_layer, replace_a_module, replace_a_method, replace_a_function, widen]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, monkeypatch):
    ours, own = pair(llama())
    assert_trains_alike(ours, own, BATCH)
    for model in ours, own:
        change(model, monkeypatch)
    assert_trains_alike(ours, own, BATCH)


FACTOR = 1.0


class Scaler:
    factor = 1.0

    def __call__(self, x):
        return x * self.factor


def in_a_closure(mlp, _):
    factor, forward = 1.0, mlp.forward
    mlp.forward = torch.enable_grad()(lambda x: forward(x) * factor)

    def change():
        nonlocal factor
        factor = 3.0

    return change


def in_a_global(mlp, monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    mlp.forward = types.MethodType(lambda self, x: type(self).forward(self, x) * FACTOR, mlp)
    return lambda: globals().update(FACTOR=3.0)


def in_a_partial(mlp, _):
    factors = [1.0]
    mlp.forward = functools.partial(lambda x, by: x * by[0], by=factors)
    return lambda: factors.insert(0, 3.0)


def in_a_callable_object(mlp, _):
    mlp.forward = Scaler()
    return lambda: setattr(mlp.forward, "factor", 3.0)


def in_its_class(mlp, _):
    return lambda: setattr(mlp.act_fn, "__class__", torch.nn.Tanh)


@pytest.mark.parametrize(
    "hide", [in_a_closure, in_a_global, in_a_partial, in_a_callable_object, in_its_class]
)
def test_a_change_of_what_a_function_reads_is_seen(hide, monkeypatch):
    ours, own = pair(llama())
    changes = [hide(model.model.layers[1].mlp, monkeypatch) for model in (ours, own)]
    assert_same_logits(ours, own, BATCH)
    for change in changes:
        change()
    assert_same_logits(ours, own, BATCH)


def test_a_wrapper_of_the_model_may_keep_state():
    (ours, _), calls = pair(llama()), []
    forward = ours.forward
    ours.forward = lambda **arguments: calls.append(1) or forward(**arguments)
    ours.register_forward_hook(lambda *_: calls.append(2))
    ours(**BATCH)
    before = counted("traces")
    ours(**BATCH)
    assert (counted("traces"), calls) == (before, [1, 2, 1, 2])


def test_going_back_to_a_state_needs_no_trace():
    ours, _ = pair(llama(attention_dropout=0.5))
    losses = [ours.train(mode)(**BATCH).loss for mode in (False, True)]
    before = counted("traces")
    assert ours.eval()(**BATCH).loss == losses[0] != ours.train()(**BATCH).loss
    assert counted("traces") == before


def test_autocast_is_seen():
    ours, own = pair(llama())
    assert_same_logits(ours, own, BATCH)
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = (model(**BATCH) for model in (ours, own))
    assert found.logits.dtype == torch.bfloat16
    assert_close(found.loss, wanted.loss, 0.01)
    (found.loss + wanted.loss).backward()
    x, y = (model.lm_head.weight.grad for model in (ours, own))
    assert (x - y).norm() < 0.05 * y.norm()


def test_a_hook_is_called():
    ours, own = pair(llama(), strict=False)
    assert_same_logits(ours, own, BATCH)
    seen = []
    with ours.model.layers[1].register_forward_hook(lambda *call: seen.append(call[2].shape)):
        for _ in range(2):
            with runs_padded("layers.1 has a hook") if not seen else torch.enable_grad():
                assert_same_logits(ours, own, BATCH)
    assert seen == [(*REAL.shape, 32)] * 2
    before = counted("fallback_ops")
    assert_same_logits(ours, own, BATCH)
    assert counted("fallback_ops") == before


def test_copies_are_their_own_and_the_folder_is_transformers(tmp_path):
    ours, own = pair(llama())
    assert_same_logits(ours, own, BATCH)
    assert inspect.signature(ours.forward) == inspect.signature(own.forward)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    ours.save_pretrained(tmp_path)
    ours.lm_head.weight.data.zero_()
    for other in *copies, transformers.AutoModelForCausalLM.from_pretrained(tmp_path):
        assert_same_logits(other, own, BATCH)


# ---- Refusals ----


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def count_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x


UNPACKABLE = {
    "depends on the number of tokens": lambda _, x: x + x.roll(1, 1),
    "flip at .* mixes tokens": lambda _, x: x + x.flip(1),
    "mean at .* mixes tokens": lambda _, x: x - 1e-6 * x.mean(1, keepdim=True),
    "cumsum at .* mixes tokens": lambda _, x: x.cumsum(1),
    "relates all pairs": lambda _, x: (x @ x.mT).softmax(-1) @ x,
    "branches on the length": lambda _, x: x * 2 if x.shape[1] + 1 > 20 else x,
    "another way for 23": lambda _, x: x * 2 if len(x[0]) > 20 else x,
    "branches on a tensor's value": lambda _, x: x * 2 if x.abs().max() > 1000 else x,
    "differs from the model's own": lambda _, x: x * (0.1 * x.shape[1]),
    "packed, loss differs": lambda _, x: x.mT.reshape(x.shape),
    "ReversedBackward's own code": lambda _, x: _Reversed.apply(x),
    "changes its own attributes": count_calls,
    "Pliant lacks lgamma": lambda _, x: x.square().add(1).lgamma(),
}


def with_layer(forward):
    model = llama()
    model.model.layers[0].mlp = type("Layer", (torch.nn.Module,), {"forward": forward})()
    return model


@pytest.mark.parametrize("why", UNPACKABLE)
def test_a_model_that_cannot_be_packed_says_so(why):
    ours, own = pair(with_layer(UNPACKABLE[why]), strict=False)
    with runs_padded(why):
        assert_trains_alike(ours, own, BATCH)
    with pytest.raises(pliant.UnsupportedError, match=why):
        pliant.torch.optimize(ours, strict=True)(**BATCH)


def test_trial_calls_leave_the_model_as_it_was():
    def forward(self, x):
        self.has_met_short_row = getattr(self, "has_met_short_row", False) or x.shape[1] < 20
        return x.flip(1) if self.has_met_short_row else x

    ours, own = pair(with_layer(forward), strict=False)
    state = torch.get_rng_state()
    with runs_padded("mixes tokens"):
        assert_trains_alike(ours, own, BATCH)
    assert torch.equal(state, torch.get_rng_state())


def test_writes_through_views():
    def forward(_, x):
        y = x * 2
        halves = y[..., :16], y[..., 16:]
        y[..., 3:20] += 1
        y.transpose(1, 2)[:, 0] = x[..., 5]
        y.permute(2, 0, 1)[7] *= 3
        return y + torch.cat(halves[::-1], -1) + (x * x).detach()

    assert_trains_alike(*pair(with_layer(forward)), BATCH)


@pytest.mark.parametrize(
    ("why", "arguments"),
    [
        ("label is predicted at a position of padding", {"labels": BATCH["input_ids"]}),
        ("attention_mask is not", {"attention_mask": REAL[:, None, None, :].expand(-1, 1, 23, -1)}),
        ("other values than 0 and 1", {"attention_mask": REAL * 2}),
        ("use_cache", {"use_cache": True}),
    ],
)
def test_a_call_that_cannot_be_packed_says_so(why, arguments):
    ours, own = pair(llama(), strict=False)
    with runs_padded(why):
        assert_trains_alike(ours, own, BATCH | arguments)


def test_bad_arguments_of_optimize():
    with pytest.raises(TypeError, match="not a Linear"):
        pliant.torch.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="int3"):
        pliant.torch.optimize(llama(), weights="int3")
    with pytest.raises(ValueError, match="compute applies"):
        pliant.torch.optimize(llama(), compute="bf16")


# ---- Other heads and losses ----


def test_a_loss_of_its_own_runs_on_the_packed_trunk():
    ours, own = pair(llama())
    for model in ours, own:
        model.loss_function = lambda logits, labels, **_: logits[labels >= 0].logsumexp(-1).mean()
    assert_trains_alike(ours, own, BATCH)


def test_classifiers():
    labels = {"labels": torch.tensor([0, 1, 1, 0])}
    for model in (
        bert(transformers.BertForSequenceClassification),
        llama(transformers.LlamaForSequenceClassification),
    ):
        ours, own = pair(model, strict=False)
        before = counted("fallback_ops")
        assert_trains_alike(ours, own, BATCH | labels)
        assert counted("fallback_ops") == before
    with runs_padded("pad_token_id"):
        other_padding = {"input_ids": BATCH["input_ids"].where(REAL, PADDING + 1)}
        assert_trains_alike(ours, own, BATCH | labels | other_padding)


def test_heads_that_read_padding_run_padded():
    ours, own = pair(bert(transformers.BertForSequenceClassification), strict=False)
    with runs_padded("pooler reads the first column"):
        assert_trains_alike(
            ours, own, padded_batch("left") | {"labels": torch.tensor([0, 1, 1, 0])}
        )
    ours, own = pair(bert(transformers.BertForQuestionAnswering), strict=False)
    spans = dict.fromkeys(("start_positions", "end_positions"), torch.zeros(4, dtype=torch.long))
    with runs_padded("start_positions"):  # its softmax is over all columns
        assert_trains_alike(ours, own, unlabelled(BATCH) | spans)
