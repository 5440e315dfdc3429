#!/bin/sh
# Creates an environment in folder $1 with the oldest supported torch.
set -eu

if command -v micromamba >/dev/null; then  # conda-forge has a CPU build, and the oldest Python too
    test -x "$1/bin/python" || micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
        python=3.10 'pytorch=2.6.0=cpu_generic*' pip
else  # PyPI's build includes CUDA, and takes 5 GB
    test -x "$1/bin/python" || "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/python" -m pip install --quiet torch==2.6.0
fi
