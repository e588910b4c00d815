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
    mean_token_accuracy: float  # the share of targets that were the likeliest token
    epoch: float  # 0 outside `fit`
    tokens_per_second: float  # all that went through the model, targets or not


class Evaluation(NamedTuple):
    """A score of the held-out rows during `fit`, as in eval.jsonl."""

    step: int  # 0 under `eval_on_start`
    loss: float
    perplexity: float
    tokens: int  # targets counted
    mean_token_accuracy: float
    epoch: float
    is_best: bool  # so far, in a run that chooses a best checkpoint


class Progress(NamedTuple):
    activity: str  # "downloading", "training", ...
    unit: str  # "bytes", "steps", "rows", ...
    done: int
    total: int  # 0 when unknown
    tokens: int  # processed so far in this activity
