"""Sizes as text, in JAX's notation. One formula is evaluated on a call's numbers, on JAX's symbolic
dimensions and on a graph's sizes. Its symbols are the front's own, and never a user's text."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

Extreme = Callable[[Any, Any], Any]
_SYMBOL = re.compile(r"\ba\d\w*")


class _Products(ast.NodeTransformer):
    """Writes out each power, since a graph's power of sizes is a float."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        factors = [node.left] * ast.literal_eval(node.right)
        return functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), factors)


@functools.lru_cache(maxsize=4096)
def _code(formula: str) -> CodeType:
    tree = _Products().visit(ast.parse(formula.replace("^", "**").strip(), mode="eval"))
    code: CodeType = compile(ast.fix_missing_locations(tree), "<size>", "eval")
    return code


def evaluate(
    formula: str, symbols: Mapping[str, Any], least: Extreme = min, greatest: Extreme = max
) -> Any:
    functions = {"floordiv": operator.floordiv, "mod": operator.mod, "min": least, "max": greatest}
    return eval(_code(formula), {"__builtins__": functions}, symbols)


def symbols_in(text: str) -> list[str]:
    return list(dict.fromkeys(_SYMBOL.findall(text)))


def renamed(text: str, names: Mapping[str, str]) -> str:
    return _SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), text)
