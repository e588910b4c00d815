#!/bin/sh
# Usage: packages.sh check|install GROUP...
# Finds the system packages that are missing. `install` gets them with apt; `check`, or a system
# without apt, names them and fails.
set -eu
mode=$1
shift

has_libfuzzer() {
    ls "$(clang -print-runtime-dir)"/libclang_rt.fuzzer*
}

# Group, Debian package, and a command that succeeds once it is there.
table() {
    cat <<'END'
build build-essential       command -v cc
build cmake                 command -v cmake
build ninja-build           command -v ninja
build pkg-config            command -v pkg-config
build libjson-c-dev         pkg-config json-c
build libpcre2-dev          pkg-config libpcre2-8
build libutf8proc-dev       pkg-config libutf8proc
build libcurl4-openssl-dev  pkg-config libcurl
build libxxhash-dev         pkg-config libxxhash
build nettle-dev            pkg-config nettle
build zlib1g-dev            pkg-config zlib
build libzstd-dev           pkg-config libzstd
build libedit-dev           pkg-config libedit
build libmicrohttpd-dev     pkg-config libmicrohttpd
demo  ca-certificates       test -d /etc/ssl/certs
demo  jq                    command -v jq
test  libcmocka-dev         pkg-config cmocka
test  libopenmpi-dev        command -v mpicc
test  openmpi-bin           command -v mpirun
test  iproute2              command -v ip
test  time                  env time --version
test  util-linux-extra      command -v fincore
test  python3-venv          python3 -m ensurepip --version
test  ccache                command -v ccache
test  zstd                  command -v zstd
test  git                   command -v git
test  curl                  command -v curl
test  jq                    command -v jq
test  groff-base            command -v groff
test  zsh                   command -v zsh
test  fish                  command -v fish
wheel python3-venv          python3 -m ensurepip --version
bench libaio-dev            test -e /usr/include/libaio.h
arm   gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
arm   libc6-dev-arm64-cross test -e /usr/aarch64-linux-gnu/include/stdio.h
arm   qemu-user             command -v qemu-aarch64
fuzz  clang                 command -v clang
fuzz  libclang-rt-dev       has_libfuzzer
fuzz  llvm                  command -v llvm-symbolizer
lint  clang-format          command -v clang-format
lint  clang-tidy            command -v clang-tidy
END
}

missing=$(table | while read -r group package probe; do
    case " $* " in *" $group "*) $probe >/dev/null 2>&1 || printf ' %s' "$package" ;; esac
done)
[ -n "$missing" ] || exit 0

echo "Missing packages, by their Debian names:$missing" >&2
if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents, then try again." >&2
    exit 1
elif [ "$mode" = check ]; then
    echo "'make setup' installs them." >&2
    exit 1
fi

as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
$as_root apt-get update -q
# shellcheck disable=SC2086 # a list of words
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
