"""Constant parameters, and products in bf16."""

import copy
import gc
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from graph_text import kernel_operands, record_graphs, states
from torch import nn
from torch.testing import assert_close

import pliant
import pliant.torch
from pliant._calls.constants import Constants


def jit(function, **options):
    return pliant.torch.jit(function, options={"backend": "interpreter", **options})


def stored_bytes():
    gc.collect()
    return pliant.stats()["constant_bytes"]


def quantised(weight, quantization):
    store = pliant.Store()
    store.quantize("w", weight, quantization)
    return torch.from_numpy(store["w"])


@pytest.fixture(autouse=True)
def packed(usage, monkeypatch, caplog):
    """The name of each tensor that is copied. None may be unpacked again, which is logged."""
    names, make_copy = [], Constants._copy

    def note_and_copy(self, array, name, *rest):
        names.append(name)
        return make_copy(self, array, name, *rest)

    monkeypatch.setattr(Constants, "_copy", note_and_copy)
    yield names
    records = caplog.get_records("call")
    assert not [x for x in records if x.name == "pliant" and x.levelno >= logging.WARNING]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(64, 32), nn.LayerNorm(32)
        self.layers = nn.Sequential(nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 32))
        self.head = nn.Linear(32, 64, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.norm(self.layers(self.table(ids))))


MATRICES = ["layers.0.weight", "layers.2.weight", "table.weight"]


def tokens(count):
    return torch.randint(64, (2, count))


# ---- Constants ----


@torch.no_grad()
def test_nothing_is_copied_unless_that_is_asked_for(packed):
    jit(Model())(tokens(3))
    assert not packed


@torch.no_grad()
def test_all_graphs_of_a_module_share_one_copy(packed, usage):
    model, before = Model(), stored_bytes()
    compiled = torch.compile(model, backend=pliant.torch.backend, options={"constant": True})
    for ids in map(tokens, [3, 5, 1, 5]):
        assert_close(compiled(ids), model(ids), rtol=1e-4, atol=1e-4)
    assert usage.traces == 3 and sorted(packed) == MATRICES
    assert stored_bytes() - before == 4 * (64 * 32 + 2 * 96 * 32)
    del model, compiled
    assert stored_bytes() == before


@torch.no_grad()
def test_modules_that_share_a_graph_have_a_copy_each(packed, usage):
    layers, x = [nn.Linear(32, 32) for _ in range(3)], torch.randn(2, 32)
    run = jit(lambda layer, x: layer(x), constant=True)
    for layer in layers * 3:
        assert_close(run(layer, x), layer(x))
    assert len(packed) == 3 and usage.compiles == 1


def step_with_fused_adam(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.Adam([layer.weight], lr=0.1, fused=True).step()


def swap_data_twice(layer):
    """The second storage is likely to get the address of the first."""
    values = layer.weight.detach().clone()
    values[40, 7] += 1
    layer.weight.data = torch.empty(0)
    layer.weight.data = values.clone()


CHANGES = {
    "one element": lambda layer: layer.weight[40, 7].add_(1),
    "through detach": lambda layer: layer.weight.detach()[40, 7].add_(1),
    "a state dict": lambda layer: layer.load_state_dict(nn.Linear(48, 64).state_dict()),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Linear(48, 64).weight),
    "new data": swap_data_twice,
    "an update through data": lambda layer: layer.weight.data.mul_(2),
    "one element through data": lambda layer: layer.weight.data[41, 9].add_(1),
    "one element through numpy": lambda layer: layer.weight.detach().numpy()[42, 3:4].fill(5),
    "an update through numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "a fused optimizer": step_with_fused_adam,
    "a jitted function": lambda layer: pliant.jit(lambda w: w.__setitem__((40, 7), 1))(
        layer.weight
    ),
}


@torch.no_grad()
def test_a_change_is_packed_again_with_no_compile(packed, usage):
    layer, x, before = nn.Linear(48, 64), torch.randn(3, 48), stored_bytes()
    compiled = jit(layer, constant=True)
    compiled(x)
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        change(layer)
        for _ in range(2):
            assert_close(compiled(x), layer(x), msg=name)
        assert len(packed) == count, name
    assert usage.compiles == 2 and stored_bytes() - before == 4 * 48 * 64


@pytest.mark.parametrize(
    ("constant", "chosen"),
    [
        (None, MATRICES),
        ("layers", MATRICES[:2]),
        (["self.layers.2.weight", "table"], MATRICES[1:]),
        (lambda name, tensor: name.startswith("layers") and len(tensor) == 96, MATRICES[:1]),
    ],
)
def test_quantised_forward_and_backward_read_one_copy(constant, chosen, packed):
    model, ids = Model(), tokens(5)
    rounded = copy.deepcopy(model)
    for name in chosen:
        rounded.get_parameter(name).data = quantised(model.get_parameter(name), "int4")
    results = jit(model, constant=constant, weights="int4", compute="f32")(ids), rounded(ids)
    for result in results:
        result.square().mean().backward()
    found, wanted = ([x.grad for x in module.parameters()] for module in (model, rounded))
    assert_close([results[0], *found], [results[1], *wanted], rtol=1e-4, atol=1e-4)
    assert sorted(packed) == chosen


@torch.no_grad()
def test_arguments_and_outside_tensors_by_name(packed):
    table, ids = torch.randn(64, 32).bfloat16(), tokens(3)
    projection = torch.randn(32, 48).bfloat16().T

    def keys(ids, projection):
        return F.linear(F.embedding(ids, table).transpose(0, 1), projection)

    compiled = jit(keys, constant=["table", "projection"], weights="int8", compute="f32")
    rows = quantised(table, "int8").bfloat16().float()[ids].transpose(0, 1)
    for _ in range(2):
        assert_close(compiled(ids, projection), (rows @ quantised(projection, "int8").T).bfloat16())
    assert sorted(packed) == ["projection", "table"]


@torch.no_grad()
def test_a_transformers_model_generates_from_quantised_layers(packed, usage):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), tokens(5)
    rounded, names = copy.deepcopy(model), []
    for name, weight in rounded.model.layers.named_parameters("model.layers"):
        if weight.dim() == 2:
            weight.copy_(quantised(weight, "int4"))
            names.append(name)
    model.forward = jit(model.forward, constant="model.layers", weights="int4", compute="f32")
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (x.generate(ids, **settings).logits for x in (model, rounded))
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    assert sorted(packed) == sorted(names) and usage.traces == 2


def test_pliant_jit_passes_gradients_through_a_quantised_constant(packed):
    def loss(x, w):
        return pliant.tanh(x @ w.T).sum()

    x, w = torch.randn(3, 64, requires_grad=True), (torch.randn(32, 64) / 8).requires_grad_()
    rounded = quantised(w, "int4").requires_grad_()
    wanted = torch.autograd.grad((x @ rounded.T).tanh().sum(), (x, rounded))
    f = pliant.jit(loss, constant="w", weights="int4", compute="f32")
    for _ in range(2):
        assert_close(torch.autograd.grad(f(x, w), (x, w)), wanted, rtol=1e-4, atol=1e-4)
    assert packed == ["w"]


@torch.no_grad()
def test_weights_alone_does_not_pass_over_a_plain_tensor(packed):
    layer, outside, x = nn.Linear(32, 32), torch.randn(32, 32), torch.randn(2, 32)
    for function, options, name in [
        (lambda x: F.linear(x, outside), {}, "outside"),
        (lambda x: layer(x) @ outside.T.float(), {}, "outside"),
        (lambda x: x @ x.T, {"constant": True}, "x"),
    ]:
        with pytest.raises(Exception, match=f"{name} has none"):
            jit(function, weights="int8", **options)(x)
    assert not packed


def test_what_cannot_be_honoured_is_refused():
    def update(w):
        w.add_(1)

    with torch.inference_mode():
        unversioned = nn.Linear(32, 32)
    for attempt, words in [
        (lambda: jit(Model(), constant="layers.7")(tokens(2)), "'layers.7'"),
        (lambda: jit(update, constant="v")(torch.ones(2, 2)), "'v'"),
        (lambda: jit(update, constant="w")(torch.ones(2, 2)), "w: is declared constant"),
        (lambda: jit(unversioned, constant=True)(torch.ones(2, 32)), "weight: .*inference mode"),
        (lambda: jit(update, constant=False, weights="int8"), "constant is False"),
        (lambda: jit(update, constant=[torch.ones(2)]), "constant is a bool"),
        (lambda: jit(update, weights="nf4"), "'nf4'"),
    ]:
        with torch.inference_mode(), pytest.raises(Exception, match=words):
            attempt()


# ---- bf16 ----


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 96), nn.Linear(32, 32, bias=False)

    def forward(self, x):
        q, k, v = self.first(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        scores = torch.bmm(y, y.mT).float().softmax(-1).to(x.dtype)
        return self.last(torch.baddbmm(y, scores, y))


@pytest.mark.parametrize("mode", ["bf16", "autocast", "autocast with constants"])
def test_bf16_operands_reach_the_kernels_unwidened(mode, monkeypatch, packed, usage):
    texts, dtype = record_graphs(monkeypatch), torch.bfloat16 if mode == "bf16" else torch.float32
    model, x = Products().to(dtype), torch.randn(2, 5, 32, dtype=dtype, requires_grad=True)
    results = []
    for function in jit(model, constant="constants" in mode), model:
        with torch.autocast("cpu", torch.bfloat16, enabled=mode != "bf16"):
            y = function(x)
        results.append([y, *torch.autograd.grad(y.float().sum(), [x, *model.parameters()])])
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == wanted.dtype and (found - wanted).norm() < 0.01 * wanted.norm()

    forward, backward = map(kernel_operands, texts)
    assert sorted(op for op, *_ in forward) == ["attention", *["matmul"] * 4]
    assert sorted(op for op, *_ in backward) == ["attention_backward", *["matmul"] * 8]
    assert {dtype for _, *dtypes in forward + backward for dtype in dtypes} == {"bf16"}
    assert usage.fallback_ops == 0
    if "constants" in mode:
        stored = {"constant/first.weight": "bf16", "constant/last.weight": "bf16"}
        assert [states(text) for text in texts] == [stored] * 2 and len(packed) == 2


@pytest.mark.parametrize("constant", [False, True])
def test_autocast_rounds_as_pytorch_does(constant):
    """Sums of these are exact in f32, so only the rounding to bf16 can differ."""
    layer, x = nn.Linear(64, 32), torch.randint(-30, 30, (9, 64)) * 1.001
    with torch.no_grad():
        layer.weight.copy_(torch.randint(-30, 30, (32, 64)) * 1.001)
        layer.bias.copy_(torch.randint(-200, 200, (32,)) * 1.001)
        with torch.autocast("cpu", torch.bfloat16):
            found = jit(layer, constant=constant)(x)
        x, weight, bias = (t.bfloat16().float() for t in (x, layer.weight, layer.bias))
    product = x @ weight.T
    assert torch.equal(found, (product + bias).bfloat16())
    assert torch.equal(found, F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()))
    assert not torch.equal(found, product.bfloat16() + bias.bfloat16())
