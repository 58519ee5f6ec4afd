"""Pliant and its peers in turn, on the same workloads. See docs/performance.md."""
