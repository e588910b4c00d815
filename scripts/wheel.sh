#!/bin/sh
# Usage: wheel.sh TOOLS OUTPUT
# Writes the sdist to OUTPUT, and a wheel that is built from it and carries the libraries it needs.
# TOOLS is a virtual environment with build, auditwheel and patchelf.
set -eu
PATH=$(realpath "$1")/bin:$PATH
output=$2
scripts=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

python -m build --outdir "$work" "$scripts/.."
# MPI and CUDA have to be the machine's own, to match its launcher and its driver.
auditwheel repair --exclude 'libmpi*' --exclude 'libcublas*' --exclude 'libcuda*' \
    --wheel-dir "$work/repaired" "$work"/*.whl
mkdir -p "$output"
python "$scripts/add_licenses.py" "$work"/repaired/*.whl "$output"
mv "$work"/*.tar.gz "$output"
