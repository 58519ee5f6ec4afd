"""NumPy's functions, and Python's max, min and len, on traced arrays."""
