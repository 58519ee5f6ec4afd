"""The C library as Python sees it: its functions, graphs, formats and array types."""
