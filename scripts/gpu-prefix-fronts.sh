#!/usr/bin/env bash
# Adds to a folder of gpu-prefix.sh what `make gpu-check` needs for the server, Python and Julia.
# Usage: gpu-prefix-fronts.sh FOLDER BUILD PYTHON VERSION_OF_THE_OTHER_PYTHON
set -euo pipefail

rm -rf "$1"/{server,python,julia}
mkdir -p "$1"/{server,julia}

# The server opens libmicrohttpd at run time, which brings its own libraries.
headers=$(pkg-config --variable=includedir libmicrohttpd)
cp -L "${headers:-/usr/include}/microhttpd.h" "$1/include"
library=$("${CC:-cc}" -print-file-name=libmicrohttpd.so.12)
ldd "$library" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread)\.so/ { print $3 }' |
    xargs cp -L -t "$1/server" "$library"

# NumPy comes with the other machine's PyTorch.
"$3" -m pip install --quiet --no-compile --no-deps --only-binary :all: --python-version "$4" \
    --target "$1/python" "$2"/dist/*.whl \
    cffi pycparser ml_dtypes pytest iniconfig packaging pluggy pygments

cp -P "$2"/lib/libpliant{,_lm}.so* "$1/julia"
