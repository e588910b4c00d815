"""An `osp_engine *` and its rules: one call at a time, in the process that opened it.

The library calls back at every point where it can stop. Python runs its signal handlers then, so
Ctrl-C is like any other exception in a callback: the job is asked to stop, and the exception is
raised again once the library has returned.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from . import _reader
from ._display import Silent
from ._native import call, ffi, from_c, lib, to_c
from ._options import native_options
from .errors import UsageError
from .events import Evaluation, Progress, Step


class Job:
    """The listeners of one call, and whether it should end."""

    def __init__(
        self,
        on_step: Iterable[Callable[[Step], object]] = (),
        on_row: Iterable[Callable[[dict[str, Any]], object]] = (),
        on_text: Callable[[str], object] | None = None,
        on_evaluation: Iterable[Callable[[Evaluation], object]] = (),
    ) -> None:
        self.on_step, self.on_row, self.on_text = list(on_step), list(on_row), on_text
        self.on_evaluation = list(on_evaluation)
        self.takes_calls = False  # it is between two steps, where its listeners may use the engine
        self.outer: Job | None = None  # whose listener made this call
        self.stopped = False
        self.failure: BaseException | None = None
        self.borrowed: list[object] = []  # what the library points into until the call returns


class _Source:
    def __init__(self, lines: Iterator[bytes]) -> None:
        self.lines, self.latest = lines, ffi.NULL


class Session:
    def __init__(self, display: Silent) -> None:
        self.handle = ffi.NULL
        self._display = display
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._caller: int | None = None  # the thread that holds the lock
        self._job = Job()
        self._callbacks = {
            "notice": self._callback("void(void *, char *)", self._notice),
            "progress": self._callback("void(void *, osp_progress *)", self._progress),
            "step": self._callback("void(void *, osp_step *)", self._loss),
            "should_stop": self._callback("bool(void *)", self._should_stop, if_it_raises=True),
        }
        self._training_callbacks = {
            "step": self._callback("void(void *, osp_logged_step *)", self._step),
            "evaluation": self._callback("void(void *, osp_evaluation *)", self._evaluation),
            "log": self._callback("void(void *, osp_logged_step *)", self._log),
        }
        self._row_callback = self._callback("bool(void *, char *)", self._row)
        self._text_callback = self._callback("bool(void *, char *, size_t)", self._text)
        self._next_callback = self._callback("bool(void *, char **)", self._next)

    def open(self, model: str, options: Mapping[str, object]) -> None:
        observer = ffi.new("osp_observer *", self._callbacks)
        options = {"dataset_reader": _reader.command(), **options}
        with native_options(options) as native, self._turn(Job()):
            self.handle = call(lib.osp_open, to_c(model), native, observer)
            lib.osp_set_callbacks(self.handle, ffi.new("osp_callbacks *", self._training_callbacks))

    def close(self) -> None:
        """Stops another thread's call first. A forked child has nothing of its own to close."""
        if os.getpid() != self._process:
            return
        if self._caller == threading.get_ident():
            raise UsageError("an engine cannot be closed from its own callback; use stop()")
        while not self._lock.acquire(timeout=0.01):
            self.stop()
        try:
            handle, self.handle = self.handle, ffi.NULL
            lib.osp_close(handle)
        finally:
            self._lock.release()

    def stop(self) -> None:
        job = self._job
        job.stopped = (job.outer or job).stopped = True

    @contextlib.contextmanager
    def use(self, job: Job | None = None) -> Iterator[Any]:
        """Gives the handle to one caller, for the length of a `with` block."""
        with self._turn(job or Job()):
            if not self.handle:
                raise UsageError("the engine is closed")
            yield self.handle

    def rows(self, source: list[str] | Iterator[bytes] | None) -> Any:
        """An `osp_rows *` over paths or lines of JSON, valid within `use`."""
        if source is None:
            return ffi.NULL
        if isinstance(source, list):
            paths = [ffi.new("char[]", to_c(path)) for path in source]
            self._job.borrowed.append(paths)
            fields = {"paths": ffi.new("char *[]", [*paths, ffi.NULL])}
        else:
            fields = {"next": self._next_callback, "context": ffi.new_handle(_Source(source))}
        self._job.borrowed.append(fields)
        return ffi.new("osp_rows *", fields)

    def sink(self) -> Any:
        text = self._text_callback if self._job.on_text else ffi.NULL
        return ffi.new("osp_sink *", {"row": self._row_callback, "text": text})

    @contextlib.contextmanager
    def _turn(self, job: Job) -> Iterator[None]:
        if os.getpid() != self._process:
            raise UsageError("an engine does not survive a fork; open one in this process")
        if self._caller == threading.get_ident():
            if not self._job.takes_calls:
                raise UsageError(
                    "an engine cannot be called from its own callback, or its own rows; only the "
                    "callbacks of fit may call it"
                )
            job.outer = self._job
        elif not self._lock.acquire(blocking=False):
            raise UsageError(
                "the engine is busy in another thread, or with an unfinished stream; threads share "
                "an engine through submit()"
            )
        try:
            self._caller, self._job = threading.get_ident(), job
            yield
        except Exception:
            if job.failure is None:  # otherwise the library only says that it was stopped
                raise
        finally:
            self._job = job.outer or Job()
            if not job.outer:
                self._caller = None
                self._lock.release()
            self._display.finish()
        if job.failure is not None:
            raise job.failure from job.failure.__cause__

    def _callback(self, kind: str, function: Callable[..., Any], if_it_raises: bool = False) -> Any:
        result = None if kind.startswith("void") else if_it_raises
        return ffi.callback(kind, function, error=result, onerror=self._keep_failure)

    def _keep_failure(self, _kind: object, failure: BaseException, traceback: Any) -> None:
        if self._job.failure is None:
            self._job.failure = failure.with_traceback(traceback)
        self._job.stopped = True

    def _should_stop(self, _context: Any) -> bool:
        return self._job.stopped

    def _notice(self, _context: Any, text: Any) -> None:
        self._display.notice(from_c(text))

    def _progress(self, _context: Any, now: Any) -> None:
        self._display.progress(
            Progress(from_c(now.activity), from_c(now.unit), now.done, now.total, now.tokens)
        )

    def _loss(self, _context: Any, step: Any) -> None:
        self._display.loss(step.loss)

    def _step(self, _context: Any, native: Any) -> None:
        self._tell(self._job.on_step, Step(*_fields(Step, native, native.step)))

    def _evaluation(self, _context: Any, native: Any) -> None:
        self._tell(self._job.on_evaluation, Evaluation(*_fields(Evaluation, native, native.score)))

    def _log(self, _context: Any, native: Any) -> None:
        self._display.log(native.step.loss)

    def _tell(self, listeners: Iterable[Callable[[Any], object]], event: object) -> None:
        job = self._job
        try:
            job.takes_calls = True
            for listener in listeners:
                listener(event)
        finally:
            job.takes_calls = False

    def _row(self, _context: Any, line: Any) -> bool:
        row = json.loads(ffi.string(line))
        for listener in self._job.on_row:
            listener(row)
        return True

    def _text(self, _context: Any, text: Any, size: int) -> bool:
        if self._job.on_text and size:
            self._job.on_text(str(ffi.unpack(text, size), errors="replace"))
        return True

    def _next(self, context: Any, destination: Any) -> bool:
        source = ffi.from_handle(context)
        line = next(source.lines, None)
        destination[0] = source.latest = ffi.NULL if line is None else ffi.new("char[]", line)
        return True


def _fields(event: type[Step | Evaluation], whole: Any, part: Any) -> Iterator[Any]:
    """An event's fields, from a C struct and the one within it."""
    return (getattr(part if hasattr(part, name) else whole, name) for name in event._fields)
