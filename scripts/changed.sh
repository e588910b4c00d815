#!/bin/sh
# Usage: changed.sh [BASE]
# Lists the files that are new or differ from BASE, committed or not. By default BASE is where this
# branch left main, or on main itself where that left origin's.
set -eu
branch=$(git branch --show-current)
trunks=$(git for-each-ref --format='%(refname)' refs/heads/main refs/remotes/origin/main |
    grep -vx "refs/heads/$branch" || echo HEAD)
# shellcheck disable=SC2086 # a list of words
base=$(git merge-base HEAD ${1:-$trunks})
git diff --name-only --diff-filter=d "$base"
git ls-files --others --exclude-standard
