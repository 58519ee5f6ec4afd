#!/bin/sh
# Prints the path of a Julia that can run the package: the one on PATH, or else conda-forge's, which
# it installs in FOLDER once.
# Usage: find-julia.sh FOLDER
set -eu

folder=$1
version=$(sed -n 's/^julia = "\(.*\)"/\1/p' "$(dirname "$0")/../julia/Project.toml")

for julia in "$(command -v julia || true)" "$folder/bin/julia"; do
    if "$julia" --startup-file=no --eval "exit(VERSION < v\"$version\")" 2>/dev/null; then
        echo "$julia"
        exit 0
    fi
done

if ! command -v micromamba >/dev/null; then
    echo "Install Julia $version or later (https://julialang.org/install), or micromamba." >&2
    exit 1
fi
echo "Installing Julia in $folder" >&2
micromamba create --yes --quiet --prefix "$folder" --override-channels -c conda-forge \
    "julia=$version" >&2
echo "$folder/bin/julia"
