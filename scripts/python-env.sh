#!/bin/sh
# Makes a Python environment once, and brings it up to date when its requirements change.
# Usage: python-env.sh FOLDER REQUIREMENTS [CONDA_PACKAGE...]
#
# Where micromamba is on PATH, the conda packages come from conda-forge: its CPU build of PyTorch
# is a fraction of the size of pip's, which brings CUDA. Otherwise pip installs everything.
# CONDA_PYTHON is the version of Python that comes with them.
set -eu

folder=$1
requirements=$2
shift 2
installed=$folder/installed-requirements.txt

if cmp -s "$requirements" "$installed" && [ -x "$folder/bin/python" ]; then exit 0; fi

echo "Setting up Python packages in $folder" >&2
if ! "$folder/bin/python" -m pip --version >/dev/null 2>&1; then
    if [ $# -gt 0 ] && command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$folder" --override-channels -c conda-forge \
            "python=${CONDA_PYTHON:-3.11}" pip "$@"
    else
        "$(dirname "$0")/install-packages.sh" python
        python3 -m venv "$folder"
    fi
fi
"$folder/bin/python" -m pip install --quiet --requirement "$requirements"
cp "$requirements" "$installed"
