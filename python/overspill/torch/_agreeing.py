"""Making the ranks' weights the same.

A write to a shared weight is this rank's alone: it goes to a private copy. At the next meeting the
ranks divide the copy of the lowest one that has made any. A new parameter counts as written to.
Weights that all ranks have in the same files stay there.
"""

import collections
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..errors import UsageError
from . import _roster
from ._copying import copy
from ._roster import Entry, Weights, can_share, describe, entries, form_of
from ._shards import InMemory, Sharded, offer, own_run, owned, read_from
from ._storage import WEIGHTS, empty
from ._team import Business, Meeting, Team
from ._tensor import become, expert_length, is_offloaded


def _buffers_by_name() -> dict[str, Tensor]:
    return {
        f"{number}:{name}": each
        for number, model in _roster.models.items()
        for name, each in model.named_buffers()
        if can_share(each) and not is_offloaded(each)
    }


def wish(
    parameters: Iterable[Tensor], modules: Iterable[Module], new_buffers: Iterable[Tensor]
) -> dict[str, Any]:
    """What this rank has changed, and which of some parameters and buffers are new."""
    changed = [each for each in list(entries.values()) if each.has_changed()]
    own = {"changed": [e.number for e in changed], "is_behind": any(e.is_behind for e in changed)}
    new = {each for each in parameters if each not in entries and can_share(each)}
    if not ((buffers := set(new_buffers)) or new):
        return own | {"new": [], "buffers": []}
    grown = (each for each in modules if any(one in new for one in each.parameters()))
    # A model that has only grown keeps its running statistics.
    fresh = (each for each in grown if not any(one in entries for one in each.parameters()))
    buffers |= {buffer for each in fresh for buffer in each.buffers()}
    return own | {
        "new": [name for name, each in _roster.by_name().items() if each in new],
        "buffers": [name for name, each in _buffers_by_name().items() if each in buffers],
    }


def _in_step(meeting: Meeting) -> list[int]:
    """After a step of another optimizer than ours: the ranks where it has seen every gradient."""
    if meeting.business != Business.AFTER_STEP:
        return []
    return [rank for rank in meeting.latest if not meeting.wishes[rank]["is_behind"]]


def _winners(meeting: Meeting, field: str) -> dict[Any, int]:
    """For each thing that a rank has named, the rank whose value all take."""
    winners: dict[Any, int] = {}
    for rank in [*_in_step(meeting), *meeting.wishes]:
        for each in meeting.wishes[rank][field]:
            winners.setdefault(each, rank)
    return winners


def _differ(what: str) -> UsageError:
    return UsageError(
        f"the ranks differ in {what}. They must all offload the same models, in the same order; "
        "pass shard=False for a model that is one rank's alone"
    )


def _new_entries(team: Team, meeting: Meeting, names: Sequence[str]) -> list[Entry]:
    known, made = _roster.by_name() if names else {}, []
    for name in names:
        parameter, heap = known.get(name), _roster.heaps.get(_roster.model_of(name))
        if not heap or (not meeting.by_deputy if parameter is None else parameter in entries):
            raise _differ(f"having {name.partition(':')[2]}")
        reference = None if parameter is None else weakref.ref(parameter)
        form = empty(0, torch.float32)  # until the winner has described it
        made.append(Entry(team.new_number(), name.partition(":")[2], heap, form, reference))
    return made


def _files_of(parameter: Tensor | None) -> Any:
    if not is_offloaded(parameter) or not parameter._stored.sources(0, parameter._stored.length):
        return ()
    return parameter._stored.settled_sources()


def _show(team: Team, listed: Sequence[Entry], winners: Sequence[int | None]) -> list[Any]:
    """For each entry: its form, its files, and from its winner the name under which to read it."""
    held = [each.parameter for each in listed]
    _roster.separate(each for each in held if each is not None)
    offered: dict[Any, int] = {}
    shown: list[Any] = []
    for entry, parameter, winner in zip(listed, held, winners, strict=True):
        if parameter is None:
            shown.append(None)
            continue
        entry.form = form_of(described := describe(parameter))
        place = _roster.place_of(parameter)
        if winner in (team.rank, None) and place not in offered:
            offered[place] = offer(team, entry.readable(parameter, WEIGHTS))
        files = _files_of(parameter)
        shown.append([described, files and zlib.crc32(repr(files).encode()), offered.get(place)])
    return shown


def _divide(team: Team, entry: Entry, rank: int, name: int) -> Sharded:
    form = entry.form
    own = own_run(team, entry.heap, form, WEIGHTS, expert_length(form))
    mine, step = owned(team, form.numel()), entry.heap.copy_bytes // form.itemsize
    for first in mine[::step]:
        run = empty(min(step, mine.stop - first), form.dtype)
        read_from(team, {rank: name}, first, run[None])
        own.write(first - mine.start, run)
    return Sharded(team, form.numel(), own)


def _take(
    team: Team, listed: Sequence[Entry], winners: Sequence[int | None], shown: Sequence[list[Any]]
) -> list[Weights]:
    taken: dict[tuple[int, int], Weights] = {}
    keys = []
    for entry, named, by_rank in zip(listed, winners, zip(*shown, strict=True), strict=True):
        winner = next(r for r, each in enumerate(by_rank) if each) if named is None else named
        described, files, name = by_rank[winner]
        if any(each and each[0] != described for each in by_rank):
            raise _differ(f"the shape or type of {entry.name}")
        entry.form = form_of(described)
        keys.append(key := (winner, name))
        if key in taken:
            continue
        if files and all(each and each[1] == files for each in by_rank):
            taken[key] = Weights(files=_files_of(entry.parameter))
            continue
        taken[key] = Weights(sharded=_divide(team, entry, winner, name))
        if is_offloaded(parameter := entry.parameter):
            parameter._stored.will_change()
    return [taken[key] for key in keys]


def show_weights(entry: Entry, moves: bool = False) -> None:
    """Gives this rank's parameter what was agreed on. It `moves` into the heap if it can."""
    if (parameter := entry.parameter) is None or (sharded := entry.weights.sharded) is None:
        return
    if is_offloaded(parameter):
        parameter._stored.become(sharded)
    elif moves and type(parameter) is Parameter and parameter._use_count() == 1:
        become(parameter, entry.over(sharded, parameter.device))
    else:
        copy(parameter.data, entry.over(sharded))
        entry.version = parameter._version


def _settle(
    team: Team, meeting: Meeting, listed: Sequence[Entry], weights: Sequence[Weights]
) -> None:
    tied: dict[int, Tensor] = {}
    for entry, agreed in zip(listed, weights, strict=True):
        entry.weights = agreed
        if (parameter := entry.parameter) is None:
            continue
        first = tied.setdefault(id(agreed), parameter)
        if first is parameter or not is_offloaded(first):
            show_weights(entry, moves=meeting.business == Business.OFFLOAD)
        elif is_offloaded(parameter):
            parameter.data = first.data
        else:
            become(parameter, first)
        if meeting.business == Business.AFTER_STEP:
            entry.is_behind |= team.rank not in meeting.latest
            if team.rank not in meeting.wishes:
                parameter.grad = None  # it misses the others' zero_grad


def _agree_on_buffers(team: Team, winners: dict[str, int]) -> None:
    known = _buffers_by_name()

    def show() -> dict[str, Any]:
        won = {name: known[name].contiguous() for name in winners if winners[name] == team.rank}
        return {name: [describe(v), offer(team, InMemory(v, v))] for name, v in won.items()}

    def take() -> None:
        for name, winner in winners.items():
            described, offered = shown[winner][name]
            buffer = known.get(name)
            if winner != team.rank and buffer is not None and describe(buffer)[:2] == described[:2]:
                value = empty(buffer.numel(), buffer.dtype)
                read_from(team, {winner: offered}, 0, value[None])
                if not buffer.cpu().equal(value := value.view(buffer.shape)):
                    buffer.data = value.to(buffer.device)

    shown = team.together(show)
    team.together(take)


def carry_out(team: Team, meeting: Meeting) -> list[Entry]:
    """Returns the entries that are new."""
    changed, new = _winners(meeting, "changed"), _winners(meeting, "new")
    if meeting.business == Business.REWRITE:  # a rank that is behind has yet to write to the rest
        counts = collections.Counter(n for each in meeting.wishes.values() for n in each["changed"])
        changed = {number: rank for number, rank in changed.items() if counts[number] == team.size}
    if not ((buffers := _winners(meeting, "buffers")) or changed or new):
        return []
    listed: list[Entry] = [team.things[number] for number in changed]
    # What is new is the lowest rank's that has it, even if that one has not come.
    winners: list[int | None] = [*changed.values(), *[None] * len(new)]
    weights: list[Weights] = []

    def show() -> list[Any]:
        if meeting.business == Business.AFTER_STEP and not _in_step(meeting):
            raise UsageError(
                "no rank's optimizer has seen every gradient, since the ranks have had different "
                "numbers of batches; use OffloadAdamW, whose state they share"
            )
        listed.extend(_new_entries(team, meeting, list(new)))
        return _show(team, listed, winners)

    shown = team.together(show)
    team.together(lambda: weights.extend(_take(team, listed, winners, shown)))
    team.offers = []
    for entry in (added := listed[len(changed) :]):
        team.keep(entry.number, entry)
        if entry.parameter is not None:
            entries[entry.parameter] = entry
    team.together(lambda: _settle(team, meeting, listed, weights))
    for entry in added:
        team.hold(entry.number, entry.parameter)
    if buffers:
        _agree_on_buffers(team, buffers)
    return added
