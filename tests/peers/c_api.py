"""Pliant's C API through ctypes, on PyTorch tensors. Signatures come from the public headers."""

import ctypes
import functools
import re
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ctypes.CDLL(str(ROOT / "build" / "tests" / "libpliant_for_peers.so"))

# In the order of pli_dtype, which starts at 1.
DTYPE_NAMES = {
    torch.bool: "bool",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
DTYPES = list(DTYPE_NAMES)
BACKENDS = ["native", "interpreter", "reference"]
ALL_AXES = 2**31 - 1

VALUE, VALUE_LIST, AXIS_LIST = "pli_value *", "pli_value *const *", "int *"


def has_matrix_unit():
    LIBRARY.pli_has_matrix_unit.restype = ctypes.c_bool
    return LIBRARY.pli_has_matrix_unit()


class PliantError(Exception):
    """A refusal, with the library's message."""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class CompileOptions(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("backend", ctypes.c_int))


class AttentionOptions(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("causal", ctypes.c_bool),
        *((name, ctypes.c_void_p) for name in ("window", "scale", "mask", "bias")),
        *((name, ctypes.c_void_p) for name in ("query_offsets", "key_offsets")),
        *((name, ctypes.c_void_p) for name in ("key_lengths", "page_table")),
    )


def read_signatures():
    """Maps each function's name, less its prefix, to its result type and its parameters' types."""
    parts = "", "_base", "_store", "_tensor_file", "_nn"
    text = "".join((ROOT / f"include/pliant{part}.h").read_text() for part in parts)
    signatures = {}
    for result, name, parameters in re.findall(r"^PLI_API ([^(]+)\bpli_(\w+)\(([^)]*)", text, re.M):
        types = [
            re.sub(r"^const |\w+$", "", part.strip()).strip() for part in parameters.split(",")
        ]
        signatures[name] = (result.strip(), [kind for kind in types if kind not in ("", "...")])
    return signatures


SIGNATURES = read_signatures()


def ctype_of(kind):
    if kind in ("char *", "const char *"):
        return ctypes.c_char_p
    others = {
        "void": None,
        "bool": ctypes.c_bool,
        "double": ctypes.c_double,
        "int64_t": ctypes.c_int64,
        "size_t": ctypes.c_size_t,
    }
    return ctypes.c_void_p if kind.endswith("*") else others.get(kind, ctypes.c_int)


def call(name, *arguments):
    """Calls pli_NAME, and raises if it returns NULL or a bad status."""
    result_type, parameter_types = SIGNATURES[name]
    function = getattr(LIBRARY, f"pli_{name}")
    function.restype = ctype_of(result_type)
    function.argtypes = [ctype_of(kind) for kind in parameter_types]
    result = function(*(a.encode() if isinstance(a, str) else a for a in arguments))
    if (result_type.endswith("*") and result is None) or (result_type == "pli_status" and result):
        raise PliantError(call("last_error").decode())
    return result


def array_of(ctype, items):
    return (ctype * len(items))(*items)


def view_of(tensor):
    shape, strides = (array_of(ctypes.c_int64, x) for x in (tensor.shape, tensor.stride()))
    return Tensor(tensor.data_ptr(), DTYPES.index(tensor.dtype) + 1, tensor.dim(), shape, strides)


def take_result(result):
    tensor = torch.empty(result.shape[: result.rank], dtype=DTYPES[result.dtype - 1])
    ctypes.memmove(tensor.data_ptr(), result.data, tensor.nbytes)
    call("tensor_free", ctypes.byref(result))
    return tensor


class Value(ctypes.c_void_p):
    """A pli_value."""


class Graph:
    """`graph.NAME(...)` calls pli_NAME.

    Where C takes a value, pass a Value, a number (a literal) or a tensor (an input). Where it takes
    a count and items, pass a list. Sizes of inputs above 1 are symbolic, one symbol for each size.
    """

    def __init__(self):
        self.handle = call("graph_new")
        self.inputs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        call("graph_free", self.handle)

    def __getattr__(self, name):
        if name not in SIGNATURES:
            raise AttributeError(name)
        return functools.partial(self.apply, name)

    def apply(self, name, *arguments):
        result_type, kinds = SIGNATURES[name]
        given, converted = list(arguments), []
        for kind, following in zip(kinds, [*kinds[1:], None], strict=True):
            if kind == "pli_graph *":
                converted.append(self.handle)
            elif kind == "int" and following in (VALUE_LIST, AXIS_LIST):
                converted.append(len(given[0]))
            else:
                converted.append(self.convert(kind, given.pop(0)))
        assert not given, f"too many arguments for {name}"
        result = call(name, *converted)
        return Value(result) if result_type == VALUE else result

    def convert(self, kind, argument):
        if kind == VALUE:
            return self.value(argument)
        if kind == VALUE_LIST:
            return array_of(ctypes.c_void_p, [self.value(item) for item in argument])
        if kind == AXIS_LIST:
            return array_of(ctypes.c_int, argument)
        return DTYPES.index(argument) + 1 if kind == "pli_dtype" else argument

    def value(self, x):
        if x is None or isinstance(x, Value):
            return x
        if not isinstance(x, torch.Tensor):
            return self.int(x) if isinstance(x, int) else self.float(x)
        for tensor, value in self.inputs:
            if tensor is x:
                return value
        sizes = ", ".join("1" if size == 1 else f"n{size}" for size in x.shape)
        kind = DTYPE_NAMES[x.dtype] + (f"[{sizes}]" if sizes else "")
        self.inputs.append((x, self.input(f"input{len(self.inputs)}", kind)))
        return self.inputs[-1][1]

    def size(self, number):
        """An argument with this value that can serve as a size."""
        symbol = self.apply("size", f"input{len(self.inputs)}", -(2**31), 2**31)
        self.inputs.append((torch.tensor(number), symbol))
        return symbol

    def attention(self, q, k, v, causal=False, **values):
        values = {name: self.value(x) for name, x in values.items()}
        options = AttentionOptions(ctypes.sizeof(AttentionOptions), causal, **values)
        return self.apply("attention", q, k, v, ctypes.byref(options))

    def evaluate(self, values, backends):
        """Makes `values` the graph's outputs, and returns a list of tensors for each backend."""
        for index, value in enumerate(values):
            self.output(f"output{index}", value)
        return {backend: self.run(backend, len(values)) for backend in backends}

    def run(self, backend, output_count):
        options = CompileOptions(ctypes.sizeof(CompileOptions), BACKENDS.index(backend))
        inputs = array_of(Tensor, [view_of(tensor) for tensor, _ in self.inputs])
        outputs = (Tensor * output_count)()
        program = call("compile", self.handle, ctypes.byref(options))
        runner = call("runner_new", None)
        try:
            call("run", runner, program, len(inputs), inputs, output_count, outputs)
        finally:
            call("runner_free", runner)
            call("program_free", program)
        return [take_result(output) for output in outputs]
