"""Caches: one compile, and updates in place."""

import ctypes
import mmap

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pliant.torch

HEADS, HEAD_SIZE, CAPACITY, WIDTH, VOCABULARY = 8, 16, 1056, 40, 500


def kv_update(ids, cache, seen, table, projection):
    n = ids.shape[1]
    positions = torch.arange(seen, seen + n)
    keys = F.linear(F.embedding(ids, table), projection)
    cache.index_copy_(2, positions, keys.view(1, n, HEADS, HEAD_SIZE).transpose(1, 2))
    return cache, seen + n, positions, max(seen - CAPACITY + 1, 0)


def new_cache(dtype=torch.float32):
    return torch.zeros(1, HEADS, CAPACITY, HEAD_SIZE, dtype=dtype)


def new_weights(dtype=torch.float32):
    table = torch.randn(VOCABULARY, WIDTH, dtype=dtype)
    return table, torch.randn(HEADS * HEAD_SIZE, WIDTH, dtype=dtype) / WIDTH


def tokens(n):
    return torch.randint(VOCABULARY, (1, n))


@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [(torch.float32, [1024] + [1] * 32), (torch.bfloat16, [1, 1, HEADS, 2, WIDTH, 1])],
)
def test_one_compile_and_no_fallback(usage, dtype, lengths):
    compiled, weights = pliant.torch.jit(kv_update), new_weights(dtype)
    cache, expected_cache, seen = new_cache(dtype), new_cache(dtype), 0
    for n in lengths:
        ids = tokens(n)
        results = compiled(ids, cache, seen, *weights)
        assert_close(results, kv_update(ids, expected_cache, seen, *weights))
        assert results[0] is cache
        assert type(results[1]) is int
        seen = results[1]
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 1, 0)
    assert usage.programs[0].info["state_copies"] == 0


def test_weights_drawn_inside(usage):
    @pliant.torch.jit
    def update(ids, cache, seen):
        return kv_update(ids, cache, seen, *new_weights())

    cache, seen = new_cache(), 0
    for n in [1000, 1, 1]:
        _, seen, _, _ = update(tokens(n), cache, seen)
    assert seen == 1002
    assert cache[:, :, :seen].std() == pytest.approx(WIDTH**-0.5, rel=0.05)
    assert cache[:, :, :seen].all()
    assert not cache[:, :, seen:].any()
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 1, 0)


def test_a_refused_call_names_the_line_and_writes_nothing(usage):
    compiled, weights, cache = pliant.torch.jit(kv_update), new_weights(), new_cache()
    with pytest.raises(ValueError, match=r"index_copy at test_kv_update\.py:\d+.*1050"):
        compiled(tokens(8), cache, 1050, *weights)
    with pytest.raises(ValueError, match=r"embedding at test_kv_update\.py:\d+.*500"):
        compiled(torch.tensor([[3, VOCABULARY]]), cache, 0, *weights)
    assert not cache.any()


def by_slice(cache, new, at):
    cache[1, :, at : at + new.shape[1]] = new


def by_index(cache, new, at):
    cache[1][:, torch.arange(at, at + new.shape[1])] = new


def by_adding(cache, new, at):
    cache[1].narrow(1, at, new.shape[1]).add_(new)


def through_a_transpose(cache, new, at):
    cache[1].transpose(0, 1).index_copy_(0, torch.arange(new.shape[1]) + at, new.transpose(0, 1))


def in_two_layers(cache, new, at):
    for layer in cache:
        layer.index_copy_(1, torch.arange(new.shape[1]) + at, new)


def before_a_fallback(cache, new, at):
    by_slice(cache, new, at)
    return new.exp().cumprod(1).sum() + cache[1, :, :16].sum()


def share_touched(memory):
    pages = (ctypes.c_ubyte * (len(memory) // mmap.PAGESIZE))()
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(memory)), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


def untouched_cache(permuted):
    """Zeros whose pages exist only once they are read or written."""
    memory = mmap.mmap(-1, 2 * 3 * 2**17 * 4 * 4)
    flat = torch.frombuffer(memory, dtype=torch.float32)
    cache = flat.view(2, -1, 3, 4).transpose(1, 2) if permuted else flat.view(2, 3, -1, 4)
    return cache.detach(), memory


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize(
    ("write", "permuted"),
    [
        (by_slice, False),
        (by_index, False),
        (by_index, True),
        (by_adding, False),
        (through_a_transpose, False),
        (in_two_layers, True),
        (before_a_fallback, False),
    ],
)
def test_a_write_touches_only_its_own_entries(usage, write, permuted):
    compiled = pliant.torch.jit(write)
    cache, memory = untouched_cache(permuted)
    expected, _ = untouched_cache(permuted)
    for at, n in [(7, 5), (10, 6), (0, 2)]:
        new = torch.randn(3, n, 4)
        assert_close(compiled(cache, new, at), write(expected, new, at))
    assert share_touched(memory) < 0.2
    assert_close(cache, expected)
    assert share_touched(memory) == 1
