"""Compares Pliant with other tools, its peers. See docs/reference/performance.md."""

import sys

# Importing OpenVINO reports to its makers, unless this module is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
