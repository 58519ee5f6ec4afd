#!/usr/bin/env bash
# Checks the CUDA device with NVIDIA's own headers and compiler, and no GPU. They come from the
# toolkit if there is one, and else from NVIDIA's Python packages.
# Usage: test-cuda.sh BUILD JOBS PYTHON_ENV [CTEST_FLAG...]
set -euo pipefail
cd "$(dirname "$0")/.."

toolkit=${CUDA_HOME:-/usr/local/cuda}
if ! [[ -f $toolkit/include/cublasLt.h && -f $toolkit/lib64/libnvrtc.so.13 ]]; then
    scripts/python-env.sh "$3" tests/cuda/requirements.txt
    toolkit=$(echo "$3"/lib/python3*/site-packages/nvidia/cu13)
fi
shopt -s nullglob
nvrtc=("$toolkit"/lib*/libnvrtc.so.13)

"${CC:-cc}" -std=gnu11 -fsyntax-only -Isrc -isystem "$toolkit/include" tests/cuda/check_api.c
cd "$1"
STAND_IN_NVRTC=${nvrtc[0]} ctest -C cuda -L cuda --parallel "$2" --output-on-failure \
    --no-tests=error "${@:4}"
