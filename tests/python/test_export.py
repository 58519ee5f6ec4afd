"""An exported function, loaded and run through the C API."""

import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import pliant
from pliant._binding.c import check, encode, ffi, lib, own
from pliant._calls.store import adopted, tensor_of
from pliant._native import Buffer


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
    (tmp_path / "f.safetensors").write_text("the user's own")
    f.export(tmp_path / "f.so", (np.ones((1, 2), "f4"), total), {"k": 1})
    assert (tmp_path / "f.h").exists() and total == 0
    assert (tmp_path / "f.safetensors").read_text() == "the user's own"
    state = dict(pliant.Store.load(tmp_path / "f.state.safetensors"), total=total)
    x = np.float32([[1, 0], [0, 1]])
    assert run_export(tmp_path / "f.so", state, x, 2).tolist() == [[4, 8, 12], [6, 10, 14]]
    with pytest.raises(pliant.ArgumentError, match="guard"):
        run_export(tmp_path / "f.so", state, x, -1)
    assert total == 2


def test_a_training_step_goes_on_outside_python(tmp_path):
    scale = np.float32([1, 2])

    def loss(params, x, shift):
        return (((x * scale) @ params["w"] - shift) ** 2).sum(), len(x)

    state = pliant.TrainState({"w": np.ones(2, "f4")}, pliant.optim.AdamW(0.1))
    state.step(loss, np.ones((2, 2), "f4"), 0.5)
    state.export(tmp_path / "step.so", loss, np.ones((1, 2), "f4"), 0.5)
    command = [pathlib.Path(sys.executable).parent / "pliant", "run", "step.so", "--json"]
    command += ["step.state.safetensors", "--save-state", "step.state.safetensors"]
    for x, shift in ([[1, 2], [3, 4], [5, 6]], 2.0), ([[7, 8]], -1.0):
        words = [*command, f"x={x}", f"shift={shift}"]
        lines = subprocess.check_output(words, cwd=tmp_path, env={"PATH": "/nowhere"}).splitlines()
        outputs = {line["name"]: line["values"] for line in map(json.loads, lines[:-1])}
        assert outputs["pliant/loss"] == state.step(loss, np.float32(x), shift).loss
    assert (pliant.Store.load(tmp_path / "step.state.safetensors")["w"] == state.params["w"]).all()
