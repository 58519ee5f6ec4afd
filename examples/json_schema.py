"""Structured output: llguidance masks each next token, so that a reply follows a JSON schema.

Usage: json_schema.py [MODEL]    It needs `pip install llguidance transformers`.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from transformers import AutoTokenizer

import pliant

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "population": {"type": "integer", "minimum": 0, "maximum": 50_000_000},
    },
    "required": ["name", "continent", "population"],
    "additionalProperties": False,
}


def schema_mask(schema: Any, tokenizer: Any) -> Callable[[pliant.lm.MaskQuery], None]:
    """A token mask for one call of `generate`, or one generator. Each sequence has a matcher."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    start = llguidance.LLMatcher(tokenizer, grammar)
    matchers: defaultdict[tuple[int, int], Any] = defaultdict(start.deep_copy)

    def mask(query: pliant.lm.MaskQuery) -> None:
        matcher = matchers[query.request, query.sequence]
        matcher.consume_tokens(query.ids[-1:])
        allowed = np.frombuffer(matcher.compute_bitmask(), np.int32)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        query.mask[:] = allowed[: len(query.mask)]

    return mask


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = pliant.lm.load(name)
    tokenizer = llguidance.hf.from_tokenizer(
        AutoTokenizer.from_pretrained(name), n_vocab=model.info["vocabulary"]
    )
    questions = [f"Describe {city} in JSON." for city in ("Paris", "Nairobi")]
    for samples in model.generate(
        pliant.lm.Data(questions, chat=True),
        token_mask=schema_mask(CITY, tokenizer),
        end_tokens=[tokenizer.eos_token],  # all that the mask allows once the object is whole
        temperature=0.7,
        num_return_sequences=2,
    ):
        for sample in samples:
            print(sample.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
