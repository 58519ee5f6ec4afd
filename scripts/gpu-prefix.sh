#!/usr/bin/env bash
# Copies the libraries that `make gpu-check` links to a folder, for a machine that lacks them and
# has no network. Usage: gpu-prefix.sh FOLDER
set -euo pipefail

mkdir -p "$1/include" "$1/lib"
for package in libxxhash jansson cmocka; do
    name=${package#lib}
    cp -L "$(pkg-config --variable=includedir "$package")/$name"*.h "$1/include"
    cp -L "$(pkg-config --variable=libdir "$package")/lib$name".so* "$1/lib"
done
