"""Small random PyTorch programs as source text, and calls of them at sizes that include 0 and 1."""

import random
import re

import torch

# a and b are tensors, d an axis, i an int, and s and t slices.
VIEWS = """
    {a}[{s}] | {a}[..., {s}] | {a}[{s}, {t}] | {a}[{i}] | {a}[..., {i}] | {a}[{i}, {s}] | {a}[None]
    {a}.transpose(0, -1) | {a}.unsqueeze(-1) | {a}.squeeze() | {a}.squeeze({d}) | {a}.view(-1)
    {a}.narrow({d}, {i}, 1) | {a}.diagonal() | {a}.chunk(2, {d})[-1] | {a}.split(2, {d})[0]
    {a}.unfold({d}, 2, 1) * 1 | {a}[None].expand(len({b}), *{a}.shape) * 1 | {a}.detach()
"""
VIEWS_OR_COPIES = """
    {a}.reshape(-1) | {a}.flatten() | {a}.transpose(0, -1).contiguous() | {a}.contiguous()
    {a}.reshape(len({a}), -1) | {a}.transpose(0, -1).reshape(-1) | {a}.reshape({a}.shape[::-1])
"""
VALUES = """
    {a} * 2 | {a} + {i} | {a} + {b} | {a} - {b}.sum() | {a}.clone() | {a}.roll({i}) | {a}.flip({d})
    {a}.roll({i}, {d}) | torch.cat([{a}, {b}], {d}) | torch.cat([{a}, {a}[{s}]]) | {a}.cumsum({d})
    torch.stack([{a}, {a} + 1], {d}) | {a}.repeat(2, 1, 1) | {a}.tril({i}) | {a} @ {b}
    {a} @ {a}.transpose(0, -1) | torch.where({a} > 3, {a}, {b}) | F.pad({a}, (1, {i}))
    torch.arange(len({a})) * 1.0 | {a}.new_ones({a}.numel() // 2) | {a}[torch.arange(len({b})) // 2]
    {a}[..., None] * {b}.sum({d}) | {a}.expand_as({b}) + 1 | ({a}.long() % len({b})).float()
"""
REDUCTIONS = """
    {a}.sum() | {a}.sum({d}) | {a}.mean() | {a}.mean({d}, keepdim=True) | {a}.max() | {a}.amin({d})
    {a}.argmax({d}) * 1.0 | {a}.max({d}).values | {a}.softmax({d}) | {a}.logsumexp({d}) | {a}.var()
    {a}.norm() | ({a} > 2).any({d}) * 1.0 | ({a} > 2).all() * 1.0 | {a}.log_softmax({d})
"""
BRANCHES = """
    {a}.mean() if {a}.numel() else {a}.sum() | {a} + 1 if {a}.shape[{d}] > 1 else {a} - 1
    {a} if len({a}) == len({b}) else {b} | {a}[0] if len({a}) > 0 else {b}
    {a} * {a}.dim() | {a} * 2 if {a}.shape[{d}] == 1 else {a} | {a} if {i} < len({a}) else -{a}
"""
WRITES = """
    {a}[{s}] = {i} | {a}[..., {s}] += 1 | {a}[{i}] = 7 | {a}[{i}, {s}] = 0 | {a}.mul_(2)
    {a}.add_({b}.sum()) | {a}[{s}] = {a}[{s}].flip(0) | {a}.copy_({b} * 3) | {a}[{s}].zero_()
    {a}[{a} > 4] = -1 | {a}.index_fill_({d}, torch.arange(len({b}) // 2), 5) | {a}.clamp_(max={i})
"""
SIZES = """
    {a}.shape[{d}] | {a}.numel() | len({a}[{s}]) | {a}.dim() | max(len({a}) - 1, 0)
    min(len({a}), 1) | len({a}) > 0 | tuple({a}.shape) | (len({a}) - 1) // 2
"""
KINDS = [VIEWS] * 4 + [WRITES] * 3 + [VALUES] * 2 + [VIEWS_OR_COPIES, REDUCTIONS, BRANCHES, SIZES]

LAYOUTS = {
    "plain": lambda n, m: numbers(n, m),
    "offset": lambda n, m: numbers(n + 2, m)[2:],
    "transposed": lambda n, m: numbers(m, n).T,
    "gaps": lambda n, m: numbers(n, m + 3)[:, 1 : m + 1],
}


def numbers(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 31 - 9.0).reshape(shape).clone()


class Program:
    """`function(x, y, k)` takes a matrix, a vector and an int."""

    def __init__(self, seed, statements=6):
        self._random = random.Random(seed)
        self._layout = self._random.choice(["plain", *LAYOUTS])
        self.may_copy, self.trains = False, seed % 4 == 3
        self._lines, self._tensors, self._results = [], ["x", "y"], []
        while len(self._lines) < statements:
            self._try_a_statement()
        self.returns_all = self._random.random() < 0.7
        kept = self._results if self.returns_all else self._results[-2:]
        body = [*self._lines, f"return [{', '.join(kept)}]"]
        self.source = "\n    ".join(["def function(x, y, k):", *body])
        names = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, names)
        self.function = names["function"]

    def arguments(self, n, m, length, k):
        """The vector is a copy of `weight`, which with `trains` gets a gradient."""
        self.weight = numbers(length).requires_grad_(self.trains)
        return LAYOUTS[self._layout](n, m), self.weight.clone(), k

    def calls(self, count):
        """The numbers for `arguments`, in any order: one usual call, one with a 0, one with a 1."""
        choose = self._random.choice
        calls = [[choose([0, 1, 1, 2, 2, 3, 4, 4, 7]) for _ in range(3)] for _ in range(count)]
        for call in calls[:3]:
            call[:] = choose([3, 4, 5]), *[choose([2, 4])] * 2
        calls[0][choose([0, 0, 1, 2])] = 0
        calls[1][choose([0, 0, 1, 2])] = 1
        self._random.shuffle(calls)
        return [(*call, choose([-6, -2, -1, 0, 1, 1, 2, 2, 9])) for call in calls]

    def _int(self):
        a = self._random.choice(self._tensors)
        return self._random.choice(
            ["0", "1", "-1", "2", "-2", "-9", "9", "k", "-k", f"len({a}) - 1"]
        )

    def _slice(self):
        start, stop = (self._random.choice(["", self._int(), self._int()]) for _ in range(2))
        return f"{start}:{stop}{self._random.choice(['', '', '', ':2'])}"

    def _try_a_statement(self):
        """Keeps it if the program still runs at ordinary sizes."""
        choose = self._random.choice
        kind, name = choose(KINDS), f"v{len(self._lines)}"
        text = choose(re.split(r" \| |\n +", kind.strip())).format(
            a=choose([*self._tensors, self._tensors[-1]]),
            b=choose(self._tensors),
            d=choose([0, -1]),
            i=self._int(),
            s=self._slice(),
            t=self._slice(),
        )
        line = text if kind is WRITES else f"{name} = {text}"
        names = dict(zip("xyk", self.arguments(4, 4, 4, 1), strict=True))
        try:
            exec("\n".join([*self._lines, line]), {"torch": torch, "F": torch.nn.functional}, names)
        except (RuntimeError, IndexError, TypeError):
            return
        self._lines.append(line)
        self.may_copy |= kind is VIEWS_OR_COPIES
        self._results += [name] * (kind is not WRITES)
        self._tensors += [name] * (kind not in (WRITES, SIZES))
