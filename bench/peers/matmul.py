"""f32 products of 1 to 2048 rows, against PyTorch's BLAS and SciPy's.

A layout says which operands are transposed. "stored" is a linear layer whose weight Pliant keeps,
and so may pack; the peers have it as "nt". One Pliant program serves each layout's whole sweep.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import pliant

from .contest import PLIANT, Contest, Entrant, Entry, Measure, Settings, Target, repeat
from .models import pliant_compiles

ROWS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 127, 128, 256, 257, 512, 1023]
ROWS += [2048]
SIZES = [(576, 1536), (1001, 767)]  # the inner size, and the columns
LAYOUTS = ["stored", "nn", "nt", "tn"]
CASES = {
    f"{layout} [{m},{k}]x[{k},{n}]": (layout, m, k, n)
    for layout, (k, n), m in itertools.product(LAYOUTS, SIZES, ROWS)
}
NOISE = np.random.default_rng(0).standard_normal(100_003, np.float32)

# Takes a layout and the operands as they lie in memory, and gives the call to time.
Multiplier = Callable[[str, Any, Any], Callable[[], Any]]


def aligned(noise: Any, rows: int, columns: int) -> Any:
    """On a cache line, as PyTorch's own tensors are."""
    room = np.empty(rows * columns + 16, np.float32)
    array = room[-room.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)
    array[...] = np.resize(noise, array.shape)
    return array


def oriented(layout: str, a: Any, b: Any) -> tuple[Any, Any]:
    return a.T if layout == "tn" else a, b.T if layout in ("nt", "stored") else b


def entry(multiplier: Multiplier) -> Entry:
    def call_for(case: str) -> Callable[[], Any]:
        layout, m, k, n = CASES[case]
        a = aligned(NOISE, *((k, m) if layout == "tn" else (m, k)))
        b = aligned(NOISE[::-1], *((n, k) if layout in ("nt", "stored") else (k, n)))
        return multiplier(layout, a, b)

    def outputs() -> dict[str, Any]:
        """A weighted sum of the rows is small, and depends on every element."""
        results = ((case, np.asarray(call_for(case)())) for case in CASES)
        return {case: np.einsum("m,mn", NOISE[: len(c)], c) for case, c in results}

    return Entry(outputs, lambda case: repeat(call_for(case), 0.015))


def with_pliant() -> Entry:
    def product(layout: str, a: Any, b: Any) -> Any:
        return pliant.matmul(*oriented(layout, a, b))

    def stored_product(store: pliant.Store, a: Any) -> Any:
        return pliant.nn.linear(a, store["weight"])

    plain = pliant.jit(product, static=["layout"])
    stored = pliant.jit(stored_product, static=["store"])
    stores: dict[tuple[int, ...], pliant.Store] = {}

    def multiplier(layout: str, a: Any, b: Any) -> Callable[[], Any]:
        if layout != "stored":
            return partial(plain, layout, a, b)
        if b.shape not in stores:
            stores[b.shape] = pliant.Store({"weight": b})
        return partial(stored, stores[b.shape], a)

    return replace(entry(multiplier), compiles=pliant_compiles)


def with_pytorch() -> Entry:
    import torch

    def multiplier(layout: str, a: Any, b: Any) -> Callable[[], Any]:
        a, b = oriented(layout, torch.from_numpy(a), torch.from_numpy(b))
        return partial(torch.mm, a, b, out=torch.empty(len(a), b.shape[1]))

    blas = torch.__config__.show().partition("BLAS_INFO=")[2].partition(",")[0]
    return replace(entry(multiplier), version=f"PyTorch {torch.__version__} with {blas}")


def with_scipy() -> Entry:
    import scipy.linalg

    def multiplier(layout: str, a: Any, b: Any) -> Callable[[], Any]:
        """BLAS is column-major, so this asks for the transpose of the product, with no copy."""
        flags = {"trans_a": layout in ("nt", "stored"), "trans_b": layout == "tn"}
        left, right = oriented(layout, a, b)
        c = aligned(NOISE, len(left), right.shape[1]).T
        return lambda: scipy.linalg.blas.sgemm(1, b.T, a.T, c=c, overwrite_c=True, **flags).T

    blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    return replace(entry(multiplier), version=f"{blas['name']} {blas['version']}")


def contests(_settings: Settings) -> Iterator[Contest]:
    entrants = [
        Entrant(PLIANT, "pliant", "matmul.with_pliant"),
        Entrant("PyTorch's BLAS", "blas", "matmul.with_pytorch"),
        Entrant("SciPy's BLAS", "blas", "matmul.with_scipy"),
    ]
    measures = [
        Measure(case, "GFLOP/s", 2e-9 * m * k * n, [Target(1)], f"{layout} [m,{k}]x[{k},{n}]", m)
        for case, (layout, m, k, n) in CASES.items()
    ]
    yield Contest("matmul", entrants, measures, 1e-5)
