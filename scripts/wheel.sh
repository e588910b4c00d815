#!/bin/sh
# Usage: wheel.sh TOOLS OUTPUT
# Writes the sdist to OUTPUT, and a wheel that is built from it and carries the libraries it needs.
# TOOLS is a virtual environment with build, auditwheel and patchelf.
set -eu
PATH=$(realpath "$1")/bin:$PATH
output=$2
plain=$(mktemp -d)
trap 'rm -r "$plain"' EXIT

python -m build --outdir "$plain" "$(dirname "$0")/.."
# MPI and CUDA have to be the machine's own, to match its launcher and its driver.
auditwheel repair --exclude 'libmpi*' --exclude 'libcublas*' --exclude 'libcuda*' \
    --wheel-dir "$output" "$plain"/*.whl
mv "$plain"/*.tar.gz "$output"
