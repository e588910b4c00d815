"""Our side of a job on two builds, which take turns."""

import statistics
from pathlib import Path
from typing import NoReturn

from bench.support.harness import Bench, Cases


class Compared(Exception):
    """Ends a job after its first turns: what follows them is peers and figures."""


class TwoBuilds(Bench):
    def __init__(self, scratch: Path, repeats: int, other: Path) -> None:
        super().__init__(scratch, repeats)
        self.builds = (self.build, other)
        self.ratios: list[float] = []  # the median of each case so far

    def take_turns(self, ours: Cases, beside: Cases | None = None, repeats: int = 0) -> NoReturn:
        try:
            for name, case in ours.items():
                seconds: tuple[list[float], list[float]] = ([], [])
                for _ in range(self.repeats):
                    for build, times in zip(self.builds, seconds, strict=True):
                        self.build = build
                        times.append(case()["seconds"])
                self.report(name, *seconds)
        finally:
            self.build = self.builds[0]
        raise Compared

    def report(self, name: str, this: list[float], other: list[float]) -> None:
        """A ratio is of neighbours in time, so a drift in the machine's speed cancels."""
        ratios = [theirs / ours for ours, theirs in zip(this, other, strict=True)]
        self.ratios.append(statistics.median(ratios))
        print(
            f"  {name:28} {self.ratios[-1]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})   "
            f"{statistics.median(this):.3g} s against {statistics.median(other):.3g} s"
        )
