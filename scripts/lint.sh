#!/usr/bin/env bash
# Checks or formats all the source. `make lint` and `make format` set up what it needs.
# Usage: lint.sh check PYTHON_ENV BUILD JOBS | lint.sh format PYTHON_ENV
set -euo pipefail
cd "$(dirname "$0")/.."

mode=$1
tools=$2/bin

files_named() {
    find . \( -path './build*' -o -path './.*' -o -path ./shared -o -path ./gpu-prefix \) -prune -o -type f -name "$1" -print |
        sort
}
mapfile -t c_files < <(files_named '*.[ch]' && files_named '*.cuh')
mapfile -t python_outside_tests < <(files_named '*.py' | grep -v -e '^\./tests/' -e '/_ffi\.py$')

if [[ $mode == format ]]; then
    clang-format -i "${c_files[@]}"
    "$tools/ruff" check --quiet --select I --fix
    "$tools/ruff" format --quiet
    exit
fi

failed=()
check() {
    echo "lint: $1"
    "${@:2}" || failed+=("$1")
}

check "clang-format" clang-format --dry-run --Werror "${c_files[@]}"
check "ruff check" "$tools/ruff" check --quiet
check "ruff format" "$tools/ruff" format --quiet --diff
check "mypy" "$tools/mypy" --strict --no-error-summary "${python_outside_tests[@]}"
check "shellcheck" shellcheck scripts/*.sh tests/install/*.sh .ci/run
check "the layer check's tests" "$tools/python" -m unittest discover --quiet -s scripts
check "layers" "$tools/python" scripts/check_layers.py
# Headers, fragments among them, are checked where they are included.
check "clang-tidy" "$tools/python" scripts/tidy.py "$3" "$4" "$2/tidy-passes"

if ((${#failed[@]})); then
    printf 'lint: failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
