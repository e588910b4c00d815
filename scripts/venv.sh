#!/bin/sh
# Usage: venv.sh FOLDER
# Installs the Python references of the tests there, and again whenever their pins change.
set -eu
venv=$1
pins=$(dirname "$0")/../tests/requirements.txt

cmp -s "$pins" "$venv/requirements.txt" && exit 0
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
echo "Installing PyTorch, transformers and the other references into $venv"
# Most of their modules are never imported, so none is compiled in advance.
"$venv/bin/python" -m pip install --quiet --no-cache-dir --no-compile --requirement "$pins"
cp "$pins" "$venv/requirements.txt"
