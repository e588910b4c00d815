"""What a job yields: a figure with its target, which becomes a row of a table."""

from typing import NamedTuple

from bench.support.harness import Run
from bench.support.machine import GIB, MIB


class Figure(NamedTuple):
    what: str
    measured: str
    against: str
    value: float  # what the target is about: a ratio, unless there is a `unit`
    at_least: float | None = None
    at_most: float | None = None
    unit: str = ""  # as it follows a number: "%", " MiB"
    decimals: int = 2  # of the ratio
    binds: bool = True  # not if another target will do instead
    headline: bool = False  # also in the README's table
    curve: dict[str, float] | None = None  # for the chart: tokens a second, by budget in MiB

    def is_met(self) -> bool | None:
        """None where no target binds."""
        if self.binds and self.at_least is not None:
            return self.value >= self.at_least
        if self.binds and self.at_most is not None:
            return self.value <= self.at_most
        return None

    def cells(self) -> list[str]:
        """What, measured, against, ratio and target, in Markdown. A miss is bold."""
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = "".join(f"{side} {x:g}{self.unit}" for side, x in bounds.items() if x is not None)
        bold = "**" if self.is_met() is False else ""
        if self.unit:
            measured, ratio = f"{bold}{self.measured}{bold}", ""
        else:
            measured, ratio = self.measured, f"{bold}{self.value:.{self.decimals}f}{bold}"
        return [self.what, measured, self.against, ratio, target if self.binds else f"({target})"]


def size(count: float) -> str:
    return f"{count / GIB:.3g} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


def rate(tokens: float, seconds: float) -> str:
    return f"{tokens / seconds:.3g} tokens/s"


def against_peer(
    what: str, tokens: int, seconds: float, peer: str, theirs: Run, at_least: float
) -> Figure:
    """`theirs` has the peer's `seconds` for as many tokens, its `peak`, and perhaps `cached`."""
    against = f"{peer}: {rate(tokens, theirs['seconds'])}, peak {size(theirs['peak'])}"
    if "cached" in theirs:
        against += f", page cache {size(theirs['cached'])}"
    return Figure(what, rate(tokens, seconds), against, theirs["seconds"] / seconds, at_least)


def either(*figures: Figure) -> list[Figure]:
    """Meeting one of these "at least" targets is enough, so only the nearest binds."""
    nearest = max(figures, key=lambda each: each.value / (each.at_least or 1))
    return [each._replace(binds=each is nearest) for each in figures]


def budget_curve(what: str, tokens: int, runs: dict[int, Run]) -> Figure:
    """More memory must never be slower. `runs` are by growing budget, in MiB."""
    rates = [tokens / run["seconds"] for run in runs.values()]
    worst = min(rates[i] / max(rates[:i]) for i in range(1, len(rates)))
    measured = f"{rates[0]:.3g} to {rates[-1]:.3g} tokens/s"
    curve = dict(zip(map(str, runs), rates, strict=True))
    return Figure(what, measured, "at worst, the fastest smaller budget", worst, 1, curve=curve)
