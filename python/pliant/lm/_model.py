"""A model, and what it can be asked. Options left as None have the defaults of pliant_lm.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from .._binding.c import (
    Callbacks,
    CallLock,
    check,
    choice,
    decode,
    ffi,
    fields_of,
    lib,
    positive,
    read_info,
    sized,
)
from .._calls.store import Path, path_of
from .._errors import ArgumentError
from .._training.ranks import Communicator, before_collective, lock_of, unless_alone
from ._encoding import Encoding
from ._generator import Generator, Sampling, Speculation, add_result, request_options
from ._serving import HTTP_OPTIONS, ServeOptions, Server
from ._text import Records, Tokenizer, data_of, resolve, text_at
from ._trainer import Trainer
from ._training import (
    BATCHINGS,
    PROBLEM_TYPES,
    TASKS,
    Compute,
    TrainOptions,
    TrainProgress,
    optional,
    progress_of,
    signals_deferred,
    train_options,
)


def _string(text: Path | None) -> Any:
    return None if text is None else ffi.new("char[]", path_of(text))


def _set_callback(
    options: Any, name: str, callbacks: Callbacks, function: Callable[..., Any], on_failure: Any
) -> None:
    """`function` takes the C arguments after the context. Returning None means PLI_OK."""
    ctype = dict(ffi.typeof(options).item.fields)[name].type
    setattr(options, name, callbacks.wrap(ctype, lambda _, *args: function(*args) or 0, on_failure))


class Model(Encoding):
    """Weights, one compiled program, threads and a KV cache. `load` or `define` makes one."""

    def __init__(self, pointer: Any) -> None:
        self._pointer, self._call_lock = pointer, CallLock("a Model")
        self._view_tokenizer()
        self.throughput: dict[str, Any] = {}
        """Tokens and seconds of the latest call that ran records."""

    def _view_tokenizer(self) -> None:
        found = lib.pli_model_tokenizer(self._pointer)
        self.tokenizer = Tokenizer._viewing(found, self._pointer) if found else None

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        with self._call_lock.held():
            check(function(self._pointer, *arguments))

    @property
    def info(self) -> dict[str, Any]:
        with self._call_lock.held():
            info = read_info("pli_model_info", lib.pli_model_get_info, self._pointer)
        quantization = lib.pli_quantization_name(info["quantization"])
        info["quantization"] = decode(quantization) if quantization else None
        return info | {name: decode(lib.pli_dtype_name(info[name])) for name in ("weights", "kv")}

    def prepare(self) -> None:
        """Compiles now, and not at the first call."""
        self._call(lib.pli_model_prepare)

    def save(self, folder: Path, *, overwrite: bool = False) -> None:
        """Writes a folder for transformers, or if the model has an adapter, only that, for peft.
        Another model or adapter in the folder is refused, unless `overwrite` lets it be replaced.
        """
        self._call(lib.pli_model_save_over if overwrite else lib.pli_model_save, path_of(folder))

    def add_adapter(
        self,
        rank: int = 8,
        *,
        alpha: float | None = None,
        targets: Sequence[str] | None = None,
        dropout: float = 0.0,
        modules_to_save: Sequence[str] | None = None,
        ensure_weight_tying: bool = False,
        seed: int = 0,
    ) -> None:
        """A new LoRA adapter, which `train` then trains. `targets` are ends of modules' names, as
        are `modules_to_save`, of which it trains whole copies."""
        names, saved = (
            _string(each if each is None or isinstance(each, str) else ",".join(each))
            for each in (targets, modules_to_save)
        )
        options = sized(
            "pli_adapter_options",
            targets=names,
            modules_to_save=saved,
            ensure_weight_tying=ensure_weight_tying,
            dropout=dropout,
            seed=seed,
            **positive(rank=rank, alpha=alpha),
        )
        self._call(lib.pli_model_add_adapter, options)

    def load_adapter(self, folder: Path, *, revision: str | None = None) -> None:
        """From a folder, or the hub by name. Its own tokenizer, if any, becomes the model's."""
        self._call(lib.pli_model_load_adapter, resolve(folder, revision))
        self._view_tokenizer()

    def merge_adapter(self) -> None:
        self._call(lib.pli_model_merge_adapter)

    def _over(
        self, function: Any, records: Any, options: Any, callbacks: Callbacks, results: list[Any]
    ) -> Any:
        """One result for a lone text, and else a list."""
        data = data_of([records] if isinstance(records, str) else records)
        throughput = sized("pli_throughput")
        with self._call_lock.held():
            callbacks.finish(function(self._pointer, data, options, throughput))
        self.throughput = fields_of(throughput)
        return results[0] if isinstance(records, str) else results

    def generator(
        self,
        *,
        batch_size: int | None = None,
        chunk: int | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
        speculate: Literal["lookup"] | Model | None = None,
        draft_tokens: int | None = None,
    ) -> Generator:
        """A continuous batch, for a server. Until it is closed, the model and any draft model do
        nothing else but take a trainer's steps."""
        speculation, options = self._batch_options(
            batch_size, chunk, context, cache_bytes, prefix_cache_bytes, speculate, draft_tokens
        )
        return Generator(self._pointer, self._call_lock, self.tokenizer, speculation, options)

    def serve(self, **options: Unpack[ServeOptions]) -> Server:
        """Answers OpenAI's API over HTTP. The model takes no other call until that ends."""
        rest: dict[str, Any] = {k: v for k, v in options.items() if k not in HTTP_OPTIONS}
        speculation, batch = self._batch_options(**rest)
        draft = options.get("speculate")
        models = [self, draft] if isinstance(draft, Model) else [self]
        with speculation.held():
            return Server([(x._pointer, x._call_lock) for x in models], batch, options)

    def _batch_options(
        self,
        batch_size: int | None = None,
        chunk: int | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
        speculate: Literal["lookup"] | Model | None = None,
        draft_tokens: int | None = None,
    ) -> tuple[Speculation, Any]:
        speculation = Speculation(speculate, draft_tokens, self)
        return speculation, sized(
            "pli_generator_options",
            **positive(
                batch_size=batch_size, chunk=chunk, context=context, cache_bytes=cache_bytes
            ),
            **speculation.fields,
            prefix_cache_bytes=optional(prefix_cache_bytes),
        )

    def generate(
        self,
        prompts: str | Records,
        *,
        batch_size: int | None = None,
        chunk: int | None = None,
        context: int | None = None,
        on_text: Callable[[int, str], object] | None = None,
        speculate: Literal["lookup"] | Model | None = None,
        draft_tokens: int | None = None,
        **sampling: Unpack[Sampling],
    ) -> Any:
        """A Generation for a text, or a list of them for a list of records, which run together.

        With `num_return_sequences` above 1, a list takes the place of each Generation. Result i
        uses seed + i. `on_text(index, text)` receives text as it is made. `speculate` guesses
        tokens by prompt lookup or with a smaller model, which changes only the speed.
        """
        speculation = Speculation(speculate, draft_tokens, self)
        callbacks, results = Callbacks(), list[Any]()
        request, _held = request_options(sampling, callbacks)
        options = sized(
            "pli_generate_options",
            **positive(batch_size=batch_size, chunk=chunk, context=context),
            **speculation.fields,
            request=request,
        )

        def take_result(result: Any) -> None:
            add_result(results, result)

        def take_text(index: int, text: Any, length: int) -> None:  # also where Ctrl-C is noticed
            if on_text:
                on_text(index, text_at(text, length))

        _set_callback(options, "on_result", callbacks, take_result, lib.PLI_ERROR_ARGUMENT)
        _set_callback(options, "on_text", callbacks, take_text, lib.PLI_ERROR_ARGUMENT)
        with speculation.held():
            return self._over(lib.pli_generate, prompts, options, callbacks, results)

    def score(
        self,
        records: str | Records,
        *,
        batch_size: int | None = None,
        chunk: int | None = None,
        context: int | None = None,
    ) -> Any:
        """The natural log of the probability of each token but the first: an array for a text, or a
        list of arrays for a list of records."""
        options = sized(
            "pli_score_options", **positive(batch_size=batch_size, chunk=chunk, context=context)
        )
        callbacks, results = Callbacks(), list[Any]()

        def take_result(result: Any) -> None:
            results.append(
                np.frombuffer(ffi.buffer(result.logprobs, 4 * result.count), np.float32).copy()
            )

        _set_callback(options, "on_result", callbacks, take_result, lib.PLI_ERROR_ARGUMENT)
        return self._over(lib.pli_score, records, options, callbacks, results)

    def evaluate(
        self,
        records: Records,
        *,
        batch_size: int | None = None,
        chunk: int | None = None,
        context: int | None = None,
        truncate: bool = False,
    ) -> dict[str, Any]:
        """The `loss` and `perplexity` of the `targets` that `train` would learn."""
        limits = positive(batch_size=batch_size, chunk=chunk, context=context)
        options = sized("pli_evaluate_options", truncate=truncate, **limits)
        total = sized("pli_evaluation")

        def run(model: Any, data: Any, options: Any, throughput: Any) -> Any:
            return lib.pli_evaluate(model, data, options, total, throughput)

        # The callback gives Python a turn between records, so that Ctrl-C is noticed.
        callbacks = Callbacks()
        _set_callback(options, "on_result", callbacks, lambda _: None, lib.PLI_ERROR_ARGUMENT)
        self._over(run, records, options, callbacks, [None])
        return fields_of(total)

    def trainer(self, *, model_dropout: bool = False, **shared: Unpack[TrainOptions]) -> Trainer:
        """Trains a language model a step at a time, on any loss: the adapter if there is one, and
        else all weights. The model generates and scores with each update at once.

        The options are those of `train`. There is no dropout, unless `dropout` gives a rate or
        `model_dropout` asks for those of config.json and the adapter.
        """
        if shared.get("shuffle"):
            raise ArgumentError("a trainer does not shuffle: each step takes the records given")
        options, _held = train_options(shared, model_dropout=model_dropout)
        ranks = unless_alone(shared.get("communicator"))
        try:
            return Trainer(self._pointer, self._call_lock, ranks, options)
        finally:
            if options.resume:  # The run's adapter may have brought its own tokenizer.
                self._view_tokenizer()

    def train(
        self,
        records: Records,
        *,
        task: Literal["lm", "classify", "embed"] | None = None,
        problem_type: Literal["single-label", "multi-label", "regression"] | None = None,
        scale: float | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        accumulate: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        optimizer: Literal["adamw", "sgd"] | None = None,
        learning_rate: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        schedule: Literal["constant", "linear", "cosine"] | None = None,
        warmup: int | None = None,
        dropout: float | None = None,
        recompute: bool | None = None,
        compute: Compute = "auto",
        batching: Literal["ragged", "buckets"] | None = None,
        buckets: Sequence[int] = (),
        max_length: int | None = None,
        truncate: bool | None = None,
        held_out: Records | None = None,
        folder: Path | None = None,
        save_every: int | None = None,
        resume: bool = False,
        merge: bool | None = None,
        communicator: Communicator | None = None,
        shard_optimizer: bool | None = None,
        on_step: Callable[[TrainProgress], object] | None = None,
        on_evaluation: Callable[[int, float], object] | None = None,
        on_accuracy: Callable[[int, float], object] | None = None,
    ) -> dict[str, Any]:
        """Trains the adapter if there is one, and else all weights. Returns a summary: see
        pli_train_summary.

        Records with a "label" train an encoder as a classifier, and records with an "anchor" and a
        "positive" train any model as an embedder. `task` overrides that.

        `compute="bf16"` is mixed precision, and "auto" is the model's own arithmetic.

        With `resume`, options left as None are those of the saved run, and a model with no adapter
        gets the run's. A run that diverges raises, and leaves its last good save.

        A callback may generate, score or save. Ctrl-C, or an exception from a callback, ends the
        run after its step, and is raised once `folder` has a checkpoint to resume from. SIGTERM
        and SIGHUP wait for that too, unless the program handles them.

        With a `communicator`, every rank makes this call with the same records and options, and
        runs its share of each batch.
        """
        shared: Any = {k: v for k, v in locals().items() if k in TrainOptions.__annotations__}
        ranks = unless_alone(communicator)
        batching = "buckets" if buckets else batching
        with lock_of(ranks), before_collective(ranks):
            data, evaluated = data_of(records), None if held_out is None else data_of(held_out)
        options, _held = train_options(
            shared,
            task=None if task is None else choice("task", task, TASKS),
            problem_type=problem_type and choice("problem_type", problem_type, PROBLEM_TYPES),
            query_prompt=_string(query_prompt),
            document_prompt=_string(document_prompt),
            **positive(epochs=epochs, scale=scale),
            batching=None if batching is None else choice("batching", batching, BATCHINGS),
            bucket_count=len(buckets),
            buckets=ffi.new("int64_t[]", list(buckets)) if buckets else None,
            held_out=evaluated,
            merge=merge,
        )
        callbacks, summary = Callbacks(), sized("pli_train_summary")

        def tell(callback: Callable[..., object] | None, *news: Any) -> None:
            if callback and not callbacks.error:
                with self._call_lock.lent(), ranks._call_lock.lent() if ranks else nullcontext():
                    callback(*news)

        def take_step(progress: Any) -> None:
            tell(on_step, progress_of(progress))

        _set_callback(options, "on_step", callbacks, take_step, lib.PLI_OK)
        for name, callback in (("on_evaluation", on_evaluation), ("on_accuracy", on_accuracy)):
            _set_callback(options, name, callbacks, partial(tell, callback), lib.PLI_OK)
        with (
            self._call_lock.held(),
            lock_of(ranks),
            signals_deferred(folder is not None) as signals,
        ):
            _set_callback(
                options,
                "should_stop",
                callbacks,
                lambda: bool(signals) or callbacks.error is not None,
                True,
            )
            try:
                callbacks.finish(lib.pli_train(self._pointer, data, options, summary))
            finally:
                if resume:  # The run's adapter may have brought its own tokenizer.
                    self._view_tokenizer()
        return fields_of(summary)
