"""What a running job tells its caller."""

from typing import NamedTuple


class Step(NamedTuple):
    """One optimizer step, as in log.jsonl."""

    step: int  # from 1
    loss: float
    grad_norm: float  # before clipping
    learning_rate: float
    tokens: int  # targets counted
    seconds: float
    skipped: bool  # the gradient was not finite, so nothing changed


class Progress(NamedTuple):
    activity: str  # "downloading", "training", ...
    unit: str  # "bytes", "steps", "rows", ...
    done: int
    total: int  # 0 when unknown
    tokens: int  # processed so far in this activity
