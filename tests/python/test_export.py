"""An exported function, loaded and run through the C API."""

import numpy as np
import pytest

import pliant
from pliant._c import check, encode, ffi, lib, own
from pliant._native import Buffer
from pliant._store import adopted, tensor_of


def run_export(path, state, *inputs):
    program = own(lib.pli_program_load(encode(str(path))), lib.pli_program_free)
    store = own(lib.pli_store_new(), lib.pli_store_free)
    runner = own(lib.pli_runner_new(ffi.NULL), lib.pli_runner_free)
    check(lib.pli_runner_attach(runner, store))
    lent = {name: Buffer(array, name) for name, array in state.items()}
    for name, buffer in lent.items():
        check(lib.pli_store_borrow(store, encode(name), tensor_of(buffer)))
    buffers, result = [Buffer(np.asarray(x), "input") for x in inputs], ffi.new("pli_tensor *")
    tensors = [tensor_of(buffer)[0] for buffer in buffers]
    check(lib.pli_run(runner, program, len(tensors), tensors, 1, result))
    return adopted(result)


def test_it_runs_at_other_sizes_and_keeps_its_guards(tmp_path):
    weight, store = np.float32([[1, 2], [3, 4], [5, 6]]), pliant.Store({"bias": np.ones(3, "f4")})

    @pliant.jit
    def f(x, total, k):
        total += x.sum()
        return (x @ weight.T + store["bias"]) * (k if k > 0 else 0)

    total = np.zeros(1, "f4")
    f.export(tmp_path / "f.so", (np.ones((1, 2), "f4"), total), {"k": 1})
    assert (tmp_path / "f.h").exists() and total == 0
    state = dict(pliant.Store.load(tmp_path / "f.safetensors"), total=total)
    x = np.float32([[1, 0], [0, 1]])
    assert run_export(tmp_path / "f.so", state, x, 2).tolist() == [[4, 8, 12], [6, 10, 14]]
    with pytest.raises(pliant.ArgumentError, match="guard"):
        run_export(tmp_path / "f.so", state, x, -1)
    assert total == 2
