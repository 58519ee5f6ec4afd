#!/usr/bin/env bash
# Copies the libraries that `make gpu-check` links to a folder, for a machine that lacks them and
# has no network. Usage: gpu-prefix.sh FOLDER
set -euo pipefail

mkdir -p "$1/include" "$1/lib"
for package in libxxhash jansson cmocka; do
    name=${package#lib}
    # Not every package's pkg-config file names its folders.
    headers=$(pkg-config --variable=includedir "$package")
    libraries=$(pkg-config --variable=libdir "$package")
    libraries=${libraries:-$(dirname "$("${CC:-cc}" -print-file-name="lib$name.so")")}
    cp -L "${headers:-/usr/include}/$name"*.h "$1/include"
    cp -L "$libraries/lib$name".so* "$1/lib"
done
