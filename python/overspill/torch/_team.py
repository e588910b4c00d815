"""The ranks that share offloaded models, and the meetings at which those change.

What is shared changes only in a meeting, which every rank attends. Between meetings any rank reads
any of it, by request. Two rules keep a meeting from waiting for ever:

1. Ranks need not come for the same business. Each says what it came for, all carry out the one
   that is earliest in a training step, and whoever came for another stays for the next meeting.
2. A rank that cannot come, since its script has ended or waits in a collective that the others
   have not reached, is stood in for by a thread: its deputy.

So what a meeting does depends on the order of each rank's own calls, and never on timing.
"""

import collections
import contextlib
import enum
import json
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import OverspillError, ResourceError
from ._interrupts import uninterrupted
from ._line import Line, Lost

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 5
_NUMBERS_A_ROUND = 1 << 24


class Business(enum.IntEnum):
    """In the order of rule 1."""

    FORWARD = enum.auto()
    REDUCE = enum.auto()
    BEFORE_STEP = enum.auto()
    STEP = enum.auto()
    AFTER_STEP = enum.auto()
    REWRITE = enum.auto()
    AGREE = enum.auto()
    OFFLOAD = enum.auto()
    LOAD = enum.auto()


class Meeting(NamedTuple):
    business: Business
    subject: int
    wishes: dict[int, Any]  # of the ranks that came for this, lowest first
    latest: list[int]  # those of them that were in the latest backward pass, and know its result
    by_deputy: bool  # on this rank
    guest: Any  # what this rank has come with, for its own use


def _count_collectives() -> int | None:
    """How many the script has started in the default group."""
    group: Any = dist.group.WORLD
    return None if group is None else int(group._get_sequence_number_for_group())


def _waits_in_distributed() -> bool:
    """gloo also counts `send` and `recv`, so its count alone proves nothing. NCCL's calls return
    at once, and the script then waits elsewhere."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    inside = frame is not None and frame.f_globals.get("__name__", "").startswith(dist.__name__)
    with contextlib.suppress(ValueError):  # the group is gone
        return inside or "nccl" in dist.get_backend()
    return False


class Team:
    def __init__(self, carry_out: Callable[[Meeting], Any]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.process = os.getpid()
        self.things: dict[int, Any] = {}  # that all ranks know by a number
        self.offers: list[Any] = []  # that the others may read during this meeting
        self.backward_passes = 0  # that all ranks know of
        self.last_backward_pass = 0  # of those, that this one's script has caught up with
        self._carry_out = carry_out
        self._floor = threading.Lock()  # between the script and its deputy
        self._round = self._numbered = 0
        self._counted = _count_collectives() or 0  # when all ranks were last at one place
        self._agreed_failure: BaseException | None = None
        self._unwanted: collections.deque[int] = collections.deque()  # finalizers add to it
        self._news = threading.Condition()  # with the line's threads, over what follows
        self._posts: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        self._dropped: dict[int, set[int]] = collections.defaultdict(set)
        self._finished: set[int] = set()
        self._lost: set[int] = set()
        self._broken: str | None = None
        self._has_left = False
        self.services: dict[str, Callable[..., Any]] = {
            "post": self._on_post,
            "drop": self._on_drop,
            "finish": self._on_finish,
            "break": self._on_break,
            "awaits": lambda _rank, count: self._is_past([count]),
        }
        self.line = Line(dist.distributed_c10d._get_default_group(), self.services, self._on_loss)

    def start(self) -> None:
        self.line.start()
        threading.Thread(target=self._deputize, daemon=True).start()
        # Unlike atexit, this also runs in a rank that multiprocessing has forked.
        multiprocessing.util.Finalize(None, self._leave, exitpriority=1)

    # ---- News

    def _on_post(self, rank: int, turn: int, value: Any) -> None:
        with self._news:
            self._posts[turn][rank] = value
            self._news.notify_all()

    def _on_finish(self, rank: int) -> None:
        with self._news:
            self._finished.add(rank)
            self._news.notify_all()

    def _on_break(self, rank: int, cause: str) -> None:
        with self._news:
            self._broken = self._broken or f"rank {rank} {cause}"
            self._news.notify_all()

    def _on_loss(self, rank: int) -> None:
        with self._news:
            self._lost.add(rank)
            self._news.notify_all()

    # ---- Things, which last until every rank has dropped them

    def new_number(self) -> int:
        """In a meeting, where all ranks ask alike."""
        self._numbered += 1
        return self._round * _NUMBERS_A_ROUND + self._numbered

    def keep(self, number: int, thing: Any, holders: Collection[int] = ()) -> None:
        """Each rank then calls `hold`. `holders` take up again what they have dropped."""
        with self._news:
            self.things[number] = thing
            self._dropped[number].difference_update(holders)

    def hold(self, number: int, holder: object | None) -> Callable[[], Any]:
        """This rank holds a thing while an object lives, or until the result is called."""
        if holder is None:
            self._unwanted.append(number)
            return lambda: None
        finalizer = weakref.finalize(holder, self._unwanted.append, number)
        finalizer.atexit = False
        return finalizer

    def _on_drop(self, rank: int, numbers: list[int]) -> None:
        freed = []  # after the lock's release, since that takes the heap's
        with self._news:
            for number in numbers:
                self._dropped[number].add(rank)
                if number in self.things and len(self._dropped[number]) == self.size:
                    freed.append(self.things.pop(number))
                    del self._dropped[number]

    def tell_drops(self) -> None:
        numbers = []
        with contextlib.suppress(IndexError):
            while True:
                numbers.append(self._unwanted.popleft())
        if numbers:
            self._on_drop(self.rank, numbers)
            self.line.tell_all("drop", numbers)

    # ---- Meetings

    def _check_whole(self, awaited: Collection[int]) -> None:
        if self._broken:
            raise ResourceError(f"the ranks cannot train on, since {self._broken}")
        for rank in sorted(self._lost.intersection(awaited)):
            raise Lost(rank)

    def _exchange(self, value: Any) -> list[Any]:
        """Gives every rank each one's value."""
        turn, self._round, self._numbered = self._round, self._round + 1, 0
        self._on_post(self.rank, turn, json.loads(json.dumps(value)))
        self.line.tell_all("post", turn, value)
        patience = dist.default_pg_timeout
        deadline = time.monotonic() + patience.total_seconds()
        with self._news:
            while awaited := set(range(self.size)) - self._posts[turn].keys():
                self._check_whole(awaited)
                if not self._news.wait(deadline - time.monotonic()):
                    raise ResourceError(f"rank {min(awaited)} has not come in {patience}")
            posts = self._posts.pop(turn)
        return [posts[rank] for rank in range(self.size)]

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """In a meeting. Gives each rank's result, or raises on all if it has failed on one."""
        first_number, failure = self.new_number(), None
        try:
            own = {"result": work()}
        except Exception as error:
            failure, own = error, {"failure": str(error) or repr(error)}
        posts = self._exchange(own)
        failed = [rank for rank, post in enumerate(posts) if "failure" in post]
        if not failed:
            return [post["result"] for post in posts]
        with self._news:  # not all ranks know of what the work has made
            unknown = [self.things.pop(each) for each in list(self.things) if each > first_number]
        del unknown
        cause = f"rank {failed[0]} failed: {posts[failed[0]]['failure']}"
        self._agreed_failure = failure or ResourceError(cause)
        raise self._agreed_failure

    def _collectives(self) -> int | None:
        count = _count_collectives()
        return None if count is None else count - self._counted

    def _hold_meeting(self, own: dict[str, Any] | None, guest: Any = None) -> tuple[bool, Any]:
        """Returns whether it was for this rank's business, and its result."""
        try:
            posts = self._exchange(own)
            with uninterrupted():
                return self._do_business(posts, guest)
        except BaseException as failure:
            if failure is not self._agreed_failure and not self._broken:
                self._break(failure)
            raise
        finally:
            self._agreed_failure = None
            self.offers = []

    def _break(self, failure: BaseException) -> None:
        """This rank has left a meeting midway. What is shared can still be read, and saved."""
        interrupted = isinstance(failure, KeyboardInterrupt)
        text = str(failure) if isinstance(failure, OverspillError) else repr(failure)
        cause = "was interrupted" if interrupted else f"failed: {text}"
        self._on_break(self.rank, cause)
        self.line.tell_all("break", cause)

    def _do_business(self, posts: list[Any], guest: Any) -> tuple[bool, Any]:
        business, subject = first = min(post["for"] for post in posts if post)
        came = {rank: post for rank, post in enumerate(posts) if post and post["for"] == first}
        latest_pass = max(post["pass"] for post in came.values())
        if len(came) == self.size and business >= Business.BEFORE_STEP:
            self._counted = _count_collectives() or 0
        meeting = Meeting(
            Business(business),
            subject,
            {rank: post["wish"] for rank, post in came.items()},
            [rank for rank, post in came.items() if post["pass"] == latest_pass],
            posts[self.rank] is None,
            guest,
        )
        result = self._carry_out(meeting)
        if None in posts:  # a script must not wake while its deputy is at work
            self._exchange(None)
        return self.rank in came, result

    def attend(
        self,
        business: Business,
        wish: Callable[[], Any],
        subject: int = 0,
        guest: Any = None,
    ) -> Any:
        """Returns once the business is done. `wish` is asked again after each other meeting."""
        with self._floor:
            while True:
                with self._news:
                    self._check_whole(range(self.size))
                self.tell_drops()
                own = {"for": [business, subject], "wish": wish(), "pass": self.last_backward_pass}
                done, result = self._hold_meeting(own | {"count": self._collectives()}, guest)
                if done:
                    return result

    # ---- Absence

    def _is_past(self, counts: Collection[int | None]) -> bool:
        """Whether the script waits in a collective that a rank with such a count has not begun."""
        own = self._collectives()
        ahead = own is not None and any(each is not None and each < own for each in counts)
        return ahead and _waits_in_distributed()

    def _waiting_counts(self) -> list[int | None]:
        """Of the ranks that have come to the next meeting."""
        with self._news:
            posts = [] if self._broken else self._posts.get(self._round, {}).values()
            return [post.get("count") for post in posts if post]

    def _stand_in(self) -> bool:
        if not self._floor.acquire(blocking=False):
            return False
        try:
            counts = self._waiting_counts()
            if needed := bool(counts) and (self.rank in self._finished or self._is_past(counts)):
                with contextlib.suppress(Exception):  # the ranks that came have it too
                    self._hold_meeting(None)
            return needed
        finally:
            self._floor.release()

    def _deputize(self) -> None:
        standing_in = False
        while not self._has_left:
            if standing_in:
                with self._news:
                    self._news.wait_for(self._waiting_counts, _POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
            self.tell_drops()
            for rank in list(self._lost):
                self.line.part_from(rank)
            standing_in = self._stand_in()

    def _is_awaited_in_vain(self) -> bool:
        """Whether a rank is in a collective, which fails as it should only if this one exits."""
        request = ["awaits", self._collectives()], None
        with contextlib.suppress(ResourceError):
            return any(self.line.ask(dict.fromkeys(self.line.peers, request)))
        return True

    def _leave(self) -> None:
        """The others need this rank's share for as long as they run, unless it has crashed."""
        try:
            failure = getattr(sys, "last_value", None) or sys.exception()
            if failure is None or (isinstance(failure, SystemExit) and not failure.code):
                self._on_finish(self.rank)
                self.line.tell_all("finish")
                while not self._all_are_done() and not self._is_awaited_in_vain():
                    pass
        finally:
            self.line.close(_PARTING_SECONDS)
            self._has_left = True

    def _all_are_done(self) -> bool:
        with self._news:
            return self._news.wait_for(
                lambda: len(self._finished) == self.size or bool(self._lost), 10 * _POLL_SECONDS
            )
