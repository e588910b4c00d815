"""OffloadAdamW for a model that ranks share. Each steps its own run of every weight."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ResourceError, UsageError
from ._agreeing import show_weights
from ._fetching import in_memory_order
from ._mapped import Evictor
from ._optimizer import ArrayUpdate, Optimizer, Piece, Visitor
from ._reducing import add_up, mean_of, term_of
from ._roster import Entry, describe, entries, optimizers, parameters_of
from ._shards import InMemory, Sharded, own_run, owned
from ._state import Saved, take_snapshot
from ._storage import WEIGHTS, empty, sources_within
from ._team import Business, Meeting, Team
from ._tensor import expert_length, is_offloaded


@dataclasses.dataclass
class _Share:
    """This rank's part of one optimizer. Its keys are the numbers of entries."""

    number: int
    native: Optimizer
    pieces: dict[int, Piece | None] = dataclasses.field(default_factory=dict)
    forms: dict[int, Any] = dataclasses.field(default_factory=dict)
    steps: dict[int, int] = dataclasses.field(default_factory=dict)
    has_failed: bool = False

    def check_usable(self) -> None:
        if self.has_failed:
            raise ResourceError(
                "a step or a load has failed midway; the optimizer can only be closed"
            )

    def place(self, team: Team, listed: Sequence[Entry], steps: Mapping[int, int]) -> None:
        """Makes room for entries that have had so many steps."""
        added = [each for each in listed if self.forms.get(each.number) != describe(each.form)]
        for each in added:
            if steps.get(each.number):
                raise UsageError(
                    f"{each.name} has changed to {each.form.dtype} of shape "
                    f"{list(each.form.shape)} since it got its state; "
                    "`del optimizer.state[parameter]` starts it afresh"
                )
        runs = [owned(team, each.form.numel()) for each in added]
        sizes = [(len(run), each.form.dtype) for run, each in zip(runs, added, strict=True) if run]
        numbers = self.native.add(sizes)
        for each, run in zip(added, runs, strict=True):
            self.pieces[each.number] = Piece(next(numbers), run.start) if run else None
            self.forms[each.number] = describe(each.form)

    def sweep(self, method: Any, numbers: Sequence[int], visit: Visitor) -> None:
        items = [item for item, number in enumerate(numbers) if self.pieces[number]]
        pieces = [self.pieces[numbers[item]] for item in items]
        method(pieces, lambda item, *rest: visit(items[item], *rest))


def serve_state(team: Team) -> None:
    def give(rank: int, number: int, numbers: list[int]) -> None:
        share, reply = team.things[number], team.line.reply_to(rank)
        share.sweep(
            share.native.save,
            numbers,
            lambda item, part, start, run: reply([item, part, start], run),
        )

    team.services["state"] = give


def _share_for(team: Team, meeting: Meeting, some: Entry) -> _Share:
    """A rank that has missed the first steps has no number for it yet."""
    known = [wish["share"] for wish in meeting.wishes.values() if wish["share"]]
    if len(set(known)) > 1:
        raise UsageError("the ranks have come with different optimizers")
    if known:
        return team.things[known[0]]  # type: ignore[no-any-return]
    share = _Share(team.new_number(), Optimizer(some.heap))
    team.keep(share.number, share)
    return share


def _weights_to_step(team: Team, entry: Entry) -> Sharded:
    """Before the first step, each rank's run is still in the user's files."""
    weights, form, parameter = entry.weights, entry.form, entry.parameter
    mine = owned(team, form.numel())
    if is_offloaded(parameter):
        parameter._stored.will_change()
    if weights.sharded is None:
        sources = sources_within(weights.files, mine.start, len(mine))
        own = own_run(team, entry.heap, form, WEIGHTS, expert_length(form), sources)
        return Sharded(team, form.numel(), own)
    if parameter is not None and not is_offloaded(parameter) and mine:  # `.data` changes unseen
        InMemory(parameter, form).read([mine.start], len(mine), run := empty(len(mine), form.dtype))
        weights.sharded.own.write(0, run)
    return weights.sharded


class _Step:
    """One meeting. The ranks of the latest backward pass say what is stepped, and how."""

    def __init__(self, team: Team, meeting: Meeting) -> None:
        self._team, self._meeting = team, meeting
        self._settings: dict[int, Sequence[float]] = {}
        for rank in meeting.latest:
            wish = meeting.wishes[rank]
            for number, group in wish["work"]:
                self._settings.setdefault(number, wish["settings"][group])
        self._listed: list[Entry] = [team.things[each] for each in self._settings]
        self._updates: list[ArrayUpdate] = []
        self._weights: dict[int, Sharded] = {}  # by the id of what was agreed on

    def _show(self) -> list[Any] | None:
        if self._team.rank not in self._meeting.latest:
            return None
        gradients = [(each, getattr(each.parameter, "grad", None)) for each in self._listed]
        return [None if g is None else term_of(self._team, each, g) for each, g in gradients]

    def _prepare(self, shown: list[Any]) -> None:
        """All that may fail before anything has changed."""
        team, meeting = self._team, self._meeting
        self._share = share = _share_for(team, meeting, self._listed[0])
        share.check_usable()
        self._steps = share.steps | dict(meeting.wishes[meeting.latest[0]]["steps"])
        share.place(team, self._listed, self._steps)
        for item, entry in enumerate(self._listed):
            self._steps[entry.number] = step = self._steps.get(entry.number, 0) + 1
            if id(entry.weights) not in self._weights:
                self._weights[id(entry.weights)] = _weights_to_step(team, entry)
            terms = mean_of([shown[rank][item] for rank in meeting.latest])
            if len(terms) == 1 and terms[0].rank is None and math.isfinite(terms[0].weight):
                gradient, scale = team.things[terms[0].name], terms[0].weight
            else:  # the script has changed it since the backward pass, or its scale is not finite
                gradient, scale = add_up(team, entry, terms)[0], 1
            if piece := share.pieces[entry.number]:
                *settings, sign = self._settings[entry.number]
                weights = self._weights[id(entry.weights)].own
                update = ArrayUpdate(piece, weights, gradient, step, (*settings, sign * scale))
                self._updates.append(update)

    def _commit(self) -> None:
        self._bind()
        for each in self._weights.values():
            each.forget_copy()
        self._share.native.step_arrays(self._updates)

    def _conclude(self) -> None:
        for entry in self._listed:
            entry.weights.sharded = self._weights[id(entry.weights)]
            show_weights(entry)
            if (parameter := entry.parameter) is not None:
                torch.autograd.graph.increment_version(parameter)
                entry.version = parameter._version
                if self._team.rank not in self._meeting.wishes:
                    parameter.grad = None  # it misses the others' zero_grad

    def _bind(self) -> None:
        """Also on a rank that has missed the first step, and may yet save the state."""
        team, meeting, share = self._team, self._meeting, self._share
        team.keep(share.number, share, meeting.wishes)
        if team.rank in meeting.wishes:
            meeting.guest.bind(share)
        elif not any(wish["share"] for wish in meeting.wishes.values()):
            alike = (e for e in list(optimizers) if _subject(parameters_of(e)) == meeting.subject)
            states = (each._among_ranks() for each in alike)
            if unbound := next((each for each in states if each and not each.share), None):
                unbound.bind(share)
            else:
                team.hold(share.number, None)

    def run(self) -> None:
        if not self._listed:
            return
        team = self._team
        shown = team.together(self._show)
        team.together(lambda: self._prepare(shown))
        self._share.has_failed = True
        team.together(self._commit)
        self._share.has_failed, self._share.steps = False, self._steps
        team.together(self._conclude)


def carry_out_step(team: Team, meeting: Meeting) -> None:
    _Step(team, meeting).run()


def carry_out_load(team: Team, meeting: Meeting) -> None:
    def check() -> None:
        if len(meeting.wishes) < team.size:
            raise UsageError("all ranks must call the optimizer's load_state_dict")
        if any(each["steps"] != meeting.wishes[0]["steps"] for each in meeting.wishes.values()):
            raise UsageError("the ranks differ in their state dicts")

    team.together(check)
    meeting.guest(meeting)


class ShardedState:
    """One OffloadAdamW's view of the state. The ranks may also step without it."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.share: _Share | None = None
        self._drop: Callable[[], Any] = lambda: None
        self._shown_steps: dict[int, int] = {}

    def bind(self, share: _Share) -> None:
        if not self.share:
            self.share, self._drop = share, self.team.hold(share.number, self)

    def _set_steps(self, parameters: Sequence[Tensor], state: Mapping[Tensor, Any]) -> list[Any]:
        """The counts that the script has changed or deleted."""
        counts = (
            (entries[each].number, int(state.get(each, {}).get("step", 0)))
            for each in parameters
            if each in entries
        )
        return [pair for pair in counts if pair[1] != self._shown_steps.get(pair[0], 0)]

    def show_steps(self, parameters: Sequence[Tensor], state: Any) -> None:
        kept = dict(self._set_steps(parameters, state))
        steps = self.share.steps if self.share else {}
        for each in filter(entries.__contains__, parameters):
            if steps.get(number := entries[each].number) and number not in kept:
                state[each]["step"] = self._shown_steps[number] = steps[number]

    def step(
        self, parameters: Sequence[Tensor], state: Any, work: Callable[[], dict[Tensor, Any]]
    ) -> None:
        """`work` gives the settings of each parameter that has a gradient."""

        def wish() -> dict[str, Any]:
            listed = {each: own for each, own in work().items() if each in entries}
            settings = list(dict.fromkeys(listed.values()))
            return {
                "share": self.share and self.share.number,
                "settings": settings,
                "work": [[entries[each].number, settings.index(listed[each])] for each in listed],
                "steps": self._set_steps(parameters, state),
            }

        steps = self.share and self.share.steps
        self.team.attend(Business.STEP, wish, _subject(parameters), guest=self)
        if self.share and self.share.steps is not steps:  # it has taken the script's counts
            self._shown_steps |= dict(self._set_steps(parameters, state))
        self.show_steps(parameters, state)

    def save(self, stepped: Sequence[Tensor]) -> list[Saved]:
        """Rank 0 gets all of the state, and another rank only its own share."""
        team, listed = self.team, [entries[each] for each in stepped]
        share: Any = self.share
        share.check_usable()
        forms, numbers = [each.form for each in listed], [each.number for each in listed]
        spans = [owned(team, f.numel()) if team.rank else range(f.numel()) for f in forms]

        def sweep(keep: Visitor) -> None:
            def take(note: list[int], data: Tensor) -> None:
                item, part, start = note
                keep(item, part, start, data.view(torch.float32))

            share.sweep(share.native.save, numbers, keep)
            for rank in () if team.rank else team.line.peers:
                team.line.stream(rank, ["state", share.number, numbers], take)

        taken = take_snapshot(listed[0].heap.folder, forms, spans, sweep)
        for parts, form in () if team.rank else zip(taken, forms, strict=True):
            parts.update({k: v.as_strided(form.shape, form.stride()) for k, v in parts.items()})
        return [Saved(*pair) for pair in zip(taken, spans, strict=True)]

    def load(
        self,
        parameters: Sequence[Tensor],
        saved: Mapping[Tensor, Saved],
        steps: Mapping[Tensor, int],
    ) -> None:
        team, listed = self.team, [entries[each] for each in saved if each in entries]
        given = [_in_order_of(entries[each].form, saved[each]) for each in saved if each in entries]
        counts = {entries[each].number: steps[each] for each in saved if each in entries}
        evictor, shares = Evictor(), []

        def prepare(meeting: Meeting) -> None:
            for entry, held in zip(listed, given, strict=True):
                held.check_holds(owned(team, entry.form.numel()))
            some = next(entries[each] for each in parameters if each in entries)
            shares.append(share := _share_for(team, meeting, some))
            share.check_usable()
            share.place(team, listed, {})

        def fill(item: int, part: int, start: int, run: Tensor) -> None:
            given[item].read(part, start, run, evictor)

        def load_all(meeting: Meeting) -> None:
            team.together(lambda: prepare(meeting))
            team.keep((share := shares[0]).number, share, meeting.wishes)
            self.bind(share)
            share.has_failed = True
            team.together(lambda: share.sweep(share.native.load, list(counts), fill))
            share.has_failed, share.steps, self._shown_steps = False, counts, dict(counts)

        wish = {"share": self.share and self.share.number, "steps": list(counts.items())}
        team.attend(Business.LOAD, lambda: wish, _subject(parameters), guest=load_all)

    def usage(self) -> dict[str, Any]:
        return self.share.native.usage() if self.share else {}

    def close(self) -> None:
        """The state goes once every rank has closed its optimizer."""
        share, self.share = self.share, None
        self._drop()
        if share and not share.has_failed:  # a step that is put off would keep its state
            share.native.settle()
        self.team.tell_drops()


def _in_order_of(form: Tensor, saved: Saved) -> Saved:
    """Ranks divide a weight as it lies in memory. One rank's share is flat, and so already is."""
    order = in_memory_order(form)
    parts = {k: v.permute(order) if v.shape == form.shape else v for k, v in saved.parts.items()}
    return saved._replace(parts=parts)


def _subject(parameters: Iterable[Tensor]) -> int:
    """Tells apart the optimizers of different parameters."""
    return min((entries[each].number for each in parameters if each in entries), default=0)
