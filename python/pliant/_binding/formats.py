"""The names of weight formats and of ways to compute with them, and what this CPU has for them."""

import itertools
from dataclasses import dataclass

from .c import choice, decode, last_error, lib


def compute_code(name: str) -> int:
    modes = {"auto": lib.PLI_COMPUTE_AUTO, "f32": lib.PLI_COMPUTE_F32, "bf16": lib.PLI_COMPUTE_BF16}
    return choice("compute", name, modes)


def compute_name(code: int) -> str:
    return next(name for name in ("auto", "f32", "bf16") if compute_code(name) == code)


def quantizations() -> dict[str, int]:
    """The code of each quantisation, by name."""
    names = itertools.takewhile(bool, map(lib.pli_quantization_name, itertools.count(1)))
    return {decode(name): code for code, name in enumerate(names, 1)}


@dataclass(frozen=True)
class CpuInfo:
    isa: str  # such as "avx512"
    integer_isa: str  # the instructions for quantised weights, such as "avx512-vnni"
    has_matrix_unit: bool  # on which products of bf16 are at least twice as fast as those of f32


def cpu_info() -> CpuInfo:
    """The instructions in use: this CPU's best, or those that PLIANT_ISA names."""
    isa = lib.pli_isa()
    if not isa:
        raise last_error()
    return CpuInfo(decode(isa), decode(lib.pli_integer_isa()), bool(lib.pli_has_matrix_unit()))
