"""The PyTorch backend on graphs of CUDA tensors. A PyTorch without CUDA can trace those but not
make one, so here the programs take and return plain DLPack objects."""

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import pliant
from pliant._binding.graph import Graph
from pliant._binding.interop import gpu_allocator_for, wrapper_for
from pliant.torch._partition import Options, compile_graph

aten = torch.ops.aten


def test_each_result_lands_on_its_own_device(monkeypatch, to_gpu, to_host):
    def f(cache, x, scale):
        y = aten.mul.Tensor(aten.mm.default(x, x), scale)
        aten.copy_.default(cache, aten.add.Tensor(cache, y))
        return aten.neg.default(y), aten._to_copy.default(y, device=torch.device("cpu"))

    link = Graph.link
    with FakeTensorMode():
        square = [torch.empty(2, 2, device="cuda") for _ in range(2)]
        module = make_fx(f)(*square, torch.empty(()))
    before = pliant.stats()["fallback_ops"]
    with monkeypatch.context() as patch:
        patch.setattr(Graph, "link", lambda self, code, _, **named: link(self, code, **named))
        compiled = compile_graph(module, Options())
    assert pliant.stats()["fallback_ops"] == before

    x = np.array([[1, 2], [3, 4]], np.float32)
    cache = to_gpu(x)
    on_gpu, on_host = compiled.function(cache, to_gpu(x), torch.tensor(2.0))
    assert (on_gpu.on_gpu, on_host.on_gpu) == (True, False)
    np.testing.assert_array_equal(to_host(on_gpu), -2 * x @ x)
    np.testing.assert_array_equal(np.asarray(on_host), 2 * x @ x)
    np.testing.assert_array_equal(to_host(cache), x + 2 * x @ x)


def test_pytorch_allocates_the_results_that_become_its_tensors(monkeypatch):
    empty, devices = torch.empty, []

    def on_the_host(shape, dtype, device):
        devices.append(device)
        return empty(shape, dtype=dtype)

    monkeypatch.setattr(torch, "empty", on_the_host)
    tensor, address = gpu_allocator_for(wrapper_for("torch", True))((2, 3), "bf16")
    assert (tensor.shape, tensor.dtype, address) == ((2, 3), torch.bfloat16, tensor.data_ptr())
    assert devices == [torch.device("cuda", 0)]
    assert gpu_allocator_for(wrapper_for("numpy", True)) is None
