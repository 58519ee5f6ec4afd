"""Pliant and its peers in turn, on the same workloads. See docs/reference/performance.md."""

import sys

# Importing OpenVINO reports to its makers, unless this module is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
