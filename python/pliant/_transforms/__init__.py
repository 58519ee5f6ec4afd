"""Functions that take functions: jit, gradients, loops and conditions."""
