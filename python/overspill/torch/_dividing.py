"""Dividing weights among ranks while a script builds or rewrites a whole model.

A new or changed weight is whole on each rank until the ranks meet. So they meet after every few.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from . import _fetching, _sharing
from ._heap import Heap
from ._team import Business
from ._tensor import WATCHERS, is_offloaded

# Of one weight. A loop that writes to two large ones by turns would otherwise meet at every turn.
_MOST_REWRITES = 4


class Divider:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._thread = heap, threading.get_ident()
        self._new: dict[str, Any] = {}
        self._builder: Module | None = None  # of the latest of those
        self._new_bytes = self._written_bytes = 0
        self._rewrites: collections.Counter[int] = collections.Counter()
        self._has_divided = False

    def _is_ours(self, value: object) -> bool:
        return is_offloaded(value) and value._stored.heap is self._heap

    def note_new(self, module: Module, name: str, parameter: Tensor) -> None:
        """A module gives its weights their values before the next one takes any."""
        if not (self._is_ours(parameter) and _sharing.team_of(self._heap)):
            return
        if module is not self._builder and self._new_bytes >= _fetching.PIECE_BYTES:
            holder = Module()  # their model, which would name them, is not there yet
            holder._parameters, self._new, self._new_bytes = self._new, {}, 0
            _sharing.share_model(holder, self._heap)
            self._has_divided = True
        self._new[f"the {name} of a {type(module).__name__} (#{len(self._new)})"] = parameter
        self._builder, self._new_bytes = module, self._new_bytes + parameter.nbytes

    def before_write(self, tensor: Any) -> None:
        if not (self._is_ours(tensor) and _sharing.team_of(self._heap)):
            return
        stored = tensor._stored
        if not (stored.is_sharded or stored.sources(0, stored.length)):
            return  # this rank has all of it already
        self._rewrites[id(stored)] += 1
        if self._rewrites[id(stored)] > _MOST_REWRITES:
            return
        if self._written_bytes >= _fetching.PIECE_BYTES:
            _sharing.agree_on_weights(business=Business.REWRITE)
            self._written_bytes = 0
        self._written_bytes += stored.length * stored.dtype.itemsize

    def watch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        if in_place and threading.get_ident() == self._thread:
            self.before_write(args[0] if args else kwargs.get("tensor"))  # as `nn.init` names it

    def finish(self, model: Module) -> None:
        """A model whose weights the ranks know does not seem new, and would keep its buffers."""
        if self._has_divided:
            _sharing.agree_on_buffers(model)


@contextlib.contextmanager
def dividing(heap: Heap) -> Iterator[Divider]:
    """All ranks enter it. What they have changed last is left for their next meeting."""
    divider = Divider(heap)
    WATCHERS.append(divider.watch)
    try:
        yield divider
    finally:
        WATCHERS.remove(divider.watch)
