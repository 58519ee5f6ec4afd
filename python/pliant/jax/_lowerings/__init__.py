"""JAX's primitives in Pliant's ops, one for one. Importing a module registers its primitives."""
# ruff: noqa: F401

from . import control, elementwise, indexing, products, random, reductions, shapes, windows
from .builder import LOWERINGS, Builder, lowering
from .keys import key_from_words, words_of_key

__all__ = ["LOWERINGS", "Builder", "key_from_words", "lowering", "words_of_key"]
