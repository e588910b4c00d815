#!/bin/sh
# Checks that each folder includes only what the table in docs/architecture.md lets it use, and that
# only src/base, src/io and cli/linux.c reach past C11 and POSIX.
set -eu
cd "$(dirname "$0")/.."

# shellcheck disable=SC2046 # no name has a space
awk '
function complain(text) { print FILENAME ":" FNR ": " text; failed = 1 }
function exists(path,   line, found) { found = (getline line < path) >= 0; close(path); return found }

BEGIN {
    standard = "assert|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|stdalign" \
        "|stdarg|stdatomic|stdbool|stddef|stdint|stdio|stdlib|stdnoreturn|string|time|wchar|wctype"
    posix = "dirent|dlfcn|fcntl|fnmatch|glob|iconv|langinfo|libgen|netdb|poll|pthread|pwd|regex" \
        "|sched|spawn|strings|termios|unistd|arpa/inet|netinet/(in|tcp)" \
        "|sys/(mman|resource|select|socket|stat|statvfs|time|types|uio|un|utsname|wait)"
    compilers = "arm_neon|cpuid|immintrin"
    libraries = "cublas.*|cuda.*|curl/curl|histedit|json|microhttpd|mpi|nettle/.*|overspill|pcre2|utf8proc|xxhash"
    portable = "^(" standard "|" posix "|" compilers "|" libraries ")[.]h$"
}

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
    may_use_linux = folder == "base" || folder == "io" || FILENAME == "cli/linux.c"
}

!may_use_linux && /"\/(proc|sys)\/|define[ \t]+_(GNU|DEFAULT)_SOURCE/ {
    complain("only src/base and src/io may rely on Linux or glibc")
}

/^[ \t]*#[ \t]*include/ && split($0, quoted, /["<>]/) > 2 {
    header = used = quoted[2]
    sub(/\/.*/, "", used)
    if (header ~ /\.\./)
        complain(header " is not named from src/")
    else if (exists("src/" header) && !index(allowed[folder], " " used " "))
        complain(folder " may not use " used)
    else if (/include[ \t]*</ && !may_use_linux && !exists("src/" header) && header !~ portable)
        complain(header " is not of C11, POSIX or a known library; call it from src/base or src/io")
}

END { exit failed }
' docs/architecture.md $(find src cli python -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
