"""A call's arguments, and where its real tokens lie in the padded batch."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, TypeGuard

import torch

from .recorder import MASK
from .refusal import Unpackable
from .trace import IGNORED, ITEM_COUNT

POSITIONS = "position_ids"

# Padding-free collators add these, which sdpa and eager attention ignore. A trace gets a string in
# their place, so that a model which does read them fails there, and runs padded.
_FOR_OTHER_KERNELS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}

# The masks of the made-up batches, for each layout.
_SAMPLE_MASKS = {
    "right": ("1111111", "1100000", "1111100"),
    "left": ("1111111", "0000011", "0011111"),
    "both": ("1111111", "0001100", "0111110"),
    "single": ("1", "1"),
    "whole": ("11111", "11111"),
    "joined": ("1111111", "1111111"),
    "unmasked": ("1111111", "1111111"),
}
SECOND_START = 3  # of a row that holds two sequences


@dataclasses.dataclass
class Call:
    """The arguments of `forward`, by their use."""

    tokens: dict[str, torch.Tensor]  # each is [rows, columns, ...]
    settings: dict[str, Any]
    mask: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    item_count: Any = None
    logits_to_keep: int = 0
    use_cache: bool | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Call":
        given = {name: x for name, x in arguments.items() if x is not None}
        given.pop("return_dict", None)
        main = given.get("input_ids", given.get("inputs_embeds"))
        if not isinstance(main, torch.Tensor) or main.dim() != (2 if "input_ids" in given else 3):
            raise Unpackable("it has neither input_ids nor inputs_embeds of [rows, columns]")
        call = cls({}, {}, given.pop(MASK, None), given.pop("labels", None))
        call.item_count, call.use_cache = given.pop(ITEM_COUNT, None), given.pop("use_cache", None)
        if type(given.get("logits_to_keep")) is int and given["logits_to_keep"] >= 0:
            call.logits_to_keep = given.pop("logits_to_keep")
        shape = main.shape[:2]
        for name, x in given.items():
            if name in _FOR_OTHER_KERNELS:
                call.settings[name] = "unread"
            elif isinstance(x, torch.Tensor) and x.shape[:2] in (shape, (1, shape[1])) and x.is_cpu:
                call.tokens[name] = x.expand(*shape, *x.shape[2:])
            elif _is_plain(x):
                call.settings[name] = x
            else:
                raise Unpackable(f"its argument {name} is not a CPU tensor of [rows, columns]")
        if call.use_cache:
            raise Unpackable("use_cache asks for a cache of PyTorch's; `generate` uses Pliant's")
        if call.mask is not None and getattr(call.mask, "shape", None) != shape:
            raise Unpackable("attention_mask is not [rows, columns]")
        if call.mask is not None and (call.mask != call.real).any():
            raise Unpackable("attention_mask has other values than 0 and 1")
        if not shape.numel():
            raise Unpackable("the batch is empty")
        return call

    @property
    def shape(self) -> torch.Size:
        return next(iter(self.tokens.values())).shape[:2]

    @property
    def has_token_labels(self) -> bool:
        labels = self.labels
        return labels is not None and labels.shape == self.shape and labels.dtype == torch.long

    @property
    def signature(self) -> Hashable:
        """Calls that agree on this can share a trace."""
        tokens = [(name, x.dtype, x.shape[2:], x.requires_grad) for name, x in self.tokens.items()]
        has_labels = self.labels is not None
        loss = has_labels, has_labels and self.item_count is not None
        return frozenset(tokens), repr(sorted(self.settings.items())), loss

    @functools.cached_property
    def real(self) -> torch.Tensor:
        return torch.ones(self.shape, dtype=torch.bool) if self.mask is None else self.mask != 0

    @functools.cached_property
    def starts(self) -> torch.Tensor:
        """The first token of each sequence. With no mask, as padding-free collators make them, a
        row has another wherever its positions jump."""
        starts = self.real & (self.real.cumsum(1) == 1)
        positions = self.tokens.get(POSITIONS)
        if self.mask is None and positions is not None and positions.dim() == 2:
            starts[:, 1:] |= positions.diff() != 1
        return starts

    @functools.cached_property
    def has_early_padding(self) -> bool:
        """Whether some padding comes before a real token."""
        return bool((self.real[:, 1:] > self.real[:, :-1]).any())

    @property
    def has_gaps(self) -> bool:
        return bool(((self.real[:, 1:] > self.real[:, :-1]) & ~self.starts[:, 1:]).any())

    @property
    def layout(self) -> str:
        """Each layout is checked on its first use."""
        if self.shape[1] == 1:
            return "single"
        if self.has_early_padding:
            return "left" if self.real[:, -1].all() else "both"
        if self.mask is None:
            return "joined" if self.starts[:, 1:].any() else "unmasked"
        return "whole" if self.real.all() else "right"

    def arguments(self) -> dict[str, Any]:
        others = {MASK: self.mask, "labels": self.labels, "use_cache": self.use_cache}
        others[ITEM_COUNT] = None if self.labels is None else self.item_count
        others["logits_to_keep"] = self.logits_to_keep or None
        given = {name: x for name, x in others.items() if x is not None}
        return {**self.tokens, **self.settings, **given, "return_dict": True}

    # ---- Made-up calls of the same signature ----

    def sample(
        self, real: torch.Tensor, vocabulary: int, padding_id: int | None, seed: int = 0
    ) -> "Call":
        """Ids and labels are random, and other inputs repeat this call's entries."""
        random = torch.Generator().manual_seed(seed)
        ids, labels = torch.randint(vocabulary, (2, *real.shape), generator=random)
        tokens = {}
        for name, x in self.tokens.items():
            entries = x.detach().flatten(0, 1)
            picks = torch.randint(len(entries), real.shape, generator=random)
            tokens[name] = entries[picks].requires_grad_(x.requires_grad)
        if "input_ids" in tokens:
            if _is_id(padding_id, vocabulary):
                ids = ids.where(real, padding_id)
            tokens["input_ids"] = ids.to(tokens["input_ids"].dtype)
        if POSITIONS in tokens and tokens[POSITIONS].dim() == 2:
            tokens[POSITIONS] = (real.cumsum(1) - 1).clamp(min=0).to(tokens[POSITIONS].dtype)
        call = Call(tokens, self.settings, real.long(), use_cache=self.use_cache)
        if self.labels is not None:
            call.labels = labels.where(real, IGNORED)
            call.item_count = None if self.item_count is None else torch.tensor(real.numel())
        return call

    def sample_of(
        self, layout: str, vocabulary: int, padding_id: int | None, seed: int = 0
    ) -> "Call":
        real = torch.tensor([[x == "1" for x in row] for row in _SAMPLE_MASKS[layout]])
        call = self.sample(real, vocabulary, padding_id, seed)
        if layout in ("joined", "unmasked"):
            call.mask = None
        if layout == "joined":
            call.tokens[POSITIONS][:, SECOND_START:] -= SECOND_START
        # With no mask, a model may make one from the ids.
        if layout == "unmasked" and "input_ids" in call.tokens and _is_id(padding_id, vocabulary):
            call.tokens["input_ids"][1, :SECOND_START] = padding_id
        return call


def _is_id(token: int | None, vocabulary: int) -> TypeGuard[int]:
    return token is not None and 0 <= token < vocabulary


def _is_plain(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_plain, x))
    return isinstance(x, bool | int | float | str)


class Packing:
    """The tokens that a program computes: the sequences one after another, and then any `blind`
    ones, which are padding that attends to nothing."""

    def __init__(self, call: Call, computed: torch.Tensor, blind: torch.Tensor) -> None:
        self.shape, self.covered = call.shape, computed | blind
        seeing = computed.flatten().nonzero()[:, 0]
        self.places = torch.cat([seeing, blind.flatten().nonzero()[:, 0]])
        self.is_whole = len(seeing) == self.shape.numel()
        firsts = call.starts.flatten()[seeing].nonzero()[:, 0]
        # The blind tokens are a row of queries with no keys, and a row of keys with no queries.
        self._seeing, count = len(seeing), len(self.places)
        self.query_offsets = torch.cat([firsts, torch.tensor([self._seeing, count, count])])
        self.key_offsets = torch.cat([firsts, torch.tensor([self._seeing, self._seeing, count])])

    @property
    def columns(self) -> torch.Tensor:
        return self.places % self.shape[1]

    @property
    def row_starts(self) -> torch.Tensor:
        """For each token, the first of those that come from the same row."""
        rows = self.places // self.shape[1]
        is_first = torch.cat([torch.tensor([True]), rows.diff() != 0])
        is_first[self._seeing :] = True
        return torch.arange(len(rows)).where(is_first, 0).cummax(0).values

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.is_whole else flat[self.places]


def unpack(packed: torch.Tensor, places: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """[rows, columns, ...], with zeros where there is no token. It is then no view, since a write
    to a view would take the view's hooks out of the backward pass."""
    if torch.equal(places, torch.arange(shape[0] * shape[1])):
        return packed.unflatten(0, shape)
    padded = packed.new_zeros(*shape, *packed.shape[1:])
    return padded.index_put_((places // shape[1], places % shape[1]), packed)
