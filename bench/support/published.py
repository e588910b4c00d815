"""Quantized models of real shapes with random weights, in the files that people download."""

import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from bench.support import shapes
from bench.support.shapes import Model, Shape

Kind = gguf.GGMLQuantizationType
POOL_BLOCKS = 1 << 16
# Random layers make all tokens alike, so that they would choose the same experts. An embedding that
# outweighs them keeps the choices random.
EMBEDDING_POWER = 10
WINDOW = 128  # of every other layer of gpt-oss


class Published(NamedTuple):
    architecture: str  # as GGUF names it
    mix: str  # of types
    head_size: int
    shape: Shape


PUBLISHED = {
    "toy": Published("llama", "Q4_K_M", 64, Shape(256, 512, 2, 4, 4, 1024, True)),
    "SmolLM2-1.7B": Published("llama", "Q4_K_M", 64, Shape(2048, 8192, 24, 32, 32, 49152, True)),
    "toy mixture": Published("qwen3moe", "Q4_K", 64, Shape(256, 256, 4, 4, 2, 1024, False, 128, 2)),
    "Qwen3-30B-A3B": Published(
        "qwen3moe", "Q4_K", 128, Shape(2048, 768, 48, 32, 4, 151936, False, 128, 8)
    ),
    "toy gpt-oss": Published("gpt-oss", "MXFP4", 64, Shape(256, 256, 4, 4, 2, 1024, False, 128, 2)),
    "gpt-oss-20b": Published(
        "gpt-oss", "MXFP4", 64, Shape(2880, 2880, 24, 64, 8, 201088, False, 32, 4)
    ),
}


class Written(NamedTuple):
    model: Model
    # What a token reads, in bytes:
    experts: float
    others: int


def layer_sizes(published: Published) -> shapes.Sizes:
    """In transformers' names, less `model.layers.N.`, but with gate and up apart."""
    architecture, _, head, shape = published
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = head * shape.num_attention_heads, head * shape.num_key_value_heads
    bank, mlp = ((shape.experts,), "mlp.experts") if shape.experts else ((), "mlp")
    matrices: shapes.Sizes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        f"{mlp}.gate_proj": (*bank, inner, hidden),
        f"{mlp}.up_proj": (*bank, inner, hidden),
        f"{mlp}.down_proj": (*bank, hidden, inner),
    } | ({"mlp.router": (shape.experts, hidden)} if shape.experts else {})
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if architecture == "qwen3moe":
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    sizes = {f"{name}.weight": (size,) for name, size in norms.items()}
    sizes |= {f"{name}.weight": each for name, each in matrices.items()}
    if architecture == "gpt-oss":
        sizes |= {f"{name}.bias": each[:-1] for name, each in matrices.items()}
        sizes["self_attn.sinks.weight"] = (shape.num_attention_heads,)
    return sizes


def tensor_sizes(published: Published) -> shapes.Sizes:
    shape, layer = published.shape, layer_sizes(published).items()
    table = (shape.vocab_size, shape.hidden_size)
    sizes: shapes.Sizes = {"model.embed_tokens.weight": table}
    for index in range(shape.num_hidden_layers):
        sizes |= {f"model.layers.{index}.{name}": each for name, each in layer}
    sizes["model.norm.weight"] = (shape.hidden_size,)
    return sizes | ({} if shape.tie_word_embeddings else {"lm_head.weight": table})


def kind_of(published: Published, name: str) -> Kind:
    """As llama.cpp's quantizer would choose."""
    if re.search(r"norm|bias|router|sinks", name):
        return Kind.F32
    if published.mix == "MXFP4":
        return Kind.MXFP4 if ".experts." in name else Kind.Q8_0
    if published.mix == "Q4_K_M" and (found := re.search(r"(\d+).*(v|down)_proj", name)):
        layer, layers = int(found[1]), published.shape.num_hidden_layers
        first, last = layers // 8, 7 * layers // 8
        return Kind.Q4_K if first <= layer < last and (layer - first) % 3 < 2 else Kind.Q6_K
    return Kind.Q6_K if published.mix == "Q4_K_M" and "embed" in name else Kind.Q4_K


def random_blocks(kind: Kind, random: np.random.Generator, power: int) -> np.ndarray:
    """Random codes, whose values have a mean of 0 and a deviation near 0.02 * 2**power."""
    if kind in (Kind.F32, Kind.BF16):
        values = random.normal(0, 0.02 * 2**power, (16 * POOL_BLOCKS, 1)).astype(np.float32)
        return (values if kind == Kind.F32 else shapes.bf16(values)).view(np.uint8)
    blocks = random.integers(256, size=(POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")

    def halves(*values: float) -> np.ndarray:
        return np.ldexp(values, power).astype(np.float16).view(np.uint8)

    if kind == Kind.Q4_K:
        blocks[:, :4], blocks[:, 4:16] = halves(2**-14, 7.5 * 2**-14), 0xFF
    elif kind == Kind.Q6_K:
        blocks[:, -2:] = halves(2**-16)
    elif kind == Kind.Q8_0:
        blocks[:, :2] = halves(2**-12)
    else:
        blocks[:, 0] = 120 + power
    return blocks


class Values:
    """Tensors are cut from a pool for each type, since drawing billions takes minutes."""

    def __init__(self, shape: Shape) -> None:
        self.random, self.routes = np.random.default_rng(0), shape.experts > 0
        self.pool = functools.cache(lambda kind, power: random_blocks(kind, self.random, power))

    def pieces(self, name: str, count: int, kind: Kind) -> Iterator[np.ndarray]:
        if "norm" in name:
            yield gguf.quantize(np.ones((1, count), np.float32), kind).view(np.uint8)
            return
        pool = self.pool(kind, EMBEDDING_POWER if self.routes and "embed" in name else 0)
        for left in range(count // gguf.GGML_QUANT_SIZES[kind][0], 0, -(len(pool) // 2)):
            yield pool[self.random.integers(len(pool) // 2) :][: min(left, len(pool) // 2)]


def bytes_of(sizes: tuple[int, ...], kind: Kind) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(sizes, kind))


def written(path: Path, shape: Shape, tensor_bytes: dict[str, int]) -> Written:
    model = Model(path, shape)
    shapes.drop_from_page_cache(*model.weights)
    experts = sum(count for name, count in tensor_bytes.items() if ".experts." in name)
    table = 0 if shape.tie_word_embeddings else tensor_bytes["model.embed_tokens.weight"]
    share = shape.experts_per_token / max(shape.experts, 1)
    return Written(model, experts * share, sum(tensor_bytes.values()) - experts - table)


def describe_shape(writer: gguf.GGUFWriter, shape: Shape, rope_theta: float = 1e4) -> None:
    """What every architecture has among GGUF's metadata."""
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_context_length(shapes.CONTEXT)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(rope_theta)
    writer.add_vocab_size(shape.vocab_size)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_per_token)


def describe(writer: gguf.GGUFWriter, published: Published) -> None:
    shape = published.shape
    describe_shape(writer, shape)
    writer.add_tokenizer_model("none")
    writer.add_key_length(published.head_size)
    writer.add_value_length(published.head_size)
    if shape.experts:
        writer.add_expert_feed_forward_length(shape.intermediate_size)
    if published.architecture == "gpt-oss":
        writer.add_sliding_window(WINDOW)


def write_gguf(path: Path, name: str) -> Written:
    published = PUBLISHED[name]
    values, layers = Values(published.shape), published.shape.num_hidden_layers
    known = {text: each for each, text in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[published.architecture], layers)
    tensors = {x: (each, kind_of(published, x)) for x, each in tensor_sizes(published).items()}
    writer = gguf.GGUFWriter(path, published.architecture)
    describe(writer, published)
    for ours, (sizes, kind) in tensors.items():
        theirs = names.get_name(ours, try_suffixes=[".weight", ".bias"])
        assert theirs, ours
        writer.add_tensor_info(theirs, sizes, np.dtype("f4"), bytes_of(sizes, kind), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for ours, (sizes, kind) in tensors.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(piece.data for piece in values.pieces(ours, math.prod(sizes), kind))
    return written(path, published.shape, {x: bytes_of(*each) for x, each in tensors.items()})


def gpt_oss_tensors(published: Published) -> Iterator[shapes.Tensor]:
    """As its safetensors have them: gate and up in one, codes and scales apart, the rest bf16."""
    values = Values(published.shape)
    for apart, sizes in tensor_sizes(published).items():
        name = re.sub(r"(experts\.\w+|sinks)\.weight", r"\1", apart)
        name = re.sub(r"(experts\.\w+)\.bias", r"\1_bias", name).replace("gate_", "gate_up_")
        fused = (sizes[0], 2 * sizes[1], *sizes[2:]) if "gate_up" in name else sizes
        if ".up_proj" in name:
            continue
        if kind_of(published, apart) != Kind.MXFP4:
            pieces = values.pieces(name, math.prod(fused), Kind.BF16)
            yield name, fused, [piece.view(np.uint16) for piece in pieces]
            continue
        grid = (*fused[:-1], fused[-1] // 32)
        blocks = list(values.pieces(name, math.prod(fused), Kind.MXFP4))
        yield f"{name}_blocks", (*grid, 16), [piece[:, 1:] for piece in blocks]
        yield f"{name}_scales", grid, [piece[:, 0] for piece in blocks]


def write_gpt_oss_folder(folder: Path, name: str) -> Written:
    published = PUBLISHED[name]
    config = published.shape.config() | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "head_dim": published.head_size,
        "sliding_window": WINDOW,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    del config["attention_multiplier"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list(gpt_oss_tensors(published))
    shapes.write_safetensors(folder / "model.safetensors", tensors)
    sizes = {x: sum(piece.nbytes for piece in pieces) for x, _, pieces in tensors}
    return written(folder, published.shape, sizes)
