"""A model folder whose matrices have been through llama.cpp's Q4_0, so that we can score them."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
from transformers import AutoConfig, PretrainedConfig

from bench.peers.converter import quantize


def write_gguf(path: Path, config: PretrainedConfig, matrices: dict[str, np.ndarray]) -> None:
    """All that the quantizer looks at: the sizes, and the matrices under its names."""
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(getattr(config, "num_key_value_heads", config.num_attention_heads))
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, values in matrices.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def copy_rounded(source: str, target: str) -> None:
    """Of a Llama or GPT-2 folder. The rounded values are stored as f32."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    config = AutoConfig.from_pretrained(source)
    tensors = safetensors.torch.load_file(Path(source, "model.safetensors"))
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    known = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    names = {
        known.get_name(name, try_suffixes=[".weight"]): name
        for name, values in tensors.items()
        if values.dim() == 2
    }

    def turned(name: str, values: np.ndarray) -> np.ndarray:  # GPT-2 stores [inputs, outputs]
        return values.T if ".c_" in name else values

    exact, rounded = Path(target, "f32.gguf"), Path(target, "q4_0.gguf")
    matrices = {
        theirs: turned(ours, tensors[ours].float().numpy()) for theirs, ours in names.items()
    }
    write_gguf(exact, config, matrices)
    quantize(exact, rounded, "Q4_0")
    for tensor in gguf.GGUFReader(rounded).tensors:
        values = turned(names[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))
        tensors[names[tensor.name]] = torch.tensor(values).contiguous()
    exact.unlink()
    rounded.unlink()
    safetensors.torch.save_file(tensors, Path(target, "model.safetensors"))
