"""Models of real shapes with random weights, written without holding them in memory."""

import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Tensor = tuple[str, tuple[int, ...], list[np.ndarray]]  # its name, sizes and runs of bf16 or bytes
Sizes = dict[str, tuple[int, ...]]  # by name
ATTENTION_INTERVAL, DELTA_KEY_HEADS, DELTA_HEAD_SIZE = 4, 16, 128  # in every Qwen3.5


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int  # of a mixture, that of an expert
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool
    experts: int = 0
    experts_per_token: int = 0
    # A hybrid is a Qwen3.5, with delta nets in three layers of four. Another mixture is a Qwen3 if
    # it gives the size of a head, and otherwise a Granite.
    delta_heads: int = 0
    head_dim: int = 0

    @property
    def head_size(self) -> int:
        usual = 256 if self.delta_heads else self.hidden_size // self.num_attention_heads
        return self.head_dim or usual

    def attention(self, layer: int) -> Sizes:
        hidden, head = self.hidden_size, self.head_size
        queries, keys = head * self.num_attention_heads, head * self.num_key_value_heads
        if self.delta_heads and (layer + 1) % ATTENTION_INTERVAL:
            values = DELTA_HEAD_SIZE * self.delta_heads
            convolved = 2 * DELTA_HEAD_SIZE * DELTA_KEY_HEADS + values
            return {
                "linear_attn.in_proj_qkv.weight": (convolved, hidden),
                "linear_attn.in_proj_z.weight": (values, hidden),
                "linear_attn.in_proj_b.weight": (self.delta_heads, hidden),
                "linear_attn.in_proj_a.weight": (self.delta_heads, hidden),
                "linear_attn.conv1d.weight": (convolved, 1, 4),
                "linear_attn.dt_bias": (self.delta_heads,),
                "linear_attn.A_log": (self.delta_heads,),
                "linear_attn.norm.weight": (DELTA_HEAD_SIZE,),
                "linear_attn.out_proj.weight": (hidden, values),
            }
        norms: Sizes = {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
        return {
            "self_attn.q_proj.weight": (queries * (2 if self.delta_heads else 1), hidden),
            "self_attn.k_proj.weight": (keys, hidden),
            "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
        } | (norms if self.delta_heads or self.head_dim else {})

    def mlp(self) -> Sizes:
        hidden, inner, experts = self.hidden_size, self.intermediate_size, self.experts
        if experts and not (self.delta_heads or self.head_dim):
            return {
                "block_sparse_moe.router.layer.weight": (experts, hidden),
                "block_sparse_moe.input_linear.weight": (experts, 2 * inner, hidden),
                "block_sparse_moe.output_linear.weight": (experts, hidden, inner),
            }
        dense = "mlp.shared_expert" if experts else "mlp"
        routed: Sizes = {
            "mlp.gate.weight": (experts, hidden),
            "mlp.experts.gate_up_proj": (experts, 2 * inner, hidden),
            "mlp.experts.down_proj": (experts, hidden, inner),
        }
        if self.head_dim:
            return routed
        routed = {"mlp.shared_expert_gate.weight": (1, hidden)} | routed
        return {
            f"{dense}.gate_proj.weight": (inner, hidden),
            f"{dense}.up_proj.weight": (inner, hidden),
            f"{dense}.down_proj.weight": (hidden, inner),
        } | (routed if experts else {})

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden = self.hidden_size
        yield "model.embed_tokens.weight", (self.vocab_size, hidden)
        for layer in range(self.num_hidden_layers):
            for name, sizes in {
                "input_layernorm.weight": (hidden,),
                **self.attention(layer),
                "post_attention_layernorm.weight": (hidden,),
                **self.mlp(),
            }.items():
                yield f"model.layers.{layer}.{name}", sizes
        yield "model.norm.weight", (hidden,)
        if not self.tie_word_embeddings:
            yield "lm_head.weight", (self.vocab_size, hidden)

    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        config = self._asdict()
        experts, per_token, delta_heads, head_dim = map(config.pop, self._field_defaults)
        family, name = "llama", "Llama"
        if delta_heads:
            family, name = "qwen3_5_text", "Qwen3_5"
            config |= {
                "head_dim": self.head_size,
                "linear_num_key_heads": DELTA_KEY_HEADS,
                "linear_num_value_heads": delta_heads,
            }
        if experts and delta_heads:
            family, name = "qwen3_5_moe_text", "Qwen3_5Moe"
            config |= {
                "num_experts": experts,
                "num_experts_per_tok": per_token,
                "moe_intermediate_size": config.pop("intermediate_size"),
                "shared_expert_intermediate_size": self.intermediate_size,
            }
        elif head_dim:
            family, name = "qwen3_moe", "Qwen3Moe"
            config |= {
                "head_dim": head_dim,
                "num_experts": experts,
                "num_experts_per_tok": per_token,
                "moe_intermediate_size": self.intermediate_size,
            }
        elif experts:
            family, name = "granitemoe", "GraniteMoe"
            config |= {
                "num_local_experts": experts,
                "num_experts_per_tok": per_token,
                "attention_multiplier": self.head_size**-0.5,
            }
        return config | {
            "architectures": [f"{name}ForCausalLM"],
            "model_type": family,
            "dtype": "bfloat16",
            "max_position_embeddings": CONTEXT,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }

    @property
    def expert_parameters(self) -> int:
        """Those of one routed expert in every layer."""
        return 3 * self.hidden_size * self.intermediate_size * self.num_hidden_layers

    @property
    def parameters(self) -> int:
        return sum(math.prod(sizes) for _, sizes in self.tensors())

    @property
    def multiplied(self) -> int:
        """The parameters that a token meets: not those of a table that is only looked up, nor
        those of other tokens' experts."""
        table = 0 if self.tie_word_embeddings else self.vocab_size * self.hidden_size
        unused = (self.experts - self.experts_per_token) * self.expert_parameters
        return self.parameters - table - unused


class Model(NamedTuple):
    path: Path
    shape: Shape

    @property
    def weights(self) -> list[Path]:
        return [self.path] if self.path.is_file() else sorted(self.path.glob("*.safetensors"))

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
    "toy mixture": Shape(128, 64, 2, 2, 1, 1024, True, 8, 2),
    "Granite": Shape(1024, 512, 24, 16, 8, 49155, True, 32, 8),
    "toy hybrid": Shape(128, 352, 4, 2, 1, 1024, True, delta_heads=16),
    "Qwen3.5-0.8B": Shape(1024, 3584, 24, 8, 2, 248320, True, delta_heads=16),
    "toy hybrid mixture": Shape(128, 256, 4, 2, 1, 1024, False, 128, 2, 16),
    "Qwen3.5-35B-A3B": Shape(2048, 512, 40, 16, 2, 248320, False, 256, 8, 32),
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
    for name, sizes, pieces in tensors:
        end = offset + pieces[0].itemsize * math.prod(sizes)
        kind = "U8" if pieces[0].itemsize == 1 else "BF16"
        entries[name] = {"dtype": kind, "shape": sizes, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_safetensors(path: Path, tensors: list[Tensor]) -> None:
    with path.open("wb") as file:
        file.write(safetensors_header(tensors))
        for _, _, pieces in tensors:
            file.writelines(np.ascontiguousarray(piece).data for piece in pieces)


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def is_offset_norm(name: str) -> bool:
    """Whether Qwen3.5 adds 1 to this weight."""
    return name.endswith("norm.weight") and "linear_attn" not in name


def vector_value(shape: Shape, name: str) -> int:
    """Norms scale by 1, and a delta net forgets slowly."""
    return -3 if name.endswith("A_log") else int(not (shape.delta_heads and is_offset_norm(name)))


def tensor_pieces(shape: Shape) -> Iterator[Tensor]:
    """The same at every call. Matrices are cut from one pool of random values, since drawing
    billions takes minutes."""
    random = np.random.default_rng(0)
    pool = bf16(random.normal(0, 0.02, 2 * PIECE))
    for name, sizes in shape.tensors():
        if len(sizes) == 1:
            yield name, sizes, [bf16(np.full(sizes, vector_value(shape, name)))]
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


def stored_tensors(path: Path) -> Iterator[Tensor]:
    """Those of a safetensors file of bf16 values, which is mapped."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            values = data[start:][slice(*entry["data_offsets"])].view(np.uint16)
            yield name, tuple(entry["shape"]), [values]


def write_model(folder: Path, shape: Shape) -> Model:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(shape.config()))
    files = shards(shape)
    for name, tensors in files.items():
        write_safetensors(folder / name, tensors)
        drop_from_page_cache(folder / name)
    if len(files) > 1:
        homes = {tensor: name for name, tensors in files.items() for tensor, _, _ in tensors}
        index = {"metadata": {"total_size": 2 * shape.parameters}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Model(folder, shape)
