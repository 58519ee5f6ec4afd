"""A random key is one u64, so that arrays of keys move like any others. Its high half is the first
of JAX's two words."""

from ..._binding.graph import Value


def joined(high: Value, low: Value) -> Value:
    ops = high.graph.ops
    return high.graph.value("or", ops.shift_left(ops.cast(high, "u64"), 32), ops.cast(low, "u64"))


def halves(x: Value) -> list[Value]:
    ops = x.graph.ops
    return [ops.cast(ops.shift_right_logical(x, 32), "u32"), ops.cast(x, "u32")]


def key_from_words(words: Value) -> Value:
    ops = words.graph.ops
    return joined(*(ops.squeeze(ops.narrow(words, -1, i, 1), -1) for i in range(2)))


def words_of_key(key: Value) -> Value:
    return key.graph.value("concat", -1, [key.graph.ops.unsqueeze(x, -1) for x in halves(key)])
