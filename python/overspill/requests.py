"""Requests, with which threads share an engine and its passes over the model.

No thread of ours runs them. Of the threads that wait for an answer, one at a time runs the next
pass for all, and hands every request what is new in it.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from ._native import call, exception_of, ffi, from_c, lib
from ._session import Session
from .errors import BusyError, OverspillError, StoppedError, UsageError


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of those, that did not have to be computed
    new_tokens: int


@dataclasses.dataclass
class Reply:
    """One sequence of a request: what is new in it, or all of it."""

    sequence: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # name, arguments
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"


class Request:
    """Iterate over it for each `Reply` of what is new, or wait for its `result`."""

    def __init__(self, queue: Queue, row: bytes) -> None:
        self.usage: Usage | None = None  # once it has ended
        self._queue, self._row = queue, row
        self._handle = ffi.NULL
        self._news: list[Reply] = []
        self._failure: OverspillError | None = None
        self._is_unwanted = False

    @property
    def done(self) -> bool:
        return self.usage is not None

    def __iter__(self) -> Generator[Reply, None, None]:
        """Leaving the loop cancels the request."""
        try:
            for taken in itertools.count():
                self._wait_for_news(taken)
                if taken == len(self._news):
                    break
                yield self._news[taken]
        finally:
            self.cancel()
        if self._failure:
            raise self._failure

    def result(self) -> list[Reply]:
        """A whole reply for each of its sequences."""
        pieces: dict[int, list[Reply]] = collections.defaultdict(list)
        for piece in self:
            pieces[piece.sequence].append(piece)
        return [_join(pieces[sequence]) for sequence in sorted(pieces)]

    def cancel(self) -> None:
        """Frees its place after the pass in hand. Who waits for it gets `StoppedError`."""
        self._is_unwanted = True
        if not self._queue.is_working_here():  # as when a pass collects a loop that was left
            self._queue.work_until(lambda: self.done)

    def _wait_for_news(self, taken: int) -> None:
        self._queue.work_until(lambda: self.done or taken < len(self._news))


class Queue:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._changed = threading.Condition()
        self._worker: int | None = None  # the thread that is running a pass
        self._arrived: collections.deque[Request] = collections.deque()
        self._submitted: list[Request] = []  # only the working thread touches it

    def add(self, row: bytes) -> Request:
        request = Request(self, row)
        self._arrived.append(request)
        return request

    def is_working_here(self) -> bool:
        return self._worker == threading.get_ident()

    def work_until(self, is_ready: Callable[[], bool]) -> None:
        if self.is_working_here():
            raise UsageError("a request cannot be waited for in the engine's own callback")
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or self._worker is None)
                if is_ready():
                    return
                self._worker = threading.get_ident()
            try:
                self._work(is_ready)
            finally:
                with self._changed:
                    self._worker = None
                    self._changed.notify_all()

    def _work(self, is_ready: Callable[[], bool]) -> None:
        if not self._session.handle:
            while self._submitted or self._arrived:
                request = self._submitted.pop() if self._submitted else self._arrived.popleft()
                _end(request, StoppedError("the engine was closed"))
            return
        with self._session.use() as engine:
            for request in self._submitted:
                if request._is_unwanted:
                    lib.osp_cancel(request._handle)
            self._take_events()
            self._submit(engine)
            if not is_ready():
                lib.osp_advance(engine, ffi.new("osp_error *"))  # each request hears of a failure
                self._take_events()

    def _submit(self, engine: Any) -> None:
        """One for which there is no room yet waits, and so do those behind it."""
        is_full = False
        for request in self._arrived.copy():
            if request._is_unwanted:
                _end(request, StoppedError("the request was cancelled"))
            elif is_full := is_full or not self._try_to_submit(engine, request):
                continue
            self._arrived.remove(request)

    def _try_to_submit(self, engine: Any, request: Request) -> bool:
        try:
            request._handle = call(lib.osp_submit, engine, request._row)
            self._submitted.append(request)
        except BusyError:
            return False
        except OverspillError as failure:
            _end(request, failure)
        return True

    def _take_events(self) -> None:
        event = ffi.new("osp_event *")
        for request in list(self._submitted):
            while not request.done and lib.osp_next_event(request._handle, event):
                if not event.is_last:
                    request._news.append(_reply_of(event))
                    continue
                used = Usage(*(getattr(event.usage, name) for name in Usage._fields))
                _end(request, exception_of(event.error) if event.error else None, used)
                self._submitted.remove(request)
                lib.osp_request_free(request._handle)


def _end(request: Request, failure: OverspillError | None, used: Usage | None = None) -> None:
    request._failure = failure
    request.usage = used or Usage(0, 0, 0)


def _reply_of(event: Any) -> Reply:
    tokens = [event.tokens[i] for i in range(event.token_count)]
    reply = Reply(
        sequence=event.sequence,
        text=ffi.unpack(event.text, event.text_bytes).decode(),
        reasoning=ffi.unpack(event.reasoning, event.reasoning_bytes).decode(),
        token_ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        finish_reason=from_c(event.finish_reason) if event.finish_reason else None,
    )
    if count := event.likeliest_count:
        for place in range(len(tokens)):
            ranked = event.likeliest[place * count : (place + 1) * count]
            reply.top_logprobs.append({token.id: token.logprob for token in ranked})
    if event.tool_name:
        arguments = json.loads(from_c(event.tool_arguments))
        reply.tool_calls.append({"name": from_c(event.tool_name), "arguments": arguments})
    return reply


def _join(pieces: list[Reply]) -> Reply:
    whole = Reply(pieces[0].sequence, finish_reason=pieces[-1].finish_reason)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    for piece in pieces:
        whole.tool_calls += piece.tool_calls
        whole.token_ids += piece.token_ids
        whole.logprobs += piece.logprobs
        whole.top_logprobs += piece.top_logprobs
    return whole
