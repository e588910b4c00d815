"""Runs the built programs. conftest.py gives them to tests as fixtures.

    result = overspill("eval", folder, "--data", path, memory="64MiB")
    result.rows[0]["loss"], result.peak_bytes
    overspill("eval", folder, status=2).stderr

$OVERSPILL_BUILD names the build folder, `build` by default.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("OVERSPILL_BUILD", ROOT / "build")).resolve()
PATIENCE_SECONDS = 600  # for a wait that says what hung, before the time limit of the test
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))


@dataclasses.dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str
    peak_bytes: int  # resident, as the kernel counts it; mark tests that look at it `memory`

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


class Process(subprocess.Popen):
    def __exit__(self, failure, *details):
        if failure:  # or a failed test would wait for the end of a long run
            self.kill()
        super().__exit__(failure, *details)

    def files_in(self, folder):
        """The status of each that is open. Spill files have no names, but they are found so."""
        found = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # closed meanwhile
                if link.readlink().parent == folder:
                    found.append(link.stat())
        return found


@dataclasses.dataclass
class Command:
    """Arguments may be paths or numbers. `max_steps=3` is `--max-steps 3`; True is a switch."""

    program: Path
    cache: Path  # holds the default offload folder

    def line(self, *arguments, **flags):
        words = [self.program, *arguments]
        for name, value in flags.items():
            words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
        return [str(word) for word in words]

    def environment(self, changes=None):
        hub = {"HF_HOME": USER_CACHE / "huggingface"}  # downloads are worth keeping
        merged = hub | dict(os.environ) | {"XDG_CACHE_HOME": self.cache} | (changes or {})
        return {name: str(value) for name, value in merged.items() if value is not None}

    def __call__(self, *arguments, status=0, input="", env=None, wrapper=(), **flags):
        """Runs to the end, and checks the exit status unless `status` is None."""
        # A child of this process would inherit its peak; one of GNU time's starts afresh.
        with tempfile.NamedTemporaryFile("r") as peak:
            timer = ["time", "--quiet", "--format=%M", f"--output={peak.name}"]
            words = [*timer, *map(str, wrapper), *self.line(*arguments, **flags)]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            with subprocess.Popen(
                words, env=self.environment(env), process_group=0, **pipes
            ) as job:
                try:
                    printed, said = job.communicate(input.encode())
                except BaseException:  # the time limit or Ctrl-C, which no child may outlive
                    os.killpg(job.pid, signal.SIGKILL)
                    raise
            peak_bytes = int(peak.read()) * 1024
        result = Result(job.returncode, printed.decode(), said.decode(), peak_bytes)
        assert "Sanitizer" not in result.stderr, result.stderr
        assert "runtime error:" not in result.stderr, result.stderr
        assert status in (None, result.returncode), f"exit {result.returncode}: {result.stderr}"
        return result

    def start(self, *arguments, env=None, stderr=subprocess.PIPE, **flags):
        """A running process with pipes of text, for tests that signal it."""
        return Process(
            self.line(*arguments, **flags),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=self.environment(env),
            text=True,
        )

    def start_paced(self, *arguments, **flags):
        """The same, but it waits at its second message after the last that the test has read."""
        ours, theirs = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)  # each write takes a whole page
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)
        process = self.start(*arguments, stderr=theirs, **flags)
        os.close(theirs)
        process.stderr = os.fdopen(ours)
        return process


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def script(text):
    """The arguments with which Python runs this text."""
    return ["-c", "import sys\nimport overspill\n" + textwrap.dedent(text)]


def run(*words, **keywords):
    """The output of a program that must succeed."""
    done = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, check=False, **keywords
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read_until(stream, text):
    for line in stream:
        if text in line:
            return
    pytest.fail(f"the command ended without saying {text!r}")


def errors_in(text):
    return [line for line in text.splitlines() if line.startswith("overspill: ")]
