"""What users install: `cmake --install`, a wheel, an sdist and a git URL."""

import dataclasses
import os
import re
import sys
import tarfile
from pathlib import Path

import models
import pytest
from command import ROOT, Command, run

SYSTEM_LIBRARIES = r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|resolv|z|gcc_s)\.so"


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """An installation that has been moved, so that no path in it can be absolute."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_make_install_expands_a_tilde_and_does_not_configure_again(tmp_path):
    """Under sudo, configuring leaves a build folder in which the user's next `make` fails."""
    (tmp_path / "build").mkdir()
    (tmp_path / "build/build.ninja").touch()
    words = ["--dry-run", "-f", ROOT / "Makefile", "install", "PREFIX=~/.local"]
    commands = run("make", *words, cwd=tmp_path)
    assert f'--prefix "{Path.home()}/.local"' in commands
    assert "cmake -B" not in commands


def library_in(prefix):
    return next(prefix.rglob("liboverspill.so"))


@pytest.mark.quick
def test_the_library_is_versioned_and_exports_just_its_header(build, prefix):
    library = library_in(prefix)
    assert "[liboverspill.so.0]" in run("readelf", "--dynamic", library)
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    header = (prefix / "include/overspill.h").read_text()
    assert set(exported) == set(re.findall(r"\b(osp_\w+)\(", header))
    modules = {path.name for path in library.parent.glob("liboverspill-*.so")}
    assert modules == {path.name for path in build.glob("liboverspill-*.so")}


def test_the_command_finds_its_modules(on, prefix):
    installed = dataclasses.replace(on(2), program=prefix / "bin/overspill")
    scores = installed("eval", models.folder("llama"), data="-", input='{"input_ids": [1, 2, 3]}')
    assert [score["tokens"] for score in scores.rows] == [2]


def test_the_c_example_builds_against_it(overspill, prefix, text_model, tmp_path):
    source, folder = ROOT / "examples/embed.c", library_in(prefix).parent
    search = os.environ | {"PKG_CONFIG_PATH": str(folder / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "overspill", env=search).split()
    run("cc", source, *flags, f"-Wl,-rpath,{folder}", "-o", tmp_path / "embed")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(embed C)
        find_package(overspill 0.1 REQUIRED)
        add_executable(embed "{source}")
        target_link_libraries(embed overspill::overspill)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    for program in (tmp_path / "embed", tmp_path / "build/embed"):
        assert str(prefix) in run("ldd", program)
        assert "step 3" in Command(program, overspill.cache)(text_model, tmp_path / "tuned").stdout


def flags_of(prefix, command):
    return set(re.findall(r"(?m)^  (--[\w-]+)", run(prefix / "bin/overspill", command, "--help")))


@pytest.mark.quick
def test_the_man_page_has_every_flag(prefix):
    page = prefix / "share/man/man1/overspill.1"
    assert not run("sh", "-c", 'groff -man -ww -z "$0" 2>&1', page)
    text = run("groff", "-man", "-Tascii", "-P-cbou", page)
    for command in ("generate", "train", "eval", "chat", "serve", "tokenize", "merge"):
        section = re.search(rf"(?ms)^   {command}$(.*?)^ {{0,3}}\w", text)[1]
        assert set(re.findall(r"(?m)^ {7}(--[\w-]+)", section)) == flags_of(prefix, command)


def in_bash(prefix, line):
    ask = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _overspill overspill "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
    file = prefix / "share/bash-completion/completions/overspill"
    return run("bash", "-c", ask, file, *line.split(" ")).split()


def in_fish(prefix, line):
    file = prefix / "share/fish/vendor_completions.d/overspill.fish"
    ask = "source $argv[1]; complete --do-complete $argv[2]"
    return re.findall(r"(?m)^\S+", run("fish", "--no-config", "-c", ask, file, line))


def in_zsh(prefix, line):
    """zsh completes only in a terminal. Ctrl-X * is bound to put every match on the line."""
    ask = r"""zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell "fpath=(${(q)0} \$fpath); autoload compinit; compinit -u -D; bindkey -e"
        zpty -w shell 'overspill() { print -r -- ${(U):-begin} "$@" ${(U):-end} }'
        zpty -w shell 'zle -C all complete-word _generic; bindkey "^X*" all'
        zpty -w shell 'zstyle ":completion:all:*" completer _all_matches _complete'
        zpty -w shell 'zstyle ":completion:all:*" insert true'
        zpty -w shell "$1"$'\C-x*'
        zpty -r shell output '*BEGIN*END*'; print -r -- $output"""
    printed = run("zsh", "-f", "-c", ask, prefix / "share/zsh/site-functions", line)
    words = re.search(r"BEGIN(.*)END", printed, re.S)[1].split()
    return [word.rstrip("=") for word in words[line.count(" ") - 1 :]]


@pytest.mark.parametrize("complete", [in_bash, in_fish, in_zsh])
def test_shells_complete_commands_flags_and_choices(prefix, complete):
    assert set(complete(prefix, "overspill t")) == {"train", "tokenize"}
    for command in ("train", "chat"):
        offered = set(complete(prefix, f"overspill {command} model --"))
        assert offered - {"--help"} == flags_of(prefix, command)
    assert set(complete(prefix, "overspill eval model --quantize i")) == {"int8", "int4"}


@pytest.mark.parametrize("complete", [in_bash, in_fish, in_zsh])
def test_shells_offer_a_gguf_file_as_a_model(prefix, complete, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.gguf").touch()
    for line in ("overspill chat sm", "overspill chat model --draft sm"):
        assert complete(prefix, line) == ["small.gguf"]


def check_installation(overspill, requirement, folder, text_model, environment):
    """Fine-tunes and generates, from Python and with the command, in a new environment."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", requirement, env=environment)
    packages = next(folder.glob("lib/*/site-packages"))
    installed = {path.name.split("-")[0] for path in packages.glob("*.dist-info")}
    assert installed == {"overspill", "numpy", "cffi", "pycparser"}
    assert (packages / "overspill/py.typed").exists()

    python, command = (
        Command(folder / "bin" / name, overspill.cache) for name in ("python", "overspill")
    )
    alone, tuned = {"PYTHONPATH": None}, folder / "tuned"
    printed = python(ROOT / "examples/fine_tune.py", text_model, tuned, env=alone).stdout
    flags = {"prompt": "Keeper's log, day 25:", "max_new_tokens": 32}
    expected = overspill("generate", tuned, **flags).stdout
    assert printed.split("\n", 1)[1] == expected
    assert command("generate", tuned, env=alone, **flags).stdout == expected
    command("generate", env=alone, status=2)
    models.load(tuned)
    return packages


def check_licenses(packages):
    (folder,) = packages.glob("overspill-*.dist-info/licenses/bundled")
    texts = {
        library.name.split("-")[0]: (folder / f"{library.name}.txt").read_text()
        for library in packages.glob("overspill.libs/*")
    }
    assert "Daniel Stenberg" in texts["libcurl"]
    assert "Yann Collet" in texts["libxxhash"]
    assert "Niels Möller" in texts["libnettle"]
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in (folder / "LGPL-3").read_text()


def test_pip_installs_a_wheel_made_from_the_sdist_and_a_git_url(overspill, text_model, tmp_path):
    """Both builds are laid out like that of `make test`, so ccache has their objects."""
    environment = os.environ | {
        "PYTHONPATH": "",
        "TMPDIR": str(tmp_path),
        "CC": os.environ.get("CC", "cc"),
        "CCACHE_BASEDIR": str(tmp_path),
        "CCACHE_NOHASHDIR": "1",
        "CMAKE_C_COMPILER_LAUNCHER": "ccache",
        "SKBUILD_BUILD_DIR": "build",
        "CMAKE_ARGS": "-DOVERSPILL_CUDA=OFF",
    }
    dist = tmp_path / "dist"
    run(ROOT / "scripts/wheel.sh", sys.prefix, dist, env=environment)
    (wheel,) = dist.glob("overspill-*-py3-none-manylinux*.whl")
    packages = check_installation(overspill, wheel, tmp_path / "wheel", text_model, environment)
    assert not list(packages.glob("overspill.libs/libmpi*"))
    check_licenses(packages)
    for file in ("bin/overspill", "lib/liboverspill.so.0"):
        for line in run("ldd", packages / "overspill" / file).splitlines():
            assert str(packages) in line or re.search(SYSTEM_LIBRARIES, line), line

    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path, filter="data")
        source = tmp_path / Path(sdist.getnames()[0]).parts[0]
    (source / "PKG-INFO").unlink()
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *words)
    check_installation(
        overspill, f"git+{source.as_uri()}", tmp_path / "git", text_model, environment
    )
