"""The budget that a new model joins without being told to, as within `zero.Init`."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

from ._heap import Heap


@dataclasses.dataclass(eq=False)
class Scope:
    heap: Heap
    dtype: torch.dtype | None


class _Scopes(threading.local):
    def __init__(self) -> None:
        self._entered: list[Scope | None] = []
        self.standing: weakref.ref[Scope] | None = None  # outside all others, while it lives
        # Where no scope is, it may give a provisional heap for a model that transformers loads.
        self.fallback: Callable[[], Heap | None] | None = None

    def provisional_heap(self) -> Heap | None:
        return self.fallback() if self.fallback and not (self._entered or self.current()) else None

    def current(self) -> Scope | None:
        if self._entered:
            return self._entered[-1]
        return self.standing() if self.standing else None

    @contextlib.contextmanager
    def entered(self, scope: Scope | None) -> Iterator[None]:
        self._entered.append(scope)
        try:
            yield
        finally:
            self._entered.pop()


scopes = _Scopes()
