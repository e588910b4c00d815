"""An array of which each rank has one run, and which any rank can read."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _flat
from ._fetching import in_memory_order
from ._heap import Array, CachedSpan, Heap, Pin, prefetch
from ._storage import empty
from ._team import Team

_MESSAGE_BYTES = 2 << 20
_UNIT_LENGTH = 64  # a rank's run starts at a multiple of it


class Run(NamedTuple):
    first: int  # in its owner's array
    length: int
    at: int  # in what is being read


class InMemory:
    """An ordinary tensor that is read as an array is."""

    def __init__(self, tensor: Tensor, form: Tensor) -> None:
        self.dtype = tensor.dtype
        self._tensor = tensor.detach().permute(in_memory_order(form))

    def read(self, firsts: Sequence[int], length: int, into: Tensor) -> None:
        for first, room in zip(firsts, into.split(length), strict=True):  # type: ignore[no-untyped-call]
            _flat.read(self._tensor, first, room)


def owned(team: Team, length: int, rank: int | None = None) -> range:
    """A rank's elements of an array."""
    rank = team.rank if rank is None else rank
    step = -(-length // (team.size * _UNIT_LENGTH)) * _UNIT_LENGTH
    return range(min(rank * step, length), min((rank + 1) * step, length))


def offer(team: Team, readable: Array | InMemory) -> int:
    """Lets the others read something until the meeting ends. The result is their name for it."""
    team.offers.append(readable)
    return -len(team.offers)


def _named(team: Team, name: int) -> Any:
    return team.things[name] if name > 0 else team.offers[-name - 1]


def _read_here(source: Any, runs: Sequence[Sequence[int]]) -> Tensor:
    data, at = empty(sum(run[1] for run in runs), source.dtype), 0
    for length, alike in itertools.groupby(runs, lambda run: run[1]):
        firsts = [run[0] for run in alike]
        source.read(firsts, length, data[at : (at := at + len(firsts) * length)])
    return data


def serve_reads(team: Team) -> None:
    def read(_rank: int, name: int, runs: list[list[int]], ahead: int) -> Tensor:
        source = _named(team, name)
        if ahead and isinstance(source, Array):  # so that it is in RAM for the other ranks too
            prefetch([source.span(runs[0][0], runs[0][0] + ahead)])
        return _read_here(source, runs).view(torch.uint8)

    team.services["read"] = read


def _messages(runs: Sequence[Run], limit: int) -> Iterator[tuple[list[Run], int]]:
    """Batches of runs, each with the length that is read on from its start."""
    batch: list[Run] = []
    room = limit
    for first, length, at in runs:
        if length > room and batch:
            yield batch, 0
            batch, room = [], limit
        if length < limit:
            batch.append(Run(first, length, at))
            room -= length
            continue
        for done in range(0, length, limit):
            yield [Run(first + done, min(limit, length - done), at + done)], length - done
    if batch:
        yield batch, 0


def _scatter(data: Tensor, runs: Sequence[Run], into: Tensor) -> None:
    for run, part in zip(runs, data.split([run.length for run in runs]), strict=True):  # type: ignore[no-untyped-call]
        into[run.at : run.at + run.length] = part


def _read_elsewhere(team: Team, wanted: dict[int, tuple[int, list[Run]]], into: Tensor) -> None:
    """From each of some ranks, runs of what it has under a name."""
    limit = _MESSAGE_BYTES // into.itemsize
    for turn in itertools.zip_longest(*(_messages(runs, limit) for _, runs in wanted.values())):
        requests, scattered = {}, []
        for (rank, (name, _)), batch in zip(wanted.items(), turn, strict=True):
            if not batch:
                continue
            runs, ahead = batch
            room = into[runs[0].at : runs[0].at + runs[0].length]
            if len(runs) > 1:
                scattered.append((room := empty(sum(run.length for run in runs), into.dtype), runs))
            request = ["read", name, [run[:2] for run in runs], ahead]
            requests[rank] = request, room.view(torch.uint8)
        team.line.ask(requests)
        for room, runs in scattered:
            _scatter(room, runs, into)


def read_from(team: Team, names: Mapping[int, int], first: int, into: Tensor) -> None:
    """The same run of what some ranks keep or offer, each into a row."""
    wanted, length = {}, into.shape[1]
    for row, (rank, name) in enumerate(names.items()):
        if rank == team.rank:
            _named(team, name).read([first], length, into[row])
        else:
            wanted[rank] = name, [Run(first, length, row * length)]
    _read_elsewhere(team, wanted, into.view(-1))


class Sharded(Array):
    """It cannot be written to. Pinned spans are copies, which the heap keeps while it has room."""

    is_sharded = True

    def __init__(self, team: Team, length: int, own: Array) -> None:
        """All ranks make it in one meeting, each with its own run."""
        self._handle = None
        self.heap, self.dtype, self.length = own.heap, own.dtype, length
        self.use, self.part_length, self._size = own.use, own.part_length, own.dtype.itemsize
        self.team, self.own, self.number = team, own, team.new_number()
        self._starts = [owned(team, length, rank).start for rank in range(team.size)]
        self._copy: Array | None = None
        self.uploads = {}
        team.keep(self.number, own)
        team.hold(self.number, self)

    def _copied(self) -> Array:
        if self._copy is None:
            self._copy = Array(self.heap, self.dtype, self.length, self.use, self.part_length)
        return self._copy

    @property
    def flat(self) -> Tensor:  # type: ignore[override]
        return self._copied().flat

    def forget_copy(self) -> None:
        if self._copy:
            self._copy.set_filled(0, self.length, False)

    def span(self, first: int, end: int, write: bool = False) -> tuple[Any, int, int, bool]:
        span = CachedSpan(self._copied().span(first, end))
        span.fill = lambda: self._fill(first, end)
        return span

    def _fill(self, first: int, end: int) -> None:
        copy = self._copied()
        first, end = copy.unfilled(first, end)
        wanted = self._by_owner([first], end - first)
        for start, length, at in wanted.pop(self.team.rank, ()):
            step = max(self.heap.copy_bytes // self._size, 1)
            for done in range(0, length, step):  # by pins, from which the heap learns to read ahead
                count, to = min(step, length - done), first + at + done
                pin = Pin(self.heap, [self.own.span(start + done, start + done + count)])
                copy.flat[to : to + count] = self.own.flat[start + done : start + done + count]
                pin.release()
        self._read_elsewhere(wanted, copy.flat[first:end])
        copy.set_filled(first, end, True)

    def _by_owner(self, firsts: Sequence[int], length: int) -> dict[int, list[Run]]:
        wanted: dict[int, list[Run]] = {}
        ends, at = [*self._starts[1:], self.length], 0
        for start in firsts:
            first, end = start, start + length
            while first < end:
                rank = bisect.bisect_right(self._starts, first) - 1
                count = min(end, ends[rank]) - first
                wanted.setdefault(rank, []).append(Run(first - self._starts[rank], count, at))
                first, at = first + count, at + count
        return wanted

    def read(self, firsts: Sequence[int], length: int, into: Tensor) -> None:
        _ = self.heap.handle  # which refuses a forked process
        into, wanted = into.view(-1).view(self.dtype), self._by_owner(firsts, length)
        for runs, _ahead in _messages(wanted.pop(self.team.rank, ()), _MESSAGE_BYTES // self._size):
            _scatter(_read_here(self.own, runs), runs, into)
        self._read_elsewhere(wanted, into)

    def _read_elsewhere(self, wanted: dict[int, list[Run]], into: Tensor) -> None:
        _read_elsewhere(self.team, {rank: (self.number, wanted[rank]) for rank in wanted}, into)


def own_run(
    team: Team, heap: Heap, form: Tensor, use: int, part_length: int = 0, sources: Any = ()
) -> Array:
    """For this rank's elements of a tensor."""
    return Array(heap, form.dtype, len(owned(team, form.numel())), use, part_length, sources)
