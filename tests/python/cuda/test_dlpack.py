"""The CUDA device from Python, with the host's arrays and with arrays that stay on the GPU."""

import ctypes

import numpy as np
import pytest

import pliant
from pliant._binding.interop import NUMPY_DTYPES

X = np.arange(6, dtype=np.float32).reshape(2, 3)
CUDA, LEGACY_STREAM = 2, 1


class Foreign:
    """Another library's array, which notes the streams that it must get ready for."""

    def __init__(self, buffer):
        self.buffer, self.streams = buffer, []

    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.buffer.__dlpack__(max_version=max_version)


def address_of(buffer):
    """The first field of a DLPack tensor."""
    capsule = buffer.__dlpack__()
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value or 0


def test_host_arrays_go_over_and_come_back():
    f = pliant.jit(lambda x, y: x @ y.T + 1, device="cuda")
    for rows in (2, 0, 1):
        np.testing.assert_array_equal(f(X[:rows], X), X[:rows] @ X.T + 1)
    assert f.stats.compiles == 1
    with pytest.raises(pliant.ArgumentError, match="device: expected one of cpu, cuda"):
        pliant.jit(lambda x: -x, device="gpu")(X)


def test_results_stay_where_the_arguments_were(to_gpu, to_host):
    f = pliant.jit(lambda x, y: (x * y, x.shape[0] + 1))
    x = Foreign(to_gpu(X))
    for _ in range(2):
        product, count = f(x, X)
        assert product.__dlpack_device__() == (CUDA, 0)
        assert count == 3
        np.testing.assert_array_equal(to_host(product), X * X)
    assert set(x.streams) == {LEGACY_STREAM}
    with pytest.raises(BufferError, match="on the GPU"):
        memoryview(product)


def test_one_type_of_array_may_be_on_either_device(to_gpu):
    f = pliant.jit(lambda x: -x)
    with pytest.warns(pliant.RecompileWarning, match="another device"):
        places = [f(Foreign(x)).__dlpack_device__()[0] for x in (X, to_gpu(X), X, to_gpu(X))]
    assert places == [1, CUDA, 1, CUDA]
    assert f.stats.compiles == 2


def test_an_update_is_in_place_and_a_refusal_changes_nothing(to_gpu, to_host):
    @pliant.jit
    def write(cache, rows, new):
        cache[rows] = new

    cache = to_gpu(X)
    write(cache, to_gpu([1]), X[:1])
    with pytest.raises((pliant.ArgumentError, IndexError), match="outside"):
        write(cache, to_gpu([7]), X[1:])
    np.testing.assert_array_equal(to_host(cache), X[[0, 0]])


def test_what_reads_the_hosts_memory_refuses_the_gpus(to_gpu):
    with pytest.raises(TypeError, match="on the GPU"):
        pliant.Store()["w"] = to_gpu(X)
    with pytest.raises(pliant.ArgumentError, match="the device is cpu"):
        pliant.jit(lambda x: -x, device="cpu")(to_gpu(X))


def test_training_follows_the_cpu():
    def loss(parameters, x):
        return ((x @ parameters["w"] - 1) ** 2).sum()

    losses = []
    for device in ("cpu", "cuda"):
        state = pliant.TrainState({"w": X.T / 10}, cache=pliant.StepCache(device=device))
        losses.append([state.step(loss, x=X).loss for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_results_lie_in_arrays_of_the_callers_library(monkeypatch, to_gpu, to_host):
    made = []

    def allocate(shape, dtype):
        if shape == (1, 3):
            raise MemoryError("the library's own error")
        made.append(to_gpu(np.full(shape, 9, NUMPY_DTYPES[dtype])))
        return made[-1], address_of(made[-1])

    @pliant.jit
    def f(total, x):
        total += 1
        return x * 2, x.shape[0], x > 2

    totals, inputs = to_gpu(X), [to_gpu(X[:rows]) for rows in (2, 0, 1)]
    with monkeypatch.context() as patch:
        patch.setattr("pliant._binding.graph.gpu_allocator_for", lambda wrap: wrap and allocate)
        doubled, rows, flags = f(totals, inputs[0])
    assert (doubled, rows, flags) == (made[0], 2, made[1])
    np.testing.assert_array_equal(to_host(doubled), X * 2)
    np.testing.assert_array_equal(to_host(flags), X > 2)
    assert f(totals, inputs[1])[0].shape == (0, 3)
    with pytest.raises(MemoryError, match="the library's own error"):
        f(totals, inputs[2])
    np.testing.assert_array_equal(to_host(totals), X + 2)
