"""A jitted function as a differentiable operation of PyTorch or JAX."""
