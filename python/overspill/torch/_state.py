"""The moments and master weights of parameters, on all ranks together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from . import _flat
from ._heap import Heap
from ._mapped import Evictor, Snapshot
from ._optimizer import PARTS, Optimizer, Piece, Update, Visitor, parts_of
from ._ranks import Alone
from ._tensor import is_offloaded

_SAMPLED_ELEMENTS = 16


class Place(NamedTuple):
    """Where one parameter's state is."""

    number: int  # the same on all ranks
    shape: torch.Size
    dtype: torch.dtype
    owned: Sequence[range]  # its elements on each rank


class Saved(NamedTuple):
    """Tensors of a state dict, by the names in PARTS, which hold these elements of a parameter."""

    parts: Mapping[str, Tensor]
    elements: range

    def check_holds(self, needed: range) -> None:
        if needed and (needed.start < self.elements.start or needed.stop > self.elements.stop):
            raise InputError(
                "this state dict holds only one rank's share, and not the one that is needed "
                "here; load the one that rank 0 saved, which is whole"
            )

    def read(self, part: int, start: int, run: Tensor, evictor: Evictor) -> None:
        if (source := self.parts.get(PARTS[part])) is None:
            run.zero_()  # a master of zero starts from the weights
            return
        start -= self.elements.start
        _flat.read(source, start, run)
        evictor.evict(source, start, start + len(run))


def take_snapshot(
    folder: str, forms: Sequence[Any], spans: Sequence[range], sweep: Callable[[Visitor], None]
) -> list[dict[str, Tensor]]:
    """Flat tensors of what `sweep` shows its visitor: for each form, the parts of its type."""
    names = [(item, name) for item, form in enumerate(forms) for name in parts_of(form.dtype)]
    index = {name: i for i, name in enumerate(names)}
    with Snapshot(folder, [len(spans[item]) for item, _ in names], torch.float32) as snapshot:

        def take(item: int, part: int, start: int, run: Tensor) -> None:
            snapshot.write(index[item, PARTS[part]], start - spans[item].start, run)

        sweep(take)
        tensors = snapshot.tensors()
    parts: list[dict[str, Tensor]] = [{} for _ in forms]
    for (item, name), tensor in zip(names, tensors, strict=True):
        parts[item][name] = tensor
    return parts


def _address(tensor: Tensor) -> object:
    return (tensor._stored, tensor.storage_offset()) if is_offloaded(tensor) else tensor.data_ptr()


def _sample(parameter: Tensor) -> list[float]:
    sample = torch.empty(min(parameter.numel(), _SAMPLED_ELEMENTS), device="cpu")
    _flat.read(parameter, (parameter.numel() - len(sample)) // 2, sample)
    return sample.tolist()


class State:
    """It holds no parameter, since it may outlive them to answer rank 0."""

    def __init__(self, options: Mapping[str, object], shared: Heap | None, ranks: Alone) -> None:
        self.ranks, self.is_shared = ranks, bool(shared)
        with ranks.together():
            self.native = Optimizer(shared or Heap(options, ranks.on_host))
        self._pieces: list[Piece | None] = []  # by the number of a place
        self._weights_compared = False

    def make_places(self, parameters: Sequence[Tensor]) -> list[Place]:
        """Parameters over the same memory are cut alike, so that one rank steps each element."""
        keys = [(each.device, _address(each), each.shape, each.stride()) for each in parameters]
        lengths = {key: each.numel() for key, each in zip(keys, parameters, strict=True)}
        cuts = dict(zip(lengths, self.ranks.cut(list(lengths.values())), strict=True))
        places = [
            Place(number, each.shape, each.dtype, cuts[key])
            for number, (each, key) in enumerate(
                zip(parameters, keys, strict=True), len(self._pieces)
            )
        ]
        self.ranks.agree("their parameters' shapes or types", lambda: places)
        mine = [(place.owned[self.ranks.rank], place.dtype) for place in places]
        with self.ranks.together():
            numbers = self.native.add([(len(owned), dtype) for owned, dtype in mine if owned])
        self._pieces += [Piece(next(numbers), owned.start) if owned else None for owned, _ in mine]
        return places

    def step(self, work: Sequence[tuple[Place, Tensor, Tensor, int, tuple[float, ...]]]) -> None:
        """Takes the fields of an Update, with a place for the piece."""
        if not self._weights_compared:
            self.ranks.agree("their weights", lambda: [_sample(each[1]) for each in work])
            self._weights_compared = bool(work)
        pieces = [self._pieces[each[0].number] for each in work]
        with self.ranks.together():
            self.native.step(
                [
                    Update(piece, *each[1:])
                    for piece, each in zip(pieces, work, strict=True)
                    if piece
                ]
            )
        for place, weights, *_ in work:
            self.ranks.share(weights, place.owned)

    def _held(self, numbers: Iterable[int]) -> tuple[list[int], list[Piece]]:
        """The pieces that this rank has of some places, and where each stands among those."""
        pieces = [self._pieces[number] for number in numbers]
        return [i for i, piece in enumerate(pieces) if piece], [piece for piece in pieces if piece]

    def save_share(self, numbers: list[int], take: Visitor) -> None:
        items, pieces = self._held(numbers)
        self.native.save(pieces, lambda item, part, start, run: take(items[item], part, start, run))

    def save(self, places: Sequence[Place]) -> list[Saved]:
        """Rank 0 gets all of the state, and another rank only its own share."""
        rank = self.ranks.rank
        spans = [place.owned[rank] if rank else range(place.shape.numel()) for place in places]
        numbers = [place.number for place in places]

        def sweep(take: Visitor) -> None:
            self.save_share(numbers, take)
            self.ranks.collect(numbers, take)

        taken = take_snapshot(self.native.usage()["offload_dir"], places, spans, sweep)
        return [
            Saved(parts if rank else {k: v.view(place.shape) for k, v in parts.items()}, span)
            for parts, place, span in zip(taken, places, spans, strict=True)
        ]

    def load(self, places: Sequence[Place], saved: Sequence[Saved]) -> None:
        items, pieces = self._held(place.number for place in places)
        evictor = Evictor()

        def fill(item: int, part: int, start: int, run: Tensor) -> None:
            saved[items[item]].read(part, start, run, evictor)

        with self.ranks.together():
            for item in items:
                saved[item].check_holds(places[item].owned[self.ranks.rank])
        with self.ranks.together():
            self.native.load(pieces, fill)
