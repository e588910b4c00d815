"""Notices and progress: on standard error, or else to a logger and a function."""

import contextlib
import logging
import re
import shutil
import sys
import time
from collections.abc import Callable

from .events import Progress

_TERMINAL_PERIOD_SECONDS = 0.1
_LOG_PERIOD_SECONDS = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a notice may quote a model's files


class Silent:
    def __init__(self, listener: Callable[[Progress], object] | None = None) -> None:
        self._listener = listener

    def notice(self, text: str) -> None:
        logging.getLogger("overspill").info("%s", text)

    def progress(self, progress: Progress) -> None:
        if self._listener:
            self._listener(progress)

    def loss(self, latest: float) -> None:
        pass

    def log(self, mean_loss: float) -> None:
        """Comes every `logging_steps`, just before that step's progress."""

    def finish(self) -> None:
        pass


class Screen(Silent):
    """A terminal gets one line that is redrawn, and anything else a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._plans_shown: set[str] = set()
        self._drawn = False
        self._loss = ""
        self._line_is_due = False
        self._start: tuple[Progress, float] | None = None  # of the current activity
        self._shown_at = 0.0

    def notice(self, text: str) -> None:
        # Each plan is shown once: a loop that trains and samples by turns plans again every round.
        heading = text.partition(":")[0]
        if heading in self._plans_shown:
            return
        if heading.startswith("Plan to "):
            self._plans_shown.add(heading)
        self._erase()
        self._write(_CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text) + "\n")

    def loss(self, latest: float) -> None:
        self._loss = f", loss {latest:.4f}"

    def log(self, mean_loss: float) -> None:
        self.loss(mean_loss)
        self._line_is_due = True

    def progress(self, progress: Progress) -> None:
        now = time.monotonic()
        is_due, self._line_is_due = self._line_is_due, False
        if not self._start or self._start[0].activity != progress.activity:
            self._start, self._shown_at = (progress, now), now
        terminal = _stderr_is_open() and sys.stderr.isatty()
        period = _TERMINAL_PERIOD_SECONDS if terminal else _LOG_PERIOD_SECONDS
        if now - self._shown_at < period and (terminal or not is_due):
            return
        self._shown_at = now
        line = self._describe(progress, self._start[0], now - self._start[1])
        if terminal:
            line = f"\r{line[: shutil.get_terminal_size().columns - 1]}\033[K"
        self._write(line if terminal else line + "\n")
        self._drawn = terminal

    def finish(self) -> None:
        self._erase()
        self._start = None

    def _describe(self, progress: Progress, first: Progress, seconds: float) -> str:
        shift, unit = (20, "MiB") if progress.unit == "bytes" else (0, progress.unit)
        total = f"/{progress.total >> shift}" if progress.total else ""
        line = f"{progress.activity} {progress.done >> shift}{total} {unit}"
        if unit == "steps":
            line += self._loss
        if progress.tokens > first.tokens:
            line += f", {(progress.tokens - first.tokens) / seconds:.1f} tokens/s"
        if first.done < progress.done < progress.total:
            left = seconds * (progress.total - progress.done) / (progress.done - first.done)
            line += f", {int(left) // 3600}:{int(left) // 60 % 60:02}:{int(left) % 60:02} left"
        return line

    def _erase(self) -> None:
        if self._drawn:
            self._write("\r\033[K")
        self._drawn = False

    def _write(self, text: str) -> None:
        """Not `print`, which without a standard error would use standard output, or raise."""
        if _stderr_is_open():
            with contextlib.suppress(OSError):
                print(text, end="", file=sys.stderr, flush=True)


def _stderr_is_open() -> bool:
    return sys.stderr is not None and not getattr(sys.stderr, "closed", False)
