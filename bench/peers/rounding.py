"""Symmetric rounding of matrices, for the peers whose graphs are built here."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rounding:
    bits: int
    group: int  # the most weights of a row that share a scale; 0 for the whole row

    def __str__(self) -> str:
        return f"int{self.bits}-{self.group or 'row'}"

    def levels(self, matrix: Any) -> tuple[Any, Any]:
        """Signed integers [rows, groups, group], and their f16 scales [rows, groups, 1]. As in
        Q4_0, a group's largest weight takes the lowest level, so that no level goes unused."""
        groups = matrix.reshape(len(matrix), -1, math.gcd(matrix.shape[1], self.group))
        largest = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
        lowest = -(1 << self.bits - 1)
        scales = (largest / lowest).astype(np.float16)
        levels = np.rint(groups / np.where(scales, scales, 1).astype(np.float32))
        return levels.clip(lowest, -lowest - 1).astype(np.int8), scales

    def values(self, matrix: Any) -> Any:
        levels, scales = self.levels(matrix)
        return (levels * scales.astype(np.float32)).reshape(matrix.shape)


def nibbles(levels: Any) -> Any:
    """The low four bits of each level, two in a byte along the last axis, with the first lowest."""
    low = levels.view(np.uint8) & 15
    return low[..., ::2] | low[..., 1::2] << 4
