"""Fixtures that run the built command, and the Python package, which tests import as `osp`."""

import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from command import BUILD, Command, json_lines

# The Python package of that build, here and in child processes.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = str(BUILD / "python")

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("memory") and "-fsanitize" in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("a sanitizer's own memory would be measured")


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def overspill(build):
    # Not under /tmp, which may be RAM: state is never spilled there.
    with tempfile.TemporaryDirectory(prefix="cache-", dir=build) as cache:
        yield Command(build / "overspill", Path(cache))


@pytest.fixture(scope="session")
def paced(build, overspill):
    """The command with the clock of support/paced_clock.c, by which draft tokens always pay."""
    return Command(build / "paced_overspill", overspill.cache)


@pytest.fixture(scope="session")
def forecast(build, overspill):
    """A dry run of the command with the clock of support/forecast_clock.c."""
    return functools.partial(Command(build / "forecast_overspill", overspill.cache), dry_run=True)


@pytest.fixture
def offload(build):
    """An empty folder to spill into. pytest's own may be kept in RAM."""
    with tempfile.TemporaryDirectory(prefix="offload-", dir=build) as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def drive(build, overspill):
    """Runs support/drivers/files.c."""
    return Command(build / "tests/drive_files", overspill.cache)


@pytest.fixture(scope="session")
def tokenize(build, overspill):
    """Runs support/drivers/rows.c on a path, or on a list of rows or a text as standard input."""
    driver = Command(build / "tests/drive_rows", overspill.cache)

    def run(model, rows, mode="stream", max_length=9999, memory=64 << 20, threads=2, status=0):
        if isinstance(rows, list):
            rows = json_lines(rows)
        path, text = ("-", rows) if isinstance(rows, str) else (rows, "")
        return driver(mode, model, path, max_length, memory, threads, input=text, status=status)

    return run


@pytest.fixture(scope="session")
def on(overspill):
    """The command on so many ranks: see support/launcher.py."""
    import launcher

    return launcher.ranks_of(overspill)


@pytest.fixture(scope="session")
def paced_on(paced):
    import launcher

    return launcher.ranks_of(paced)


@pytest.fixture
def python(overspill):
    """A fresh interpreter, which has not imported PyTorch."""
    return Command(sys.executable, overspill.cache)


@pytest.fixture
def open_engine(overspill):
    """The Python package's `initialize`, or another `opener`, closed after the test."""
    from overspill import initialize

    with contextlib.ExitStack() as engines:

        def open_one(folder, *arguments, opener=initialize, **options):
            defaults = {"offload_dir": overspill.cache, "progress": False, "threads": 2}
            return engines.enter_context(opener(folder, *arguments, **defaults | options))

        yield open_one


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A small model with a token for each byte."""
    import models  # late, since PyTorch takes seconds to import

    return models.with_byte_tokens(tmp_path_factory.mktemp("bytes") / "model")


@pytest.fixture
def text_model(model, tmp_path):
    """The same, where "#" ends a text."""
    folder = shutil.copytree(model, tmp_path / "text-model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "#"}')
    return folder
