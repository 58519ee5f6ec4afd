"""Turns the public headers into a module of cffi declarations, so that no copy is kept by hand.

Usage: generate_ffi.py OUTPUT HEADER...
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import cffi


def declarations(header: str) -> str:
    """What cffi can read of a header: its types, functions and integer constants."""
    text = re.sub(r"/\*.*?\*/|\\\n", " ", header, flags=re.DOTALL)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    constants = re.findall(r"^#define (PLI_\w+) \(?(-?\d+)\)?\s*$", text, flags=re.MULTILINE)
    text = re.sub(r"^#.*$|PLI_API|PLI_PRINTF\(.*?\)", "", text, flags=re.MULTILINE)
    return "".join(f"#define {name} {value}\n" for name, value in constants) + text


if __name__ == "__main__":
    ffi = cffi.FFI()
    for path in sys.argv[2:]:
        ffi.cdef(declarations(Path(path).read_text("utf-8")))
    ffi.set_source("pliant._ffi", None)
    with contextlib.redirect_stdout(io.StringIO()):
        ffi.emit_python_code(sys.argv[1])
    Path(sys.argv[1]).touch()
