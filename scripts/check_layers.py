"""Checks that each C file includes only what its layer may use. Usage: check_layers.py [ROOT]"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each may use those before it, and the core's public headers.
CORE_LAYERS = ["base", "sym", "formats", "kernels", "runtime", "graph", "passes", "emit", "compile"]
CORE_LAYERS += ["constants"]
CORE_HEADERS = [f"include/pliant{part}.h" for part in ("", "_cuda", "_deploy", "_explain")]
CORE_HEADERS += [f"include/pliant_{name}.h" for name in ("base", "store", "tensor_file")]
CORE_HEADERS += ["include/pliant_constants.h", "include/pliant_math.h", "include/fronts"]
CORE_HEADERS += ["include/pliant_recurrent.h", "include/pliant_conv.h", "include/pliant_sequence.h"]

# These see the core as a user does, apart from the containers and helpers in src/base.
NN_HEADERS = [*CORE_HEADERS, *(f"include/pliant_{name}.h" for name in ("kv", "ranks", "nn"))]
LIBRARY_HEADERS = {"nn": NN_HEADERS, "lm": [*NN_HEADERS, "include/pliant_lm.h"]}

# Within a library, too, each folder may use those before it.
NN_LAYERS = ["files", "layers", "kv", "distributed/mpi", "distributed", "train"]
LM_LAYERS = ["common", "fields", "text/template", "text/tokenizer", "text/chat", "hub"]
LM_LAYERS += ["data/readers", "data/layouts", "data", "network", "network/families", "models"]
LM_LAYERS += ["load/gguf", "load/gguf/architectures", "load", "save"]
LM_LAYERS += ["generate", "encode", "train", "serve"]
LIBRARY_LAYERS = {"nn": NN_LAYERS, "lm": LM_LAYERS}

PUBLIC_API_ONLY = ["include", "cli", "examples"]

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
INTRINSICS_HEADER = re.compile(r"\w*intrin\.h|arm_\w+\.h")
INSTRUCTION_SET_FILE = re.compile(r"src/kernels/isa_\w+\.[ch]")


def usable_from(source: Path) -> list[str] | None:
    """The folders and headers that a file may include, or None if it is in no layer."""
    top, layer = source.parts[:2]
    if top in PUBLIC_API_ONLY:
        return ["include", top]
    if layer in CORE_LAYERS:
        below = CORE_LAYERS[: CORE_LAYERS.index(layer) + 1]
        return [*CORE_HEADERS, *(f"src/{name}" for name in below)]
    folders = [f"src/{layer}/{name}" for name in LIBRARY_LAYERS.get(layer, [])]
    if str(source.parent) in folders:
        below = folders[: folders.index(str(source.parent)) + 1]
        return [*LIBRARY_HEADERS[layer], "src/base", *below]
    return None


def find_header(root: Path, source: Path, name: str) -> Path | None:
    """Where the compiler finds a header, or None for a system or generated one."""
    for folder in (source.parent, Path("include"), Path("src")):
        if (root / folder / name).is_file():
            return Path(os.path.normpath(folder / name))
    return None


def is_within(header: Path, usable: list[str]) -> bool:
    """A library's folders are layers each by itself, so a folder does not stand for those in it."""
    if header.parts[0] == "src" and header.parts[1] in LIBRARY_LAYERS:
        return str(header.parent) in usable
    return any(header.is_relative_to(place) for place in usable)


def check_file(root: Path, source: Path) -> Iterator[str]:
    usable = usable_from(source)
    if usable is None:
        yield f"{source}: is in no layer; list its folder in {Path(__file__).name}"
        return
    for number, line in enumerate((root / source).read_text("utf-8").splitlines(), start=1):
        include = INCLUDE.match(line)
        if not include:
            continue
        name = include[1]
        if INTRINSICS_HEADER.fullmatch(name) and not INSTRUCTION_SET_FILE.fullmatch(str(source)):
            yield f"{source}:{number}: {name} belongs in src/kernels/isa_* only"
        header = find_header(root, source, name)
        if header and not is_within(header, usable):
            yield f"{source}:{number}: includes {header}, but may use only {', '.join(usable)}"


def violations(root: Path) -> list[str]:
    return [
        violation
        for folder in ["src", *PUBLIC_API_ONLY]
        for path in sorted((root / folder).rglob("*.[ch]"))
        for violation in check_file(root, path.relative_to(root))
    ]


if __name__ == "__main__":
    found = violations(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent)
    sys.exit("\n".join(found) or None)
