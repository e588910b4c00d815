"""Requests from any rank to any other, whatever that one's script is doing.

Each rank has a thread for each peer, which answers from what is here and never asks. So every
request is answered. One pair's requests and answers alternate on a channel of their own, which
takes only `send` and `recv` with a named peer and no tag, as in NCCL. The bytes are in host memory,
so the channels are gloo's.
"""

import contextlib
import datetime
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ResourceError
from ._interrupts import uninterrupted

FOREVER = datetime.timedelta(days=3650)
_FRAME_BYTES = 512  # a longer message has its rest in a second one
_LENGTH_BYTES = 8
_GOODBYE = "goodbye"

# Sends one part of a long answer: a note that JSON can hold, and some bytes.
Reply = Callable[[Any, Tensor], None]


def open_gloo(group: "dist.ProcessGroup") -> Any:
    """A group of our own: it carries CPU tensors beside NCCL, and outlives the user's."""
    store = group.get_group_store()
    prefix = f"overspill/{store.add(f'overspill/opened/{group.rank()}', 1)}"
    store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)


def _tensor_over(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class Lost(ResourceError):
    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} has ended, and its share of the model with it")


def _frames(message: Any) -> list[Tensor]:
    text = json.dumps(message).encode()
    data = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_FRAME_BYTES)
    return [_tensor_over(part) for part in (data[:_FRAME_BYTES], data[_FRAME_BYTES:]) if part]


class _Channel:
    """Transfers are started together and then awaited, since each wait costs a round trip."""

    def __init__(self, group: Any, peer: int) -> None:
        self._group, self.peer = group, peer
        self.lock = threading.Lock()  # between this rank's threads that ask
        self._started: list[Any] = []
        self._frame = bytearray(_FRAME_BYTES)
        self._is_lost = False

    def _start(self, transfer: Any, data: Tensor) -> None:
        try:
            self._started.append(transfer([data], self.peer, 0))
        except RuntimeError:
            self._is_lost = True

    def send(self, *parts: Tensor) -> None:
        for each in parts:
            self._start(self._group.send, each)

    def expect(self, room: Tensor | None = None) -> None:
        """Some bytes, or else a message."""
        self._start(self._group.recv, _tensor_over(self._frame) if room is None else room)

    def wait(self, timeout: datetime.timedelta = dist.default_pg_timeout) -> None:
        started, self._started = self._started, []
        for each in started:
            try:
                each.wait(timeout)
            except RuntimeError:
                self._is_lost = True
        if self._is_lost:
            raise Lost(self.peer)

    def message(self, timeout: datetime.timedelta = dist.default_pg_timeout) -> Any:
        """The one that was expected."""
        self.wait(timeout)
        end = _LENGTH_BYTES + int.from_bytes(self._frame[:_LENGTH_BYTES], "little")
        if rest := bytearray(max(end - _FRAME_BYTES, 0)):
            self.expect(_tensor_over(rest))
            self.wait()
        return json.loads((self._frame + rest)[_LENGTH_BYTES:end])

    def reply(self, note: Any, data: Tensor) -> None:
        self.send(*_frames({"note": note, "bytes": data.nbytes}), data.view(torch.uint8))
        self.wait()

    def result(self, end: dict[str, Any]) -> Any:
        if "failure" in end:
            raise ResourceError(f"rank {self.peer} failed: {end['failure']}")
        return end["result"]


class Line:
    """`services` are called by name, with the asking rank and the request's arguments."""

    def __init__(
        self,
        group: "dist.ProcessGroup",
        services: Mapping[str, Callable[..., Any]],
        on_loss: Callable[[int], None],
    ) -> None:
        rank = group.rank()
        self.peers = [each for each in range(group.size()) if each != rank]
        by_direction = open_gloo(group), open_gloo(group)
        self._out = {peer: _Channel(by_direction[rank < peer], peer) for peer in self.peers}
        self._in = {peer: _Channel(by_direction[peer < rank], peer) for peer in self.peers}
        self._services, self._on_loss = services, on_loss
        self._servers = [
            threading.Thread(target=self._serve, args=[each], daemon=True)
            for each in self._in.values()
        ]
        self._parted: set[int] = set()

    def start(self) -> None:
        for each in self._servers:
            each.start()

    def _answer(self, channel: _Channel, wanted: int | None, name: str, *arguments: Any) -> None:
        try:
            end = {"result": self._services[name](channel.peer, *arguments)}
        except Exception as failure:
            end = {"failure": str(failure) or repr(failure)}
        if wanted:  # so many bytes, which are expected even after a failure
            data = end.pop("result", None)
            channel.send(_tensor_over(bytearray(wanted)) if data is None else data)
        if wanted is not None:
            channel.send(*_frames({"result": None} | end))

    def _serve(self, channel: _Channel) -> None:
        with contextlib.suppress(Lost):
            while True:
                channel.expect()
                if (request := channel.message(FOREVER)) == _GOODBYE:
                    break
                self._answer(channel, *request)
        self._on_loss(channel.peer)

    def reply_to(self, rank: int) -> Reply:
        """For a service that `stream` has called."""
        return self._in[rank].reply

    @contextlib.contextmanager
    def _holding(self, ranks: Iterable[int]) -> Iterator[list[_Channel]]:
        channels = [self._out[rank] for rank in sorted(ranks)]
        with uninterrupted(), contextlib.ExitStack() as stack:
            for each in channels:
                stack.enter_context(each.lock)
            yield channels

    def _check_present(self, ranks: Iterable[int]) -> None:
        for rank in sorted(self._parted.intersection(ranks)):
            raise Lost(rank)

    def tell_all(self, *request: Any) -> None:
        """With no answer. A rank that has ended is left out."""
        frames = _frames([None, *request])
        with self._holding(self.peers) as channels:
            present = [each for each in channels if each.peer not in self._parted]
            for each in present:
                each.send(*frames)
            for each in present:
                with contextlib.suppress(Lost):
                    each.wait()

    def ask(self, requests: Mapping[int, tuple[Sequence[Any], Tensor | None]]) -> list[Any]:
        """One request each to some ranks, which work on them at the same time.

        A result is bytes, for which a request comes with the room, or else what JSON can hold.
        """
        results, failures = [], []
        with self._holding(requests) as channels:
            self._check_present(requests)
            for each in channels:
                request, room = requests[each.peer]
                each.send(*_frames([0 if room is None else room.nbytes, *request]))
                if room is not None:
                    each.expect(room)
                each.expect()
            for each in channels:
                try:
                    results.append(each.result(each.message()))
                except ResourceError as failure:  # the other answers must still be taken
                    failures.append(failure)
        if failures:
            raise failures[0]
        return results

    def stream(self, rank: int, request: Sequence[Any], take: Reply) -> None:
        """A request whose answer comes in parts. `take` is given each."""
        failure: Exception | None = None
        with self._holding([rank]) as (channel,):
            self._check_present([rank])
            channel.send(*_frames([0, *request]))
            channel.expect()
            while "note" in (part := channel.message()):
                channel.expect(data := torch.empty(part["bytes"], dtype=torch.uint8, device="cpu"))
                channel.wait()
                channel.expect()
                try:
                    if not failure:
                        take(part["note"], data)
                except Exception as error:  # raised later, or the next request would get the rest
                    failure = error
        channel.result(part)
        if failure:
            raise failure

    def part_from(self, rank: int) -> None:
        """Ends the thread that serves this rank there."""
        with contextlib.suppress(Lost), self._holding([rank]) as (channel,):
            if rank not in self._parted:
                self._parted.add(rank)
                channel.send(*_frames(_GOODBYE))
                channel.wait()

    def close(self, seconds: float) -> None:
        """The others part from this rank in turn. A thread left in gloo would abort the exit."""
        for rank in self.peers:
            self.part_from(rank)
        for each in self._servers:
            each.join(seconds)
