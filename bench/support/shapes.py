"""Llama models of real shapes with random weights, written without holding them in memory."""

import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Tensor = tuple[str, tuple[int, ...], list[np.ndarray]]  # its name, sizes and runs of bf16 values


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        keys = hidden // self.num_attention_heads * self.num_key_value_heads
        yield "model.embed_tokens.weight", (self.vocab_size, hidden)
        for layer in range(self.num_hidden_layers):
            for name, sizes in {
                "input_layernorm": (hidden,),
                "self_attn.q_proj": (hidden, hidden),
                "self_attn.k_proj": (keys, hidden),
                "self_attn.v_proj": (keys, hidden),
                "self_attn.o_proj": (hidden, hidden),
                "post_attention_layernorm": (hidden,),
                "mlp.gate_proj": (inner, hidden),
                "mlp.up_proj": (inner, hidden),
                "mlp.down_proj": (hidden, inner),
            }.items():
                yield f"model.layers.{layer}.{name}.weight", sizes
        yield "model.norm.weight", (hidden,)
        if not self.tie_word_embeddings:
            yield "lm_head.weight", (self.vocab_size, hidden)

    @property
    def parameters(self) -> int:
        return sum(math.prod(sizes) for _, sizes in self.tensors())

    @property
    def multiplied(self) -> int:
        """The parameters that a token meets: all but those of a table that is only looked up."""
        table = self.vocab_size * self.hidden_size
        return self.parameters - (0 if self.tie_word_embeddings else table)


class Model(NamedTuple):
    path: Path
    shape: Shape

    @property
    def weights(self) -> list[Path]:
        return sorted(self.path.glob("*.safetensors"))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)


SHAPES = {
    "toy": Shape(128, 352, 2, 2, 1, 1024, True),
    "tiny": Shape(256, 704, 4, 4, 2, 4096, True),
    "135M": Shape(576, 1536, 30, 9, 3, 49152, True),
    "1B": Shape(2048, 8192, 16, 32, 8, 128256, True),
    "3B": Shape(3072, 8192, 28, 24, 8, 128256, True),
    "7B": Shape(4096, 11008, 32, 32, 32, 32000, False),
    "13B": Shape(5120, 13824, 40, 40, 40, 32000, False),
}
PIECE = 1 << 22  # values written at a time
CONTEXT = 16384
SHARD_BYTES = 10**10  # as published models have; accelerate maps each file whole


def changed(name: str, **changes: Any) -> Shape:
    return SHAPES[name]._replace(**changes)


def bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def safetensors_header(tensors: list[Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, sizes, _ in tensors:
        end = offset + 2 * math.prod(sizes)
        entries[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tensor_pieces(shape: Shape) -> Iterator[Tensor]:
    """The same at every call. Matrices are cut from one pool of random values, since drawing
    billions takes minutes."""
    random = np.random.default_rng(0)
    pool = bf16(random.normal(0, 0.02, 2 * PIECE))
    for name, sizes in shape.tensors():
        if len(sizes) == 1:
            yield name, sizes, [bf16(np.ones(sizes))]
            continue
        lefts = range(math.prod(sizes), 0, -PIECE)
        yield name, sizes, [pool[random.integers(PIECE) :][: min(left, PIECE)] for left in lefts]


def shards(shape: Shape) -> dict[str, list[Tensor]]:
    """The tensors of each weight file, by its name."""
    groups: dict[int, list[Tensor]] = {}
    size = 0
    for name, sizes, pieces in tensor_pieces(shape):
        groups.setdefault(size // SHARD_BYTES + 1, []).append((name, sizes, pieces))
        size += 2 * math.prod(sizes)
    if len(groups) == 1:
        return {"model.safetensors": groups[1]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": each for i, each in groups.items()}


def write_model(folder: Path, shape: Shape) -> Model:
    folder.mkdir()
    config = shape._asdict() | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    files = shards(shape)
    for name, tensors in files.items():
        with (folder / name).open("wb") as file:
            file.write(safetensors_header(tensors))
            for _, _, pieces in tensors:
                file.writelines(piece.data for piece in pieces)
        drop_from_page_cache(folder / name)
    if len(files) > 1:
        homes = {tensor: name for name, tensors in files.items() for tensor, _, _ in tensors}
        index = {"metadata": {"total_size": 2 * shape.parameters}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Model(folder, shape)
