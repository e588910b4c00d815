"""Checks that must all have their say within a fixed time, whatever becomes of any one."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

from bench.support.harness import Failed, Skipped


class Check(NamedTuple):
    name: str
    share: float  # of the time, beside the others'
    run: Callable[[str], object]  # is given its name


class Checklist:
    """Each check has a process of its own, so that a crash, a hang or a spoilt CUDA context ends
    only that one. Its rows are kept as they come. The parent must not have begun to use CUDA."""

    def __init__(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.end = self.start + seconds
        self.rows: list[tuple[str, str, str]] = []
        self._parent: Connection | None = None

    def note(self, name: str, result: str, verdict: str = "") -> None:
        if self._parent:
            self._parent.send((name, result, verdict))
            return
        self.rows.append((name, result, verdict))
        print(
            f"{time.monotonic() - self.start:4.0f} s  {name}: {result} {verdict}", file=sys.stderr
        )

    def confirm(self, name: str, result: str, holds: bool) -> None:
        self.note(name, result, "ok" if holds else "FAILED")

    def require(self, name: str, value: float, at_most: float) -> None:
        self.confirm(name, f"{value:.3g}, at most {at_most:g}", value <= at_most)

    def aim(self, name: str, value: float, at_least: float) -> None:
        self.note(name, f"{value:.2f}, target {at_least}", "met" if value >= at_least else "MISSED")

    def attempt(self, name: str, part: Callable[..., object], *arguments: object) -> None:
        """A part of a check, which the rest can do without."""
        try:
            part(name, *arguments)
        except (Skipped, ImportError) as cause:
            self.note(name, str(cause), "skipped")
        except Exception as failure:
            told = str(failure) if isinstance(failure, Failed) else traceback.format_exc()
            print(told, file=sys.stderr)
            self.note(name, told.strip().splitlines()[-1][:100], "FAILED")

    def _be_child(self, check: Check, parent: Connection) -> None:
        os.setpgid(0, 0)  # so that the programs it starts can be ended with it
        self._parent = parent
        self.attempt(check.name, check.run)

    def run(self, check: Check, later_shares: float) -> None:
        """It may take twice its share of the time that is left, since most need less."""
        left = max(self.end - time.monotonic(), 0)
        seconds = left * min(2 * check.share / (check.share + later_shares), 1)
        deadline = time.monotonic() + seconds
        rows, to_parent = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=self._be_child, args=(check, to_parent)
        )
        child.start()
        to_parent.close()
        os.setpgid(child.pid, child.pid)  # whichever of the two comes first
        try:
            while rows.poll(max(deadline - time.monotonic(), 0)):
                self.note(*rows.recv())
            self.note(check.name, f"unfinished after {seconds:.0f} s", "FAILED")
        except EOFError:
            child.join(5)
            if child.exitcode:
                self.note(check.name, f"its process ended with {child.exitcode}", "FAILED")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join(5)

    def has_failed(self) -> bool:
        return any(verdict == "FAILED" for *_, verdict in self.rows)

    def table(self) -> str:
        widths = [max(len(row[column]) for row in self.rows) for column in (0, 1)]
        return "\n".join(
            f"{name:{widths[0]}}  {result:{widths[1]}}  {verdict}".rstrip()
            for name, result, verdict in self.rows
        )
