"""Why a call runs padded, and telling the user so."""

import dataclasses
import sys
import threading
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ..._calls.stats import count
from ..._errors import UnsupportedError
from .._partition import FallbackWarning
from .weights import Storage

_PLIANT, _TORCH = f"{Path(__file__).parents[2]}/", f"{Path(torch.__file__).parent}/"


class Unpackable(Exception):
    """Running the call packed could give another result than the model's own."""


def model_line() -> str:
    """The line, outside PyTorch and Pliant, that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((_PLIANT, _TORCH)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else ""


@dataclasses.dataclass
class Options:
    """Those of one call of `optimize`, and what the modules that it has changed share."""

    storage: Storage
    strict: bool

    def __post_init__(self) -> None:
        # Tracing changes the model's configuration for a moment, so calls take turns.
        self.lock = threading.RLock()
        self._reported: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.storage, self.strict)

    def refuse(self, model: Any, method: str, why: Unpackable) -> None:
        """Raises if `strict`. Otherwise counts the call, and warns once of each reason."""
        name = f"{type(model).__name__}.{method}"
        if self.strict:
            raise UnsupportedError(f"{name} cannot run packed: {why}") from why
        count("fallback_ops")
        message = f"{name} runs padded, in PyTorch: {why}"
        if message not in self._reported:
            self._reported.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=4)
