#!/bin/sh
# Checks that each folder includes only what the table in docs/architecture.md lets it use.
set -eu
cd "$(dirname "$0")/.."

# shellcheck disable=SC2046 # no name has a space
awk '
function complain(text) { print FILENAME ":" FNR ": " text; failed = 1 }
function exists(path,   line, found) { found = (getline line < path) >= 0; close(path); return found }

FILENAME ~ /\.md$/ {
    if (split($0, cell, "|") != 5 || cell[2] !~ /\/`/) next
    may_use = cell[4] ~ /all above/ ? above : cell[4]
    gsub(/,/, " ", may_use)
    for (count = split(cell[2], name, "`"); count > 1; count -= 2) {
        folder = name[count - 1]
        gsub(/^src\/|\/$/, "", folder)
        allowed[folder] = " " folder " " may_use " "
        above = above " " folder
    }
    next
}

FNR == 1 {
    split(FILENAME, part, "/")
    folder = part[1] == "src" ? part[2] : part[1]
    if (!(folder in allowed)) complain("its folder is not in the table of docs/architecture.md")
}

/^[ \t]*#[ \t]*include/ && split($0, quoted, /["<>]/) > 2 {
    header = used = quoted[2]
    sub(/\/.*/, "", used)
    if (header ~ /\.\./)
        complain(header " is not named from src/")
    else if (exists("src/" header) && !index(allowed[folder], " " used " "))
        complain(folder " may not use " used)
}

END { exit failed }
' docs/architecture.md $(find src cli python -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
