"""The runner of `make gpu-check`, with checks that end in every way."""

import os
import signal
import subprocess
import sys

from command import ROOT

sys.path.insert(0, str(ROOT))

from bench.support.checklist import Check, Checklist
from bench.support.harness import Skipped


def test_every_check_has_its_say_whatever_the_others_do():
    checklist = Checklist(600)

    def raises(name):
        raise TypeError("no such argument")

    def crashes(name):
        checklist.note(name, "so far")
        os.kill(os.getpid(), signal.SIGKILL)

    def lacks(name):
        raise Skipped("needs more")

    def has_parts(name):
        checklist.attempt("part", raises)
        checklist.require(name, 1, at_most=2)

    checklist.run(Check("hangs", 1, lambda _: subprocess.run(["sleep", "900"], check=True)), 6000)
    for check in (raises, crashes, lacks, has_parts):
        checklist.run(Check(check.__name__, 1, check), 1)
    assert checklist.rows == [
        ("hangs", "unfinished after 0 s", "FAILED"),
        ("raises", "TypeError: no such argument", "FAILED"),
        ("crashes", "so far", ""),
        ("crashes", "its process ended with -9", "FAILED"),
        ("lacks", "needs more", "skipped"),
        ("part", "TypeError: no such argument", "FAILED"),
        ("has_parts", "1, at most 2", "ok"),
    ]
    assert checklist.has_failed()
