import os

# XLA only gives the expected values here, and most of these tests' time is its compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
