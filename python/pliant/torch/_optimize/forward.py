"""The `forward` of an optimized module: which trace a call takes, and when it runs padded."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import torch

from ..._calls.stats import count
from ..._errors import UnsupportedError
from .. import _internals
from . import check, padding, private
from .batch import POSITIONS, SECOND_START, Call
from .deferred import DeferredCache, DeferredLogits, DeferredTensor, Moment
from .packed import PREDICTED_AT_PADDING, Packed, is_checking
from .programs import Library
from .recorder import mapped
from .refusal import Options, Unpackable
from .snapshot import ATTRIBUTE, Snapshot
from .trace import IGNORED, Trace, unused_length
from .weights import Weights

_MOST_VARIANTS = 16
_MOST_CHANGES = 8  # of the model, in calls one after another
_MOST_FILLED_CALLS = 4  # with gradients on, and no backward pass yet
_SAMPLED_FOR_CACHE = 16  # parameters, since even the shortest call returns a cache
_CACHE_FIELDS = ("cache", "past_key_values")


@dataclasses.dataclass
class Variant:
    """What has been found out about one state of the model."""

    snapshot: Snapshot
    traces: dict[Hashable, Packed] = dataclasses.field(default_factory=dict)
    refusals: dict[Hashable, Unpackable | None] = dataclasses.field(default_factory=dict)


def _unlabelled(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if name != "labels"} | {"return_dict": True}


class Optimized:
    """A trunk, or a model with a language model's head, is traced whole. Any other head runs its
    own code, on the padded results of its trunk."""

    def __init__(self, model: Any, options: Options, replaced: dict[str, Any]) -> None:
        # A copy of a model makes this before the model has its attributes.
        self.model, self.options = model, options
        self.replaced = replaced
        """The methods that the model had as attributes of its own, or None for its class's."""
        self.library = Library(options)
        self.latest: Packed | None = None
        self._variants: dict[Hashable, Variant] = {}
        self._snapshot: Snapshot | None = None
        self._variant: Variant | None = None
        self._changes = 0
        self._reads_logits: set[bool] = set()  # with gradients on, and off
        self._has_rescued_logits = self._reads_padding = False
        self._filled_calls = weakref.WeakKeyDictionary[Packed, int]()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimized":
        return Optimized(*copy.deepcopy((self.model, self.options, self.replaced), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle restores the methods of the model's class, and so gives a plain model."""
        return type(None), ()

    def own(self, method: str) -> Callable[..., Any]:
        """The method as it was before `optimize`."""
        own: Callable[..., Any] | None = self.replaced[method]
        return own or MethodType(getattr(type(self.model), method), self.model)

    def _padded(self, *args: Any, **kwargs: Any) -> Any:
        with self.options.lock, check.set_to_true(check.runs_padded):
            return self.own("forward")(*args, **kwargs)

    @functools.cached_property
    def parameters(self) -> list[str]:
        """The names that `forward` takes."""
        formals = [*inspect.signature(type(self.model).forward).parameters.values()][1:]
        return [x.name for x in formals if x.kind == x.POSITIONAL_OR_KEYWORD]

    @property
    def _takes_use_cache(self) -> bool:
        formals = inspect.signature(type(self.model).forward).parameters.values()
        return any(x.name == "use_cache" or x.kind == x.VAR_KEYWORD for x in formals)

    @property
    def _trunk(self) -> "Optimized | None":
        trunk = vars(self.model.base_model).get(ATTRIBUTE)
        return None if trunk is self else trunk

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or check.runs_padded.get():
            return self.own("forward")(*args, **kwargs)
        with self.options.lock:
            try:
                if len(args) > len(self.parameters) or kwargs.keys() & self.parameters[: len(args)]:
                    raise Unpackable("its arguments do not match its signature")
                return self._run(dict(zip(self.parameters, args, strict=False)) | kwargs)
            except Unpackable as why:
                if is_checking.get():
                    raise
                self.options.refuse(self.model, "forward", why)
            return self._padded(*args, **kwargs)

    def _run(self, arguments: dict[str, Any]) -> Any:
        call, variant = Call.of(arguments), self.variant()
        try:
            if self._trunk and self.model.get_output_embeddings() is None:
                raise Unpackable("its head does not call its base_model")
            packed = self.traced(variant, call)
        except Unpackable as why:
            if not self._trunk:
                raise
            self._check_head(variant, call, self._trunk, why)
            return self.own("forward")(**arguments)
        result = packed.trace.result_type(**self._fields(variant, packed, call, arguments))
        self.latest = packed
        as_dict = arguments.get("return_dict")
        as_dict = self.model.config.return_dict if as_dict is None else as_dict
        return result if as_dict else result.to_tuple()

    # ---- Traces ----

    def variant(self) -> Variant:
        """That of the model as it is now."""
        if _internals.has_global_hooks():
            raise Unpackable("there is a hook for all modules, which a program would not call")
        if _internals.is_transformed():
            raise Unpackable("it is under torch.func or forward-mode differentiation")
        if not (self._snapshot and self._variant and self._snapshot.is_current()):
            self._snapshot = snapshot = Snapshot(self.model)
            self._variant = self._variants.get(snapshot.key)
            if not self._variant:
                self._changes += 1
                self._variant = self._add_variant(snapshot)
                if self._changes > _MOST_CHANGES:
                    raise Unpackable("its attributes, tensors or code change before every call")
                return self._variant
        self._changes = 0
        return self._variant

    def _add_variant(self, snapshot: Snapshot) -> Variant:
        """If the model has other tensors now, the old ones and their copies are let go."""
        kept = [x for x in self._variants.items() if x[1].snapshot.names == snapshot.names]
        self._variants = dict(kept[-_MOST_VARIANTS:])
        if not kept:
            self.library.weights, self.latest = Weights(), None
        return self._variants.setdefault(snapshot.key, Variant(snapshot))

    def token_ids(self) -> tuple[int, int | None]:
        """The ids that the model takes, and the one for padding."""
        config = self.model.config.get_text_config()
        return config.vocab_size, getattr(config, "pad_token_id", None)

    def _mode(self, variant: Variant, call: Call) -> tuple[bool, Any]:
        """Whether the call needs gradients, and its mixed precision."""
        trains = variant.snapshot.has_trained_tensors
        trains = trains or any(x.requires_grad for x in call.tokens.values())
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return trains and torch.is_grad_enabled(), autocast

    def traced(self, variant: Variant, call: Call) -> Packed:
        if call.labels is not None and (call.logits_to_keep or not call.has_token_labels):
            raise Unpackable("its labels are not one for each position")
        mode = self._mode(variant, call)
        key = call.signature, mode

        def trace() -> None:
            variant.snapshot.check_traceable()
            with torch.set_grad_enabled(mode[0]), check.on_the_side(self.model):
                config = self.model.config.get_text_config()
                is_sdpa = private.attention_implementation(config) == "sdpa"
                packed = Packed(self._trace(call), self.library, is_sdpa, self._refuse_gradient)
                variant.traces[key] = packed

        check.remembered(variant.refusals, key, trace)
        return variant.traces[key]

    def _trace(self, call: Call) -> Trace:
        """A first call may set attributes, as transformers does to collect hidden states. That is
        harmless if a second call then does the same work, and sets none."""
        operators = []
        for _ in range(2):
            snapshot = Snapshot(self.model)
            length = unused_length(self.model, snapshot)
            sample = call.sample(torch.ones(1, length, dtype=torch.bool), *self.token_ids())
            sample.use_cache = False if self._takes_use_cache else None
            count("traces")
            trace = Trace(self.model, self._padded, snapshot, sample.arguments(), length)
            operators.append([*map(str, trace.live)])
            if operators[0] == operators[-1] and not snapshot.has_changed():
                return trace
        raise Unpackable("it changes its own attributes")

    # ---- A model that is traced whole ----

    def _refuse_gradient(self) -> None:
        """It is too late to run padded, and the step's gradients would be wrong."""
        self._reads_padding = True
        raise UnsupportedError(
            f"{type(self.model).__name__}: the loss depends on positions of padding, whose results "
            "were zeros in this step; mask them out, or repeat the step, which will then run padded"
        )

    def _has_other_padding(self, call: Call, places: torch.Tensor) -> bool:
        """Whether any padding at these places is not the padding token."""
        ids, padding = call.tokens.get("input_ids"), self.token_ids()[1]
        return bool(ids is not None and padding is not None and (ids[places] != padding).any())

    def _admit(self, packed: Packed, call: Call) -> None:
        """Refuses what the trace does not cover, and a short check would not notice."""
        trace, width = packed.trace, call.shape[1]
        if width > 1:  # a single column is checked as a layout
            trace.guards.require(width)
        if trace.pooling and not call.real[:, 0].all():
            raise Unpackable("its pooler reads the first column, and that has padding")
        if not call.has_early_padding:
            return
        if trace.has_windows and call.has_gaps:
            raise Unpackable("it has a sliding window, and a row has padding between its tokens")
        if trace.counts_ids and self._has_other_padding(call, ~call.real):
            raise Unpackable("it counts positions from the ids, and padding is not pad_token_id")

    def _fields(
        self, variant: Variant, packed: Packed, call: Call, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        trace, snapshot = packed.trace, variant.snapshot
        self._admit(packed, call)
        fuses = bool(trace.loss) and trace.fields.keys() == {"logits"}
        fuses = fuses and trace.needs_gradients not in self._reads_logits
        key = call.layout, fuses, call.layout == "joined" and call.use_cache
        check.remembered(packed.checked, key, lambda: self._check(snapshot, packed, call, fuses))
        if not fuses:
            fields = self._outputs(snapshot, packed, call)
        elif is_checking.get():
            fields = {"loss": packed.loss(call)}
        else:
            logits = self._deferred_logits(snapshot, packed, arguments)
            example, fields = trace.fields["logits"].example, {"loss": packed.loss(call)}
            shape = *call.shape, *example.shape[2:]
            fields["logits"] = DeferredTensor.of(logits.value, fields["loss"], shape, example.dtype)
        if (cache_field := self._cache_field(trace, call)) and not is_checking.get():
            later = _unlabelled(mapped(torch.Tensor, torch.clone, arguments))

            def cache() -> Any:
                why = "the cache that it returns is PyTorch's; `generate` uses Pliant's"
                self.options.refuse(self.model, "forward", Unpackable(why))
                return self._padded(**later)[cache_field]

            fields[cache_field] = DeferredCache(Moment(snapshot, _SAMPLED_FOR_CACHE), cache)
        return fields

    def _outputs(self, snapshot: Snapshot, packed: Packed, call: Call) -> dict[str, Any]:
        """All the results, with what the caller needs at positions of padding."""
        pads = padding.Padding(packed, call)
        if is_checking.get() or not pads.exists:
            fields = packed.fields(call)
            return pads.with_noise(fields) if padding.is_noise.get() else fields
        if self._reads_padding:
            raise Unpackable(padding.IS_READ)
        fields, calls = packed.fields(call), self._filled_calls.get(packed, 0)
        if not packed.trace.needs_gradients or calls >= _MOST_FILLED_CALLS:
            return fields
        self._filled_calls[packed] = calls + 1

        def report(is_read: bool) -> None:
            self._filled_calls[packed] = _MOST_FILLED_CALLS
            if is_read:
                self._reads_padding = True
                self.options.refuse(self.model, "forward", Unpackable(padding.IS_READ))

        def own(**arguments: Any) -> Any:
            model = self.model
            with self.options.lock, check.on_the_side(model), check.with_no_checkpoints(model):
                return self._padded(**arguments)

        with contextlib.suppress(Unpackable):  # the padding may be no valid input
            fields = pads.with_own(fields, Moment(snapshot), own, report)
        return fields

    def _deferred_logits(
        self, snapshot: Snapshot, packed: Packed, arguments: dict[str, Any]
    ) -> DeferredLogits:
        arguments = mapped(torch.Tensor, torch.clone, arguments)

        def compute() -> Any:
            if not snapshot.has_changed():
                return self.forward(**_unlabelled(arguments)).logits
            # The trace is the model as it was, say with its adapter disabled.
            return packed.fields(Call.of(arguments))["logits"]

        def rescue(moment: Moment) -> Any:
            """A loop that reads the logits after the optimizer's step shows it in its first."""
            if self._has_rescued_logits or not moment.has_same_model:
                return None
            self._has_rescued_logits = True
            with moment.again(), torch.no_grad():
                return self._padded(**_unlabelled(arguments)).logits

        on_read = functools.partial(self._reads_logits.add, packed.trace.needs_gradients)
        return DeferredLogits(snapshot, compute, rescue, on_read)

    def _cache_field(self, trace: Trace, call: Call) -> str | None:
        """The field in which the model's own code would return a cache."""
        by_default = getattr(self.model.config.get_text_config(), "use_cache", False)
        if call.use_cache is False or not (by_default and trace.is_causal) or trace.recomputes:
            return None
        names = [field.name for field in dataclasses.fields(trace.result_type)]
        return next((name for name in _CACHE_FIELDS if name in names), None)

    def _check(self, snapshot: Snapshot, packed: Packed, call: Call, fuses: bool) -> None:
        """Gradients are compared once, and results in each layout."""

        def compare(seed: int) -> None:
            sample = call.sample_of(call.layout, *self.token_ids(), seed)
            tensors = {snapshot.names[id(x)]: x for x in snapshot.tensors} | sample.tokens
            is_new = not any(key[1] == fuses and not why for key, why in packed.checked.items())
            trained = {name: x for name, x in tensors.items() if x.requires_grad and is_new}
            if call.layout == "joined":
                self._check_kept_apart(sample)
            blind = packed.blind(sample)
            if sample.labels is not None and not packed.computes_blind and call.has_early_padding:
                sample.labels = sample.labels.where(~sample.starts, IGNORED)
            ours = {"loss": packed.loss(sample)} if fuses else packed.fields(sample)
            theirs = self._padded(**sample.arguments())
            tolerance = check.tolerance_for(snapshot.tensors)
            check.compare(ours, theirs, sample.real | blind, tolerance, trained)

        with check.checking(self.model):
            check.on_a_sample(compare, snapshot.tensors)

    def _check_kept_apart(self, sample: Call) -> None:
        """The second sequences must give the same results if the first ones change rows."""
        one = dataclasses.replace(sample, labels=None)
        other = dataclasses.replace(one, tokens={})
        for name, x in one.tokens.items():
            other.tokens[name] = torch.cat([x[:, :SECOND_START].flip(0), x[:, SECOND_START:]], 1)
        why = f"its attention goes on where {POSITIONS} start again, as it may with use_cache on"
        with torch.no_grad():
            before, after = (self._padded(**call.arguments()) for call in (one, other))
        check.require_unaffected(why, before, after, one.starts.cumsum(1) > 1)

    # ---- A head that runs its own code ----

    def _check_head(
        self, variant: Variant, call: Call, trunk: "Optimized", why: Unpackable
    ) -> None:
        """The head must not read the trunk's results at positions of padding."""
        is_label: Any = call.labels != IGNORED if call.has_token_labels else None
        if is_label is not None and is_label[~call.real].any():
            raise Unpackable(f"a position of padding has a label; set it to {IGNORED}")
        if not call.real.any(1).all():
            raise Unpackable("a row is all padding, which its head may read")

        def compare() -> None:
            variant.snapshot.check_traceable()  # or a hook would see these calls
            with check.checking(self.model), torch.no_grad():
                sample = call.sample_of(call.layout, *self.token_ids())
                is_scored = sample.real & ~sample.starts & call.has_token_labels
                # Every head has a class 0.
                sample.labels = torch.where(is_scored, 0, IGNORED) if is_scored.any() else None
                trunk.latest = None
                ours = self.own("forward")(**sample.arguments())
                if not trunk.latest:
                    raise why
                with check.set_to_true(padding.is_noise):
                    noisy = self.own("forward")(**sample.arguments())
                check.require_unaffected("its head reads padding", ours, noisy, sample.real)
                theirs = self._padded(**sample.arguments())
                tolerance = check.tolerance_for(variant.snapshot.tensors)
                check.compare(ours, theirs, sample.real, tolerance, {})

        key = call.signature, call.layout, call.has_token_labels
        check.remembered(variant.refusals, key, compare)
        if not (trunk.latest and trunk.latest.trace.is_causal) or call.real.all():
            return
        if self.model.get_output_embeddings() is None:
            if self._has_other_padding(call, ~call.real):
                raise Unpackable("it may find a row's end by pad_token_id, and padding is not that")
        elif is_label is not None and not trunk.latest.computes_blind:
            after_padding = call.real[:, 1:] > call.real[:, :-1]
            if is_label[:, 1:][after_padding].any():
                raise Unpackable(PREDICTED_AT_PADDING)
