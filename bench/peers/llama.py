"""llama.cpp's side of the comparison, through its C API."""

import statistics
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

from bench.support import shapes
from bench.support.machine import THREADS


def write_gguf(path: str, fields: list[Any]) -> None:
    """The values that shapes.write_model writes, laid out as llama.cpp's converter does."""
    shape = shapes.Shape(*fields)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_context_length(shapes.CONTEXT)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.num_hidden_layers)
    for name, sizes in shape.tensors():
        width, kind = (4, "F32") if len(sizes) == 1 else (2, "BF16")
        writer.add_tensor_info(
            names.get_name(name, try_suffixes=[".weight"]),
            sizes,
            np.dtype(f"f{width}"),
            width * int(np.prod(sizes)),
            gguf.GGMLQuantizationType[kind],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pairs = shape.hidden_size // shape.num_attention_heads // 2
    for name, sizes, pieces in shapes.tensor_pieces(shape):
        values = np.concatenate(pieces)
        if len(sizes) == 1:
            values = values.astype(np.uint32) << 16
        elif "q_proj" in name or "k_proj" in name:  # its rotation pairs neighbouring rows
            values = values.reshape(-1, 2, pairs, sizes[1]).swapaxes(1, 2).copy()
        writer.write_tensor_data(values)
    writer.close()
    shapes.drop_from_page_cache(Path(path))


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


def pass_seconds(model: Any, rows: int, length: int, passes: int, flash_attention: int) -> float:
    session = Session(model, rows, length + passes, flash_attention)
    ids = np.random.default_rng(1).integers(3, session.vocabulary, (rows, length))
    times = [time.perf_counter()]
    for _ in range(passes):
        ids = session.extend(ids)
        times.append(time.perf_counter())
    llama.llama_free(session.context)
    return statistics.median(np.diff(times))


def generate(path: str, cases: list[tuple[int, int, int]], in_memory: bool) -> list[float]:
    """The seconds of a pass, for each case of rows, their length and passes. In memory, the faster
    of its two attentions."""
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    attentions = [llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama.LLAMA_FLASH_ATTN_TYPE_DISABLED]
    pass_seconds(model, 1, 1, 1, attentions[0])
    return [
        min(pass_seconds(model, *case, attention) for attention in attentions[: 1 + in_memory])
        for case in cases
    ]
