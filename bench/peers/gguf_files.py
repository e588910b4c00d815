"""GGUF files in bf16 for llama.cpp, laid out as its converter would."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bench.support import shapes, vocabulary
from bench.support.published import describe_shape
from bench.support.shapes import Shape, Tensor

GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def architecture(shape: Shape) -> gguf.MODEL_ARCH:
    if shape.delta_heads:
        return gguf.MODEL_ARCH.QWEN35
    return gguf.MODEL_ARCH.GRANITE_MOE if shape.experts else gguf.MODEL_ARCH.LLAMA


def describe(writer: gguf.GGUFWriter, shape: Shape, config: dict[str, Any]) -> None:
    describe_shape(writer, shape, config.get("rope_theta", 1e4))
    if config.get("with_tokenizer"):
        tokens, merges = vocabulary.tokens_and_merges(shape.vocab_size)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
    else:
        writer.add_tokenizer_model("none")
    if shape.experts:
        for theirs, key in GRANITE_SCALES.items():
            writer.add_float32(f"{writer.arch}.{key}", config.get(theirs, 1))
    if shape.delta_heads:
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_rope_dimension_count(shape.head_size // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(shapes.ATTENTION_INTERVAL)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(shapes.DELTA_HEAD_SIZE)
        writer.add_ssm_group_count(shapes.DELTA_KEY_HEADS)
        writer.add_ssm_time_step_rank(shape.delta_heads)
        writer.add_ssm_inner_size(shape.delta_heads * shapes.DELTA_HEAD_SIZE)


def widened(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.uint32) << 16).view(np.float32)


def convert(shape: Shape, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """What a tensor becomes, in f32 or as the bits of bf16."""
    if name.endswith("A_log"):
        return {name: -np.exp(widened(values))}
    if name.endswith("dt_bias"):
        return {name.replace("dt_bias", "dt_proj.bias"): widened(values)}
    if shape.delta_heads and shapes.is_offset_norm(name):
        return {name: widened(values) + 1}
    if values.ndim == 1 or "conv1d" in name or "router" in name:
        return {name: widened(values).squeeze()}
    if "input_linear" in name:
        halves = zip(("gate", "up"), np.split(values, 2, axis=1), strict=True)
        return {f"blk.{name.split('.')[2]}.ffn_{x}_exps.weight": half for x, half in halves}
    if not shape.delta_heads and ("q_proj" in name or "k_proj" in name):
        # Its rotation pairs neighbouring rows.
        paired = values.reshape(-1, 2, shape.head_size // 2, shape.hidden_size).swapaxes(1, 2)
        return {name: paired.reshape(values.shape)}
    return {name: values}


def write(
    path: str, shape: Shape, config: dict[str, Any], tensors: Callable[[], Iterable[Tensor]]
) -> None:
    """It goes through the tensors twice, so as to hold one at a time."""
    assert shape.delta_heads in (0, shapes.DELTA_KEY_HEADS), "more would have to be reordered"
    names = gguf.get_tensor_name_map(architecture(shape), shape.num_hidden_layers)

    def converted() -> Iterator[tuple[str, np.ndarray]]:
        for name, sizes, pieces in tensors():
            yield from convert(shape, name, np.concatenate(pieces).reshape(sizes)).items()

    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture(shape)])
    describe(writer, shape, config)
    for name, values in converted():
        kind = gguf.GGMLQuantizationType["F32" if values.dtype == np.float32 else "BF16"]
        own_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        assert own_name, name
        writer.add_tensor_info(own_name, values.shape, values.dtype, values.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, values in converted():
        writer.write_tensor_data(np.ascontiguousarray(values))
    writer.close()
    shapes.drop_from_page_cache(Path(path))


def write_random(path: str, fields: list[Any], with_tokenizer: bool = False) -> None:
    """The values that shapes.write_model writes, which needs no folder of them on the disk."""
    shape = Shape(*fields)
    config = shape.config() | {"with_tokenizer": with_tokenizer}
    write(path, shape, config, lambda: shapes.tensor_pieces(shape))


def write_from_folder(path: str, fields: list[Any], folder: str) -> None:
    config = json.loads(Path(folder, "config.json").read_text())
    weights = Path(folder, "model.safetensors")
    write(path, Shape(*fields), config, lambda: shapes.stored_tensors(weights))
