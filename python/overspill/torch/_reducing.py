"""Gradients among ranks: the mean of all, of which each rank keeps its own run.

A backward pass collects a bucket of gradients, and takes it to a meeting. There the owner of each
run reads it from the ranks that have any, and adds them up in the order of the ranks. The buckets
need not hold the same parameters.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._heap import Array
from ._roster import Entry
from ._shards import Sharded, offer, own_run, owned, read_from
from ._storage import GRADIENTS, empty
from ._team import Business, Meeting, Team
from ._tensor import as_ordinary, is_offloaded, stored_copy

# Neither depends on the budget, since each changes how a sum is rounded.
BUCKET_BYTES = 64 << 20
_RUN_LENGTH = 512 << 10
_RANKS_AT_ONCE = 4


class Term(NamedTuple):
    """An array to add: an offer of one rank, or with no rank a sharded one."""

    rank: int | None
    name: int
    weight: float


def term_of(team: Team, entry: Entry, gradient: Tensor) -> Term:
    if entry.is_laid_out(gradient) and (stored := gradient._stored).is_sharded:  # type: ignore[attr-defined]
        scale = 1 if stored.scale is None else stored.scale
        return Term(None, stored.own_array().number, float(scale))
    return Term(team.rank, offer(team, entry.readable(gradient, GRADIENTS)), 1)


def _batches(terms: Sequence[Term]) -> Iterator[list[Term]]:
    """Terms that can be read at the same time, in their order."""
    batch: list[Term] = []
    for term in terms:
        ranks = [each.rank for each in batch]
        if batch and (
            len(batch) == _RANKS_AT_ONCE or term.rank in ranks or None in [term.rank, *ranks]
        ):
            yield batch
            batch = []
        batch.append(term)
    yield batch


def _runs(team: Team, entry: Entry, terms: Sequence[Term]) -> Iterator[Tensor]:
    mine, dtype = owned(team, entry.form.numel()), entry.form.dtype
    for first in mine[::_RUN_LENGTH]:
        length = min(_RUN_LENGTH, mine.stop - first)
        total = empty(length, torch.promote_types(dtype, torch.float32)).zero_()
        for batch in _batches(terms):
            rows = empty(len(batch) * length, dtype).view(-1, length)
            names = {team.rank if rank is None else rank: name for rank, name, _ in batch}
            read_from(team, names, first - mine.start if batch[0].rank is None else first, rows)
            for row, term in zip(rows, batch, strict=True):
                total.add_(row, alpha=term.weight)
        yield total.to(dtype)


def add_up(team: Team, entry: Entry, terms: Sequence[Term]) -> tuple[Array, float]:
    """This rank's run of a weighted sum, and the sum of its squares."""
    own, at, squares = own_run(team, entry.heap, entry.form, GRADIENTS), 0, 0.0
    for run in _runs(team, entry, terms):
        own.write(at, run)
        at += len(run)
        wide = torch.promote_types(run.dtype, torch.float64)
        squares += torch.linalg.vector_norm(run, dtype=wide).item() ** 2
    return own, squares


def _is_accumulating() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def put_off_addition(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd's `gradient += more`, which would make a sharded gradient whole on this rank."""
    gradient, more = args
    if not (is_offloaded(gradient) and gradient._stored.is_sharded and _is_accumulating()):
        return NotImplemented
    if not is_offloaded(more) and more.layout == torch.strided:
        more = stored_copy(more, gradient._stored.heap, GRADIENTS)
    gradient._stored.addends += (more,)
    return gradient


class Reducer:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._bucket: dict[int, None] = {}  # the numbers of entries
        self._bytes = 0
        self._passes: set[int] = set()  # autograd's graph tasks that will call `_finish`

    def note(self, entry: Entry) -> None:
        """A backward pass has added to an entry's gradient."""
        if (task := torch._C._current_graph_task_id()) not in self._passes:
            self._passes.add(task)
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._finish(task))
        self._bucket[entry.number] = None
        self._bytes += entry.form.nbytes
        if self._bytes >= BUCKET_BYTES:
            self._attend(is_last=False)

    def forget_unfinished(self) -> None:
        """Outside a backward pass, anything here is from one that has failed."""
        self._bucket, self._bytes, self._passes = {}, 0, set()

    def _finish(self, task: int) -> None:
        self._passes.discard(task)
        while not self._attend(is_last=True):  # the others may have more buckets
            pass

    def _attend(self, is_last: bool) -> bool:
        with as_ordinary(), torch.no_grad():
            all_done: bool = self._team.attend(
                Business.REDUCE, lambda: {"numbers": list(self._bucket), "is_last": is_last}
            )
        self._bucket, self._bytes = {}, 0
        return all_done

    def _show(self, entry: Entry) -> list[Term]:
        if (parameter := entry.parameter) is None or (gradient := parameter.grad) is None:
            return []
        addends = gradient._stored.addends if is_offloaded(gradient) else ()
        return [term_of(self._team, entry, each) for each in (gradient, *addends)]

    def _mean(self, meeting: Meeting, shown: dict[int, list[Any]]) -> list[Term]:
        """A rank's gradient is its own, or else the earlier mean that the latest ranks hold."""
        size = self._team.size
        terms = {rank: [Term(*each) for each in listed] for rank, listed in shown.items()}
        earlier = next(
            (terms[r][0] for r in meeting.latest if terms[r] and terms[r][0].rank is None), None
        )
        added, keepers = [], size
        for listed in filter(None, terms.values()):
            keepers -= listed[0].rank is not None
            added += listed[listed[0].rank is None :]
        mean = [term._replace(weight=term.weight / size) for term in added]
        return (
            [earlier._replace(weight=earlier.weight * keepers / size), *mean] if earlier else mean
        )

    def _give(self, entry: Entry, sharded: Sharded, norm: float, came: bool) -> None:
        if (parameter := entry.parameter) is None:
            return
        gradient, old = entry.over(sharded, parameter.device), parameter.grad
        stored = gradient._stored
        stored.remember_norm(
            torch.tensor(norm, dtype=entry.form.real.dtype, device=gradient.device)
        )
        if not came and old is not None and entry.number in self._bucket:  # for a later meeting
            own = () if is_offloaded(old) and old._stored.is_sharded else (old,)
            stored.addends = own + (old._stored.addends if is_offloaded(old) else ())
        parameter.grad = gradient

    def carry_out(self, meeting: Meeting) -> bool:
        """Returns whether all backward passes have ended."""
        team, came = self._team, self._team.rank in meeting.wishes
        numbers = sorted({each for wish in meeting.wishes.values() for each in wish["numbers"]})
        listed: list[Entry] = [team.things[each] for each in numbers]
        made: dict[Entry, Sharded] = {}

        def reduce() -> list[float]:
            squares = []
            for item, entry in enumerate(listed):
                if terms := self._mean(meeting, {r: shown[r][item] for r in meeting.wishes}):
                    own, total = add_up(team, entry, terms)
                    made[entry] = Sharded(team, entry.form.numel(), own)
                    squares.append(total)
            return squares

        if listed:
            shown = team.together(lambda: [self._show(each) for each in listed] if came else None)
            squares = team.together(reduce)
            for (entry, sharded), *parts in zip(made.items(), *squares, strict=True):
                self._give(entry, sharded, math.sqrt(sum(parts)), came)
        if all_done := all(wish["is_last"] for wish in meeting.wishes.values()):
            team.backward_passes += 1
            team.last_backward_pass = team.backward_passes if came else team.last_backward_pass
        return all_done


def mean_of(views: Sequence[Any]) -> list[Term]:
    """Of what some ranks hold for one gradient, each a Term or None."""
    counts = collections.Counter(Term(*each) for each in views if each)
    return [term._replace(weight=term.weight * (n / len(views))) for term, n in counts.items()]
