"""What the tests of the Python package share. They name it `osp`: `overspill` is the command."""

import contextlib
import subprocess
import sys
import textwrap

import models
import pytest
from conftest import Command
from test_cli import model  # noqa: F401

import overspill as osp


@pytest.fixture
def open_engine(overspill):
    """`osp.initialize`, or another `opener`, closed after the test."""
    with contextlib.ExitStack() as engines:

        def open_one(folder, *arguments, opener=osp.initialize, **options):
            defaults = {"offload_dir": overspill.cache, "progress": False, "threads": 2}
            return engines.enter_context(opener(folder, *arguments, **defaults | options))

        yield open_one


@pytest.fixture
def text_model(model, tmp_path):  # noqa: F811
    """A token for each byte, of which "#" ends a text."""
    folder = models.copy(model, tmp_path / "text-model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "#"}')
    return folder


@pytest.fixture
def python(overspill):
    """A fresh interpreter, which has not imported PyTorch."""
    return Command(sys.executable, overspill.cache)


def script(text):
    return ["-c", "import sys\nimport overspill\n" + textwrap.dedent(text)]


def run(*words, **keywords):
    """The output of a program that must succeed."""
    done = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, check=False, **keywords
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
