#!/bin/sh
# Usage: lint.sh VENV FILE...
# Checks those files with every tool but clang-tidy. Includes and types are checked as a whole.
set -eu
tools=$1/bin
shift

c=$(printf '%s\n' "$@" | grep -E '\.(c|h|cu|cuh|cpp)$' || true)
python=$(printf '%s\n' "$@" | grep '\.py$' || true)

# shellcheck disable=SC2086 # no name has a space
[ -z "$c" ] || clang-format --dry-run --Werror $c
scripts/check-includes.sh
if [ -n "$python" ]; then
    # shellcheck disable=SC2086
    "$tools/ruff" format --check $python
    # shellcheck disable=SC2086
    "$tools/ruff" check $python
    "$tools/mypy"
fi
