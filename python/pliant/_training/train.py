"""TrainState and StepCache: one copy of what is trained, and any number of compiled steps."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._binding.c import (
    CallLock,
    check,
    choice,
    compile_options,
    decode,
    encode,
    ffi,
    fields_of,
    lib,
    own,
    positive,
    read_info,
    sized,
)
from .._binding.interop import NUMPY_DTYPES, is_array, is_torch
from .._calls.call import Call, Resource, Signature
from .._calls.export import state_path_of
from .._calls.store import Path, Store, adopted, path_of, tensor_of, write_tensors
from .._errors import ArgumentError
from .._tracing.tree import flatten
from ..optim import SGD, AdamW
from .objective import Objective, Parameter, Skeleton, signature_of_batch
from .ranks import Communicator, before_collective, lock_of, unless_alone
from .tying import Tied, refuse_overlaps, tie

Loss = Callable[..., Any]
Selection = Collection[str] | Callable[[str, Any], bool]

OUTCOMES = {
    lib.PLI_STEP_APPLIED: "applied",
    lib.PLI_STEP_COMPUTED: "computed",
    lib.PLI_STEP_NO_TARGETS: "no targets",
    lib.PLI_STEP_NOT_FINITE: "not finite",
}
_HYPERPARAMETERS = {
    name: getattr(lib, f"PLI_{name.upper()}")
    for name in (
        "learning_rate",
        "weight_decay",
        "beta1",
        "beta2",
        "epsilon",
        "momentum",
        "clip_norm",
    )
}


@dataclass(frozen=True)
class StepResult:
    outcome: str  # "applied", "computed", "no targets" or "not finite"
    loss: float  # the mean over the step's targets so far
    targets: float
    batch_loss: float  # the same for this batch alone
    batch_targets: float
    gradient_norm: float  # before clipping
    statistics: dict[str, Any]


def _copy_of(tensor: Any) -> Any:
    dtype = NUMPY_DTYPES[decode(lib.pli_dtype_name(tensor.dtype))]
    shape = [tensor.shape[axis] for axis in range(tensor.rank)]
    data = ffi.buffer(tensor.data, int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _result_of(result: Any) -> StepResult:
    numbers = fields_of(result)
    given = [result.statistics[i] for i in range(numbers.pop("statistic_count"))]
    statistics = {decode(field.name): _copy_of(field.tensor) for field in given}
    numbers.update(outcome=OUTCOMES[result.outcome], statistics=statistics)
    return StepResult(**numbers)


class StepCache:
    """Compiled steps, with the threads and scratch memory that they share. It holds no state, and
    can serve any number of states and losses.

    By default one program takes batches of all shapes. With `per_shape` there is one for each
    shape, for batches padded to buckets. The least recently used program is evicted.
    """

    def __init__(
        self,
        *,
        per_shape: bool = False,
        capacity: int = 64,
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        compiling = compile_options(device)
        mode = lib.PLI_CACHE_PER_SHAPE if per_shape else lib.PLI_CACHE_SYMBOLIC
        options = sized(
            "pli_step_cache_options",
            mode=mode,
            **positive(capacity=capacity),
            threads=threads,
            compile=compiling,
        )
        self._pointer = own(lib.pli_step_cache_new(options), lib.pli_step_cache_free)
        self._call_lock, self._capacity = CallLock("a StepCache"), max(capacity, 64)
        self._known: dict[Any, tuple[Signature, list[Objective]]] = {}

    @property
    def info(self) -> dict[str, Any]:
        """Programs held, hits, misses and their causes: see pli_step_cache_info."""
        with self._call_lock.held():
            return read_info("pli_step_cache_info", lib.pli_step_cache_get_info, self._pointer)

    def _objective(
        self, loss: Loss, skeleton: Skeleton, training: bool, args: Any, kwargs: Any
    ) -> tuple[Objective, Call]:
        key = loss, skeleton, training
        signature, objectives = (
            self._known.pop(key) if key in self._known else (signature_of_batch(loss), [])
        )
        self._known[key] = signature, objectives
        if len(self._known) > self._capacity:
            del self._known[next(iter(self._known))]
        call = Call(signature, args, kwargs)
        for objective in objectives:
            if objective.takes(call):
                return objective, call
        objective = Objective(loss, skeleton, call, training)
        objective.share_programs(objectives)
        objectives[:] = objective, *objectives[: self._capacity]
        return objective, call


def _selects(selection: Selection, name: str, array: Any) -> bool:
    if callable(selection):
        return selection(name, array)
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in selection)


def _is_frozen_in_torch(array: Any) -> bool:
    """Only a Parameter's flag counts, since no entry of a state_dict() requires a gradient."""
    is_parameter = is_torch(array) and isinstance(array, sys.modules["torch"].nn.Parameter)
    return is_parameter and not array.requires_grad


def _role_of(tied: Tied, frozen: Selection, model_state: Selection) -> int:
    """The role of a parameter. Selecting any one of its tied names selects them all."""
    if any(_selects(model_state, *entry) for entry in tied.entries):
        return int(lib.PLI_MODEL_STATE)
    stays = any(_selects(frozen, name, x) or _is_frozen_in_torch(x) for name, x in tied.entries)
    return int(lib.PLI_FROZEN if stays or "f" not in tied.buffer.dtype else lib.PLI_TRAINED)


def _optimizer_kind(optimizers: Sequence[AdamW | SGD]) -> int:
    if len({type(optimizer) for optimizer in optimizers}) != 1:
        raise ArgumentError("optimizer: expected one or more, all of one kind")
    if isinstance(optimizers[0], AdamW):
        return int(lib.PLI_ADAMW)
    keeps_momentum = any(isinstance(x, SGD) and x.momentum for x in optimizers)
    return int(lib.PLI_SGD_MOMENTUM if keeps_momentum else lib.PLI_SGD)


def _finish(objective: Objective, call: Call, status: int) -> None:
    try:
        objective.callbacks.finish(status)
    except ArgumentError as error:
        error.args = (call.example.spell(str(error)),)
        raise


class TrainState(Resource):
    """The one copy of parameters, gradients, optimizer state, counters and the random seed.

    `params` is a tree, whose arrays are copied in and named like "layers.0.weight". Entries that
    are the same array, or the same memory as in a `state_dict()`, are tied. Floats are trained, as
    f32, except a torch Parameter that needs no gradient, and those that `frozen` or `model_state`
    selects: each lists names or their beginnings, or is a function of a name and an array. A loss
    may write to model state in place, as to a running mean. A `clip_norm` of 0 clips nothing.

    A loss is `loss(params, *batch)`, traced as by `pliant.jit`. It returns the sum of the loss and
    the number of targets that it sums over, or a lone scalar, which counts as one target.

    With a `communicator`, each rank has an equal state and batches of its own. `step` and `apply`
    then sum over all ranks; they, `save` and `load` are collective. With `shard_optimizer`, each
    rank keeps only its part of the moments.
    """

    def __init__(
        self,
        params: Any,
        optimizer: AdamW | SGD | Sequence[AdamW | SGD] | None = None,
        *,
        clip_norm: float = 0.0,
        seed: int = 0,
        frozen: Selection = (),
        model_state: Selection = (),
        cache: StepCache | None = None,
        communicator: Communicator | None = None,
        shard_optimizer: bool = False,
    ) -> None:
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer or AdamW()]
        kind = _optimizer_kind(optimizers)
        ranks = self._ranks = unless_alone(communicator)
        options = sized(
            "pli_train_state_options",
            optimizer=kind,
            seed=seed,
            communicator=ranks and ranks._pointer,
            shard_optimizer=shard_optimizer,
        )
        self._pointer = own(lib.pli_train_state_new(options), lib.pli_train_state_free)
        self._call_lock = CallLock("a TrainState")
        self._store = Store._viewing(lib.pli_train_state_store(self._pointer), self._pointer)
        self.cache = cache or StepCache(threads=ranks.threads if ranks else None)

        leaves, structure = flatten(params)
        names = [name or "params" for name in structure.names()]
        frozen, model_state = ([x] if isinstance(x, str) else x for x in (frozen, model_state))
        for selection in frozen, model_state:
            for prefix in () if callable(selection) else selection:
                if not any(_selects([prefix], name, None) for name in names):
                    raise ArgumentError(f"no parameter is named {prefix}")
        ties = tie(
            (name, array)
            for name, (_, array, static) in zip(names, leaves, strict=True)
            if is_array(array) and not static
        )
        roles = [_role_of(tied, frozen, model_state) for tied in ties]
        refuse_overlaps(ties, [role != lib.PLI_FROZEN for role in roles])
        added: dict[int, Parameter] = {}
        for tied, role in zip(ties, roles, strict=True):
            parameter = self._add(tied, role, optimizers)
            added |= {id(array): parameter for _, array in tied.entries}
        self._skeleton = Skeleton(structure, tuple(added.get(id(x.value), x.value) for x in leaves))

        self.set(clip_norm=clip_norm)
        for group, chosen in enumerate(optimizers):
            numbers = {
                field.name: getattr(chosen, field.name) for field in dataclasses.fields(chosen)
            }
            unused = ["where"] + ["momentum"] * (kind == lib.PLI_SGD)
            self.set(group=group, **{k: v for k, v in numbers.items() if k not in unused})

    def _add(self, tied: Tied, role: int, optimizers: Sequence[AdamW | SGD]) -> Parameter:
        name, buffer, group = tied.name, tied.buffer, 0
        if role == lib.PLI_TRAINED:
            groups = [
                i
                for i, x in enumerate(optimizers)
                if not x.where or any(x.where(*entry) for entry in tied.entries)
            ]
            if not groups:
                raise ArgumentError(f"{name}: no optimizer takes it, and it is not frozen")
            group = groups[0]
        options = sized("pli_parameter_options", role=role, group=group)
        check(lib.pli_train_state_add(self._pointer, encode(name), tensor_of(buffer), options))
        return Parameter(name, self._store._type(name), role == lib.PLI_MODEL_STATE)

    # ---- What it holds ----

    @property
    def params(self) -> Any:
        """The tree with NumPy copies. In a traced function it has the parameters themselves, so
        that each call sees their latest values."""
        return self._skeleton.build(lambda parameter: self._store[parameter.name])

    def gradient(self, name: str) -> Any:
        """The gradient of the mean loss before clipping, in the current or else the latest step."""
        copy = ffi.new("pli_tensor *")
        with self._call_lock.held():
            check(lib.pli_train_state_gradient(self._pointer, encode(name), copy))
        return adopted(copy)

    @property
    def info(self) -> dict[str, Any]:
        """Counts of steps and of bytes: see pli_train_state_info."""
        with self._call_lock.held():
            return read_info("pli_train_state_info", lib.pli_train_state_get_info, self._pointer)

    def set(self, *, group: int | None = None, **hyperparameters: float) -> None:
        """Sets `learning_rate`, `clip_norm` and the like, for one optimizer of the list or all."""
        with self._call_lock.held():
            for name, value in hyperparameters.items():
                which = choice("hyperparameter", name, _HYPERPARAMETERS)
                where = lib.PLI_ALL_GROUPS if group is None else group
                check(lib.pli_train_state_set(self._pointer, where, which, value))

    def get(self, name: str, *, group: int = 0) -> float:
        which, value = choice("hyperparameter", name, _HYPERPARAMETERS), ffi.new("double *")
        where = lib.PLI_ALL_GROUPS if name == "clip_norm" else group
        with self._call_lock.held():
            check(lib.pli_train_state_get(self._pointer, where, which, value))
        return float(value[0])

    # ---- Steps ----

    @contextlib.contextmanager
    def _call_locks(self) -> Iterator[None]:
        with self._call_lock.held(), self.cache._call_lock.held(), lock_of(self._ranks):
            yield

    def _run(
        self, function: Any, loss: Loss, args: Any, kwargs: Any, last: Any, training: bool = True
    ) -> Any:
        with self._call_locks():
            with before_collective(self._ranks if function == lib.pli_train_step else None):
                objective, call = self.cache._objective(
                    loss, self._skeleton, training, args, kwargs
                )
                batch, _held = objective.batch(call)
            status = function(self.cache._pointer, self._pointer, objective.pointer, batch, last)
            _finish(objective, call, status)
            if isinstance(last, int):
                return None
            objective.write_outside(call)
            return _result_of(last)

    def _step(self, function: Any, loss: Loss, args: Any, kwargs: Any) -> StepResult:
        training = function != lib.pli_evaluate_loss
        result: StepResult = self._run(
            function, loss, args, kwargs, sized("pli_step_result"), training
        )
        return result

    def step(self, loss: Loss, /, *args: Any, **kwargs: Any) -> StepResult:
        """Adds a batch's gradients to those accumulated, and updates the parameters."""
        return self._step(lib.pli_train_step, loss, args, kwargs)

    def accumulate(self, loss: Loss, /, *args: Any, **kwargs: Any) -> StepResult:
        """Only adds the gradients. Micro-batches are weighted by their targets."""
        return self._step(lib.pli_compute_gradients, loss, args, kwargs)

    def evaluate(self, loss: Loss, /, *args: Any, **kwargs: Any) -> StepResult:
        """The loss and statistics of one batch. It changes nothing."""
        return self._step(lib.pli_evaluate_loss, loss, args, kwargs)

    def warm_up(self, loss: Loss, /, *args: Any, **kwargs: Any) -> None:
        """Compiles the step for batches like this one, and runs nothing."""
        self._run(lib.pli_step_cache_warm_up, loss, args, kwargs, lib.PLI_PROGRAM_TRAIN)

    def apply(self) -> StepResult:
        """Updates the parameters from the gradients accumulated."""
        result = sized("pli_step_result")
        with self._call_locks():
            check(lib.pli_apply_gradients(self.cache._pointer, self._pointer, result))
            return _result_of(result)

    def discard_gradients(self) -> None:
        with self._call_lock.held():
            lib.pli_train_state_discard_gradients(self._pointer)

    def export(self, path: Path, loss: Loss, /, *args: Any, isa: str | None = None) -> None:
        """Writes `step(loss, *args)`, at all sizes, as a shared library (or as C source, for
        "step.c") with a header. Its state goes beside it, in "step.state.safetensors"."""
        state_path = state_path_of(path)
        text = None if isa is None else ffi.new("char[]", encode(isa))
        options = sized("pli_export_options", isa=text)
        with self._call_lock.held():
            call = Call(signature_of_batch(loss), args, {})
            objective = Objective(loss, self._skeleton, call, training=True)
            objective.exported = True
            batch, _held = objective.batch(call)
            status = lib.pli_export_train_step(
                self._pointer, objective.pointer, batch, path_of(path), path_of(state_path), options
            )
            _finish(objective, call, status)
        if captured := objective.captured(call):
            write_tensors(state_path, {**Store.load(state_path), **captured})

    # ---- Checkpoints ----

    def save(self, path: Path, note: bytes = b"") -> None:
        """Writes one file, whole or not at all. `note` is yours, say the position in the data."""
        with self._call_lock.held(), lock_of(self._ranks):
            with before_collective(self._ranks):
                arguments = path_of(path), ffi.from_buffer(note), len(note)
            check(lib.pli_train_state_save(self._pointer, *arguments))

    def load(self, path: Path) -> bytes:
        """Restores everything, hyperparameters too, and returns the note. The state must tie and
        freeze the same entries as the one that was saved."""
        length = ffi.new("size_t *")
        with self._call_lock.held(), lock_of(self._ranks):
            with before_collective(self._ranks):
                note = own(lib.pli_checkpoint_note(path_of(path), length), lib.pli_text_free)
            check(lib.pli_train_state_load(self._pointer, path_of(path)))
        return bytes(ffi.buffer(note, length[0]))
