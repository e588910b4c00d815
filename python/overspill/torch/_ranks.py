"""Ranks that hold the same parameters, and each keep a share of their state.

Trainer asks rank 0 alone for a state dict. So each other rank has a thread that waits for rank 0
to ask for its share. The state cannot change under that request: every change starts with `agree`,
which rank 0 has not reached yet.
"""

import contextlib
import datetime
import itertools
import multiprocessing.util
import os
import socket
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ResourceError, UsageError
from . import _flat
from ._line import FOREVER, open_gloo
from ._optimizer import Visitor

_MESSAGE_ELEMENTS = 256 << 10
_BROADCAST_ELEMENTS = 16 << 20
_LINGER_SECONDS = 60  # for rank 0's last save, after this rank is done
_GOODBYE_TIMEOUT = datetime.timedelta(seconds=5)
_GOODBYE = _DONE = -1
_FAILED = -2


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class Alone:
    rank, size, on_host = 0, 1, 1

    def cut(self, lengths: Sequence[int]) -> list[list[range]]:
        """Lays tensors end to end and deals them out evenly: each one's elements on each rank."""
        starts = [0, *itertools.accumulate(lengths)]
        edges = [starts[-1] * rank // self.size for rank in range(self.size + 1)]
        cuts = (
            [min(max(edge - start, 0), length) for edge in edges]
            for start, length in zip(starts, lengths, strict=False)
        )
        return [[range(*pair) for pair in itertools.pairwise(each)] for each in cuts]

    def agree(self, subject: str, describe: Callable[[], object]) -> None:
        """Waits for all ranks, and raises unless their descriptions are the same."""

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error within, on any rank, is raised on all."""
        yield

    def share(self, weights: Tensor, owned: Sequence[range]) -> None:
        """Gives every rank the elements that each has stepped."""

    def serve(self, save: Callable[[list[int], Visitor], None], close: Callable[[], None]) -> None:
        """`save` answers rank 0's `collect`. Calls `close` once that rank and this have left."""
        self._close = close

    def collect(self, numbers: list[int], take: Visitor) -> None:
        """On rank 0, shows `take` what the others' `save` gives."""

    def leave(self) -> None:
        self._close()

    def linger(self) -> None:
        """After `leave`, waits a while for rank 0 to leave too."""


class Ranks(Alone):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._process = os.getpid()
        self._line: Any = open_gloo(group)
        hosts = self._gather(zlib.crc32(socket.gethostname().encode()))
        self.on_host = hosts.count(hosts[self.rank])

    def _gather(self, number: int) -> list[int]:
        numbers = [_integers([0]) for _ in range(self.size)]
        self._line.allgather([numbers], [_integers([number])]).wait()
        return [int(each) for each in numbers]

    def _send(self, rank: int, message: Tensor) -> None:
        self._line.send([message], rank, 0).wait(FOREVER)

    def _receive(self, rank: int, message: Tensor) -> Tensor:
        self._line.recv([message], rank, 0).wait(FOREVER)
        return message

    def agree(self, subject: str, describe: Callable[[], object]) -> None:
        if len(set(self._gather(zlib.crc32(repr(describe()).encode())))) > 1:
            raise UsageError(
                f"the ranks differ in {subject}, so they cannot share the optimizer's state; wrap "
                "the model in DistributedDataParallel, or pass shard=False"
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._gather(True)
            raise
        if any(failed := self._gather(False)):
            raise ResourceError(f"the optimizer failed on rank {failed.index(True)}")

    def share(self, weights: Tensor, owned: Sequence[range]) -> None:
        for rank, elements in enumerate(owned):
            for start in elements[::_BROADCAST_ELEMENTS]:
                stop = min(start + _BROADCAST_ELEMENTS, elements.stop)
                if weights.is_contiguous():
                    run = weights.detach().view(-1)[start:stop]
                else:
                    _flat.read(weights, start, run := weights.new_empty(stop - start))
                source = dist.get_global_rank(self._group, rank)
                dist.broadcast(run.view(torch.uint8), source, self._group)
                if not weights.is_contiguous():
                    _flat.write(weights, start, run)

    def serve(self, save: Callable[[list[int], Visitor], None], close: Callable[[], None]) -> None:
        self._close = close
        self._holders_left = iter([1, 0] if self.rank else [0])  # `next` counts down atomically
        if self.rank:
            self._server = threading.Thread(target=self._answer, args=[save], daemon=True)
            # Unlike atexit, this also runs in a rank that multiprocessing has forked.
            self._at_exit = multiprocessing.util.Finalize(None, self.linger, exitpriority=0)
            self._server.start()

    def _send_run(self, item: int, part: int, start: int, run: Tensor) -> None:
        for message in run.split(_MESSAGE_ELEMENTS):  # type: ignore[no-untyped-call]
            self._send(0, _integers([item, part, start, len(message)]))
            self._send(0, message)
            start += len(message)

    def _answer(self, save: Callable[[list[int], Visitor], None]) -> None:
        with contextlib.suppress(RuntimeError):  # rank 0 has gone without a word
            while (length := int(self._receive(0, _integers([0])))) != _GOODBYE:
                numbers = self._receive(0, _integers([0] * length)).tolist()
                try:
                    save(numbers, self._send_run)
                except Exception as failure:
                    self._send(0, _integers([_FAILED, 0, 0, len(text := repr(failure))]))
                    self._send(0, _integers(list(map(ord, text))))
                else:
                    self._send(0, _integers([_DONE, 0, 0, 0]))
        self._at_exit.cancel()
        self._let_go()

    def _take_answer(self, rank: int, take: Visitor) -> None:
        room = torch.empty(_MESSAGE_ELEMENTS, dtype=torch.float32, device="cpu")
        failure: OSError | None = None
        while True:
            item, part, start, length = self._receive(rank, _integers([0] * 4)).tolist()
            if item == _FAILED:
                text = "".join(map(chr, self._receive(rank, _integers([0] * length)).tolist()))
                failure = ResourceError(f"rank {rank} cannot give its share of the state: {text}")
            if item < 0:
                break
            run = self._receive(rank, room[:length])
            try:
                take(item, part, start, run)
            except OSError as error:  # raised later, or the next request would get this answer
                failure = error
        if failure:
            raise failure

    def collect(self, numbers: list[int], take: Visitor) -> None:
        for rank in range(1, self.size) if numbers and not self.rank else []:
            try:
                self._send(rank, _integers([len(numbers)]))
                self._send(rank, _integers(numbers))
                self._take_answer(rank, take)
            except RuntimeError as failure:
                raise ResourceError(
                    f"rank {rank} has ended, and its share of the optimizer's state with it; put "
                    "a barrier after the last save"
                ) from failure

    def _let_go(self) -> None:
        """The state is held by its optimizer, and by the thread that answers rank 0."""
        if not next(self._holders_left):
            self._close()
            del self._line

    def leave(self) -> None:
        if os.getpid() != self._process:
            return
        for rank in [] if self.rank else range(1, self.size):
            with contextlib.suppress(RuntimeError):  # it has ended
                self._line.send([_integers([_GOODBYE])], rank, 0).wait(_GOODBYE_TIMEOUT)
        self._let_go()

    def linger(self) -> None:
        if self.rank:
            # After a crash, rank 0 is waiting for this one, and should soon see it gone.
            crashed = hasattr(sys, "last_value") or sys.exception()
            self._server.join(1 if crashed else _LINGER_SECONDS)
            self._close()


def count(group: "dist.ProcessGroup | None") -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def meet(group: "dist.ProcessGroup | None") -> Alone:
    if count(group) > 1:
        return Ranks(group or dist.distributed_c10d._get_default_group())
    return Alone()
