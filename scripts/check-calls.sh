#!/bin/sh
# Checks that no files of the engine's parts call each other in a circle. Includes cannot show that
# within a folder, or through the public header.
# Usage: check-calls.sh "OBJECT;OBJECT;...", of which those from other folders are left out.
set -eu

calls=$(echo "$1" | tr ';' '\n' |
    grep -E '/src/(settings|runtime|loading|placing|requests|jobs|engine)/[^/]*$' |
    xargs -d '\n' nm --print-file-name --portability --extern-only | awk -F ': ' '
{ file = $1; gsub(/^.*\/src\/|\.o$/, "", file); split($2, symbol, " ") }
symbol[2] == "U" { caller[++count] = file; called[count] = symbol[1] }
symbol[2] == "T" { home[symbol[1]] = file }
END { for (i = 1; i <= count; i++) if (called[i] in home) print caller[i], home[called[i]] }')

: "${calls:?there are none, so the objects are the wrong ones}"
echo "$calls" | tsort >/dev/null
