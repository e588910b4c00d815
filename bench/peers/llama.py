"""llama.cpp's side of the comparison, through its C API."""

import statistics
import time
from typing import Any

import llama_cpp as llama
import numpy as np

from bench.support.machine import THREADS, available_memory

ATTENTIONS = [llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama.LLAMA_FLASH_ATTN_TYPE_DISABLED]


class Session:
    """A context of `rows` sequences, which all grow alike."""

    def __init__(self, model: Any, rows: int, length: int, flash_attention: int) -> None:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = rows * max(length, 256), rows
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = flash_attention
        self.context = llama.llama_init_from_model(model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch = llama.llama_batch_init(rows * length, 0, 1)
        self.length = 0

    def extend(self, ids: np.ndarray) -> np.ndarray:
        """Runs each row of `ids`, and returns a column of the likeliest next tokens."""
        rows, count = ids.shape
        batch = self.batch
        batch.n_tokens = ids.size
        for at, (row, column) in enumerate(np.ndindex(rows, count)):
            batch.token[at], batch.pos[at] = int(ids[row, column]), self.length + column
            batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = 1, row, column == count - 1
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.length += count
        logits = llama.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (rows, self.vocabulary)).argmax(1, keepdims=True)

    def all_logits(self, ids: np.ndarray) -> np.ndarray:
        """Of each token of one row."""
        batch = self.batch
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at] = int(token), at
            batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = 1, 0, True
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(ids), self.vocabulary))


def pass_times(model: Any, ids: np.ndarray, passes: int, flash_attention: int) -> list[float]:
    """The seconds of each pass of continuing these rows greedily."""
    session = Session(model, len(ids), ids.shape[1] + passes, flash_attention)
    times = [time.perf_counter()]
    for _ in range(passes):
        ids = session.extend(ids)
        times.append(time.perf_counter())
    llama.llama_free(session.context)
    return list(np.diff(times))


def pass_seconds(model: Any, rows: int, length: int, passes: int, flash_attention: int) -> float:
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    ids = np.random.default_rng(1).integers(3, vocabulary, (rows, length))
    return statistics.median(pass_times(model, ids, passes, flash_attention))


def load(path: str, repack: bool = True) -> Any:
    llama.llama_backend_init()
    settings = llama.llama_model_default_params()
    settings.use_extra_bufts = repack
    model = llama.llama_model_load_from_file(path.encode(), settings)
    if not model:
        raise RuntimeError(f"{path} did not load")
    pass_seconds(model, 1, 1, 1, ATTENTIONS[0])
    return model


def generate(path: str, cases: list[tuple[int, int, int]], in_memory: bool) -> list[float]:
    """The seconds of a pass, for each case of rows, their length and passes. In memory, the faster
    of its two attentions."""
    model = load(path)
    return [
        min(pass_seconds(model, *case, attention) for attention in ATTENTIONS[: 1 + in_memory])
        for case in cases
    ]


def continue_rows(path: str, batches: list[list[list[int]]], steps: int) -> list[float]:
    """For each batch of prompts, the seconds of their pass and then of a step of decoding, each
    with the faster of its two attentions."""
    model, seconds = load(path), []
    for ids in batches:
        runs = [pass_times(model, np.array(ids), 1 + steps, each) for each in ATTENTIONS]
        seconds += [min(run[0] for run in runs), min(statistics.mean(run[1:]) for run in runs)]
    return seconds


def follow(
    path: str, prompts: list[list[int]], tokens: list[int], repack: bool, memory_bytes: int
) -> list[float]:
    """The seconds of the last prompt, those of the mean step through the tokens after it, and the
    bytes of a ballast that leaves only `memory_bytes` to llama.cpp and the page cache. With 0 there
    is none, and a first run warms the cache."""
    ballast = np.ones(max(available_memory() - memory_bytes, 0) if memory_bytes else 0, np.uint8)
    model = load(path, repack)
    rows = [[prompt] for prompt in prompts[:-1]]
    rows += [[prompts[-1], *([token] for token in tokens)]] * (1 if memory_bytes else 2)
    for passes in rows:
        session = Session(model, 1, sum(map(len, passes)), ATTENTIONS[0])
        times = [time.perf_counter()]
        for ids in passes:
            session.extend(np.array([ids]))
            times.append(time.perf_counter())
        llama.llama_free(session.context)
    return [times[1] - times[0], (times[-1] - times[1]) / len(tokens), ballast.size]
