"""A decoder of your own, trained and served by the machinery of the built-in models.

Its layers are parallel: attention and the MLP read the same norm. It learns to count.
"""

import pliant
import pliant.lm
from pliant import nn

VOCABULARY, WIDTH, HEADS, LAYERS = 50, 64, 4, 2


def forward(step: pliant.lm.ModelStep, x: pliant.Array) -> pliant.Array:
    """x is [tokens, WIDTH]: the tokens of all rows, one after another."""
    x = x + step.look_up("places", (128, WIDTH), step.positions)
    for i in range(LAYERS):
        normed = nn.rms_norm(x, step.parameter(f"{i}.norm.weight", [WIDTH], "ones"))
        q, k, v = (
            step.linear(f"{i}.{name}", normed, WIDTH).reshape(-1, HEADS, WIDTH // HEADS)
            for name in "qkv"
        )
        attended = step.cache.attention(i, q, k, v).reshape(-1, WIDTH)
        inner = nn.gelu(step.linear(f"{i}.up", normed, 4 * WIDTH))
        x = x + step.linear(f"{i}.out", attended, WIDTH) + step.linear(f"{i}.down", inner, WIDTH)
    return nn.rms_norm(x, step.parameter("norm.weight", [WIDTH], "ones"))


def count(start: int, length: int) -> list[int]:
    return [(start + i) % VOCABULARY for i in range(length)]


def main() -> None:
    model = pliant.lm.define(
        forward, vocabulary=VOCABULARY, width=WIDTH, context=128, from_scratch=True
    )
    model.train([count(i, 5 + i % 23) for i in range(400)], learning_rate=3e-3, epochs=2)

    prompts = [count(7, 3), count(40, 12)]  # one continuous batch, at any lengths
    for prompt, result in zip(prompts, model.generate(prompts, max_tokens=5), strict=True):
        print(prompt, "->", list(result.ids))
        assert list(result.ids) == count(prompt[-1] + 1, 5)
    (best,) = model.generate([count(20, 4)], max_tokens=3, beams=4)
    assert list(best.ids) == [24, 25, 26]
    print(pliant.stats()["compiles"], "compiles: one to train, and one to generate")


if __name__ == "__main__":
    main()
