"""The recurrent ops, convolution, pooling and attention's options, against NumPy."""

import numpy as np
import pytest

import pliant
from pliant import nn

pytestmark = pytest.mark.usefixtures("interpreted")

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def test_attention_with_a_soft_cap_a_window_on_both_sides_and_a_position_bias():
    @pliant.jit
    def attend(q, k, v, table):
        return nn.attention(q, k, v, scale=1, soft_cap=1.5, window=4, position_bias=table)

    q, k, v, table = normal(7, 2, 3), normal(7, 2, 3), normal(7, 2, 5), normal(2, 5)
    after = np.arange(7) - np.arange(7)[:, None]
    scores = 1.5 * np.tanh(np.einsum("qhd,khd->hqk", q, k) / 1.5) + table[:, after.clip(-2, 2) + 2]
    weights = np.exp(scores) * (abs(after) < 4)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(attend(q, k, v, table), expected, atol=1e-5)


def test_a_convolution_continues_from_its_history_with_one_compile():
    convolve = pliant.jit(lambda x, taps, h: nn.causal_conv(x, taps, history=h), strict=True)
    x, taps, history, parts = normal(9, 1), normal(1, 4), np.zeros((1, 3, 1), "f4"), []
    for chunk in np.split(x, [1, 1, 3]):
        y, history = convolve(chunk, taps, history)
        parts.append(y)
    expected = np.convolve(x[:, 0], taps[0, ::-1])[:9]
    np.testing.assert_allclose(np.concatenate(parts)[:, 0], expected, atol=1e-5)
    np.testing.assert_array_equal(history[0], x[-3:])


def test_linear_attention_with_a_decay_for_each_head_is_retention():
    retain = pliant.jit(lambda q, k, v, rate: nn.linear_attention(q, k, v, log_decay=rate))
    q, k, v, rate = normal(6, 2, 3), normal(6, 2, 3), normal(6, 2, 4), np.float32([-0.1, -0.7])
    age = np.arange(6)[:, None] - np.arange(6)
    kept = np.exp(rate[:, None, None] * age) * (age >= 0)
    y, states = retain(q, k, v, rate)
    np.testing.assert_allclose(y, np.einsum("qhd,khd,hqk,khe->qhe", q, k, kept, v), atol=1e-5)
    np.testing.assert_allclose(
        states[0], np.einsum("khd,hk,khe->hde", k, kept[:, -1], v), atol=1e-5
    )


def test_the_delta_rule_replaces_a_value_in_its_slot_of_a_pool():
    @pliant.jit
    def remember(pool, key, value, read, write):
        y, pool[...] = nn.linear_attention(
            key, key, value, beta=1, states=pool, read_slots=read, write_slots=write
        )
        return y

    pool, key = np.ones((3, 1, 2, 1), "f4"), np.float32([[[0, 1]]])
    assert remember(pool, key, np.float32([[[5]]]), np.array([0]), np.array([2])).item() == 5
    remember(pool, key, np.float32([[[7]]]), np.array([-1]), np.array([1]))
    assert pool[:, 0, :, 0].tolist() == [[1, 1], [0, 7], [1, 5]]
    with pytest.raises(pliant.ArgumentError, match="slot 3"):
        remember(pool, key, key[..., :1], np.array([0]), np.array([3]))


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_each_kind_of_padding_at_every_length_with_one_compile(stride):
    kinds = ["valid", "same", "causal", 1, [(2, -1)]]

    @pliant.jit(strict=True)
    def convolve(x, kernel):
        return [nn.conv(x, kernel, stride=stride, padding=kind) for kind in kinds]

    kernel = normal(4, 1, 1)
    for n in 7, 0, 1, 2, 6, 8:
        x, total = normal(1, n, 1), max((-(-n // stride) - 1) * stride + 4 - n, 0)
        margins = [(0, 0), (total // 2, total - total // 2), (3, 0), (1, 1), (2, -1)]
        for y, (before, after) in zip(convolve(x, kernel), margins, strict=True):
            padded = np.pad(x.ravel(), (before, 9))
            starts = range(0, before + n + after - 3, stride)
            expected = [padded[i : i + 4] @ kernel.ravel() for i in starts]
            np.testing.assert_allclose(y.ravel(), expected, atol=1e-5)


def test_a_transposed_convolution_adds_the_kernel_at_each_stride():
    x, kernel, expected = normal(2, 5, 3), normal(4, 3, 6), np.zeros((2, 16, 6))
    for i, j in np.ndindex(5, 4):
        expected[:, 3 * i + j] += x[:, i] @ kernel[j]
    y = pliant.jit(lambda x, k: nn.conv_transpose(x, k, stride=3, padding=[(1, 2)]))(x, kernel)
    np.testing.assert_allclose(y, expected[:, 1:-2], atol=1e-5)


def test_pools_leave_out_their_padding():
    x = -np.arange(1, 10, dtype="f4").reshape(1, 3, 3, 1)
    pools = pliant.jit(
        lambda x: [pool(x, 2, padding="same") for pool in (nn.max_pool, nn.avg_pool)]
    )
    greatest, mean = pools(x)
    assert greatest[0, ..., 0].tolist() == [[-1, -3], [-7, -9]]
    assert mean[0, ..., 0].tolist() == [[-3, -4.5], [-7.5, -9]]


def test_bad_window_options_are_refused_by_name():
    x, kernel = normal(1, 5, 2), normal(3, 2, 2)
    with pytest.raises(ValueError, match="stride has 2 entries, for 1 spatial axes"):
        pliant.jit(lambda x, k: nn.conv(x, k, stride=(1, 2)))(x, kernel)
    with pytest.raises(ValueError, match="not 'full'"):
        pliant.jit(lambda x, k: nn.conv(x, k, padding="full"))(x, kernel)
    with pytest.raises(ValueError, match="is numbers, not 'same'"):
        pliant.jit(lambda x, k: nn.conv_transpose(x, k, padding="same"))(x, kernel)


def test_recurrent_layers_stop_at_each_rows_length():
    @pliant.jit
    def layers(x, weight, lengths):
        lstm = nn.lstm(x, weight, lengths=lengths)
        return lstm[0], nn.gru(x[..., :6], weight[:, :6], weight[:, :6, 0], lengths=lengths)[0]

    x, weight = normal(2, 5, 2, 8), normal(2, 8, 2)
    alone = layers(x[1:, :3].copy(), weight, np.array([3]))
    for together, own in zip(layers(x, weight, np.array([5, 3])), alone, strict=True):
        assert together[1, :3].tobytes() == own[0].tobytes() and own.all()
        assert not together[1, 3:].any()
    gates = 1 / (1 + np.exp(-x[1, 0, 0]))
    first = gates[6:] * np.tanh(gates[:2] * np.tanh(x[1, 0, 0, 4:6]))
    np.testing.assert_allclose(alone[0][0, 0, :2], first, atol=1e-6)
    with pytest.raises(pliant.ArgumentError, match="length 6"):
        layers(x, weight, np.array([6, 3]))
