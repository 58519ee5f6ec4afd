"""All that the front uses of JAX's private state. It changes with JAX's releases, so one that has
not been tested is refused. pyproject.toml declares the same range."""

import functools
import operator
import re
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

OLDEST, NEWEST = (0, 10), (0, 12)


def check_version(text: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", text)[:2])) <= NEWEST:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
        raise ImportError(
            f"pliant.jax needs JAX {oldest} to {newest}, and this is {text}; "
            "`pip install 'pliant[jax]'` installs one in that range"
        )


check_version(jax.__version__)

from jax._src import array, config, core, sharding_impls, source_info_util  # noqa: E402
from jax._src.lax import convolution  # noqa: E402
from jax._src.lib import _jax, xla_client  # noqa: E402

Array = array.ArrayImpl


def settings() -> Hashable:
    """JAX's settings that change a trace, such as jax_enable_x64."""
    found: Hashable = config.trace_context()
    return found


def is_tracing() -> bool:
    """Whether a transformation of JAX, such as grad or jit, is in progress."""
    return not core.trace_state_clean()


def allow_symbolic_padding(is_allowed: Callable[[Any], bool]) -> None:
    """A convolution's primitive takes symbolic padding, which "SAME" with a stride gives it. But
    its gradient goes through a function that asks for numbers, and needs none."""

    def index(x: Any) -> Any:
        return x if is_allowed(x) else operator.index(x)

    convolution.operator = types.SimpleNamespace(**vars(operator) | {"index": index})


def source_line(equation: Any) -> str:
    return str(source_info_util.summarize(equation.source_info))


class Host:
    """Makes JAX arrays of host memory with no copy, in a fifth of the time of jax.device_put."""

    def __init__(self) -> None:
        self._devices = jax.local_devices(backend="cpu")[:1]
        self._sharding = sharding_impls.SingleDeviceSharding(self._devices[0])

    def array(self, aval: Any, memory: Any) -> Any:
        return xla_client.batched_device_put(aval, self._sharding, [memory], self._devices, False)


def release_memory() -> None:
    """JAX keeps the host memory of former arrays until it is asked to let go."""
    _jax.collect_garbage()


def replace(target: Any, other: Any) -> None:
    """Gives an array the memory of another of its type."""
    target._replace_with(other)


def words_of(keys: Any) -> Any:
    """jax.random.key_data, with no computation."""
    return keys._base_array


def keys_of(dtype: Any, words: Any) -> Any:
    """jax.random.wrap_key_data, with no computation."""
    return _key_array()(dtype._impl, words)


@functools.cache
def _key_array() -> Any:
    return type(jax.random.key(0))
