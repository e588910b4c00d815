#!/bin/sh
# Usage: tidy.sh FILE...
# Runs clang-tidy on the C files among them. A header is checked through a file that includes it,
# which Ninja knows once build/ is built.
set -eu

includer() {
    ninja -C build -t deps | awk -v ending="/$1" '
        /^[^ ]/ { getline; source = $1 }
        source ~ /\.c$/ && substr($1, length($1) - length(ending) + 1) == ending { print source; exit }' |
        (cd build && xargs -r realpath --relative-to=..)
}

# The analyzer follows fewer paths through a function than by default, which would take half of CI.
for file; do
    case $file in
    *.c) echo "$file" ;;
    *.h) includer "$file" ;;
    esac
done | sort -u |
    xargs -r -n1 -P"$(nproc)" clang-tidy --quiet -p build --extra-arg=-fno-caret-diagnostics \
        --extra-arg=-Xclang --extra-arg=-analyzer-config --extra-arg=-Xclang --extra-arg=max-nodes=30000
