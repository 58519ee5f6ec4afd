"""KVCache, with attention whose result is the mean of the values that each query saw."""

import numpy as np
import pytest

import pliant
from pliant import KVCache


def attend(values, cache, window=None, **padding):
    positions = cache.advance(values, values.ndim - 1, **padding)
    v = values[..., None, None]
    return cache.attention(0, v * 0, v * 0, v, window=window)[..., 0, 0], positions


step = pliant.jit(attend, static="window")


def feed(cache, *rows, **options):
    return step(np.float32(rows), cache, **options)[0].tolist()


def test_any_chunks_through_a_window_with_one_program():
    for chunks in [8], [2, 6], [3, 3, 2], [1] * 8:
        cache, before = KVCache(), step.stats.compiles
        parts = np.split(np.arange(8), np.cumsum(chunks)[:-1])
        means = [mean for part in parts for mean in feed(cache, part, window=3)[0]]
        assert means == pytest.approx([0, 0.5, 1, 2, 3, 4, 5, 6]) and cache.lengths == [8]
        assert step.stats.compiles == before or chunks == [8]


def test_a_full_cache_refuses_and_stays_usable():
    cache = KVCache(capacity=4)
    feed(cache, [1, 1, 1])
    with pytest.raises(pliant.ArgumentError, match=r"4.*5|5.*4"):
        feed(cache, [9, 9])
    assert feed(cache, [5]) == [[2]]


def test_int8_rounds_each_head_and_attention_takes_such_codes():
    @pliant.jit
    def own_value(v, cache):
        cache.advance(v, 1)
        v = v.reshape(1, -1, 1, 3)
        return cache.attention(0, v, v, v)

    v = np.float32([254, -3.1, 0.9]).reshape(1, 1, 1, 3)
    assert own_value(v, KVCache(dtype="int8")).ravel().tolist() == [254, -4, 0]
    scaled = pliant.jit(lambda q, x, s: pliant.nn.attention(q, x, x, key_scales=s, value_scales=s))
    codes = np.int8([127, -2, 0]).reshape(v.shape)
    assert scaled(v, codes, np.float32([[[2]]])).ravel().tolist() == [254, -4, 0]


def test_rows_are_managed_between_calls(tmp_path):
    cache = KVCache(3)
    feed(cache.select([2, 1]), [30], [20])
    feed(cache.select([2]), [30])
    cache.reorder([2, 1, 1])
    assert cache.fork(0) == 3 and cache.lengths == [2, 1, 1, 2]
    cache.rewind(3, 1)
    cache.reset(2)
    cache.drop_row(0)
    cache.add_rows()
    cache.save(tmp_path / "cache")
    other = KVCache(0)
    other.load(tmp_path / "cache")
    assert feed(other, [2], [2], [2], [2]) == [[11], [2], [16], [2]]
    for bad in (
        lambda: cache.reset(-1),
        lambda: feed(cache, [1]),
        lambda: feed(cache.select([]), [1]),
    ):
        with pytest.raises(pliant.ArgumentError):
            bad()
    assert cache.info["tokens"] == 2


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_padded_and_ragged_rows_and_another_dtype():
    cache = KVCache(2)
    assert feed(cache, [2, np.nan], [4, 6], counts=np.array([1, 2])) == [[2, 0], [4, 5]]
    means, positions = step(np.float32([4, 6, 8]), cache, offsets=np.array([0, 2, 3]))
    assert (means.tolist(), positions.tolist()) == ([3, 4, 6], [1, 2, 2])
    assert (feed(KVCache(), [257]), feed(KVCache(dtype="bf16"), [257])) == ([[257]], [[256]])


def decode(prompt, steps, cache):
    def body(last, _):
        return attend(last + 1, cache)[0], None

    return pliant.scan(body, attend(prompt, cache)[0][:, -1:], length=steps)[0].sum()


def test_the_same_code_runs_on_each_lifetime():
    def scoped(prompt, steps):
        return decode(prompt, steps, KVCache(capacity=prompt.shape[1] + steps))

    prompt, cache = np.float32([[1, 3]]), KVCache()
    value, gradient = pliant.value_and_grad(scoped)(prompt, 2)
    assert value == pytest.approx(31 / 12) == pliant.jit(decode)(prompt, 2, cache)
    assert gradient[0].tolist() == pytest.approx([0.5, 0.5]) and cache.lengths == [4]
    assert pliant.jit(lambda x: attend(x, KVCache.uncached())[0])(prompt).tolist() == [[1, 2]]


def test_attention_of_ones_own():
    @pliant.jit
    def total(values, cache):
        cache.advance(values)
        _, seen = cache.history("layer", values[..., None, None], values[..., None, None])
        return pliant.where(cache.key_positions() >= 0, seen[:, None, :, 0, 0], 0).sum(-1)

    cache = KVCache()
    assert [total(np.float32([x]), cache).tolist() for x in ([1, 2], [4])] == [[[1, 3]], [[7]]]
    with pytest.raises(pliant.TracingError, match="as an argument"):
        pliant.jit(lambda x: cache.advance(x))(np.ones((1, 1)))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "arrange",
    [
        lambda q, cache, i, bias: (q, cache, i, bias),
        lambda q, cache, i, bias: (cache, i, bias, q),
        lambda q, cache, i, bias: ({"a": [cache, bias], "b": i}, q),
    ],
)
def test_a_cache_may_stand_anywhere_among_the_arguments(arrange):
    names = pliant.tree_leaves(arrange("q", "cache", "i", "bias"))

    @pliant.jit(strict=True)
    def f(*args):
        given = dict(zip(names, pliant.tree_leaves(args), strict=True))
        q = given["q"][:, given["i"] :]
        return attend(q, given["cache"])[0] + given["bias"].sum() + outside[0]

    cache, outside = KVCache(), np.float32([100])
    assert f(*arrange(np.float32([[9, 2, 4]]), cache, 1, np.ones(5, "f4"))).tolist() == [[107, 108]]
    assert f(*arrange(np.float32([[6]]), cache, 0, np.ones(0, "f4"))).tolist() == [[104]]
    assert cache.lengths == [3] and f._hits == 1


def test_a_second_cache_is_refused_by_name():
    with pytest.raises(pliant.ArgumentError, match=r"caches\[1\]: a call takes one KVCache"):
        pliant.jit(lambda caches: 0)([KVCache(), KVCache()])


def recurrent(x, cache):
    cache.advance(x)
    before = cache.state("sum", [2])
    cache.set_state("sum", before + x.sum(1))
    sums = before[:, None] + x.cumsum(1)
    changes = cache.causal_conv("conv", sums, np.float32([[-1, 1], [-1, 1]]))[..., None, :]
    ones = changes * 0 + 1
    return cache.linear_attention("scan", ones, ones, changes, log_decay=np.log(0.5))[..., 0, :]


def test_recurrent_layers_keep_their_states_and_rewind_to_a_snapshot():
    x = np.arange(10, dtype=np.float32).reshape(1, 5, 2)
    wanted = 2 * np.stack([sum(x[:, s] / 2 ** (t - s) for s in range(t + 1)) for t in range(5)], 1)
    whole = pliant.jit(lambda x: recurrent(x, KVCache.uncached()))(x)
    np.testing.assert_allclose(whole, wanted, rtol=1e-6)

    run, cache = pliant.jit(recurrent), KVCache()
    assert np.array_equal(run(x[:, :2], cache), whole[:, :2])
    cache.snapshot(0)
    run(-x, cache)
    with pytest.raises(pliant.ArgumentError, match="snapshot"):
        cache.rewind(0, 4)
    cache.rewind(0, cache.rewind_point(0, 4))
    assert np.array_equal(run(x[:, 2:], cache), whole[:, 2:])
    cache.drop_snapshot(0, 2)
    assert cache.rewind_point(0, 4) == 0 and run.stats.compiles == 1
    assert cache.info["recurrent_layers"] == 3 and cache.info["state_bytes"] == 4 * (2 + 2 + 4)
