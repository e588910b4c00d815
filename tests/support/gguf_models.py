"""The small models as GGUF files, as llama.cpp's converter lays them out, with no tokenizer.

folder, file = gguf_models.pair("llama")         # the same model twice
gguf_models.write(model, path, choose_type)      # and `model` takes the dequantized weights
"""

import functools
import re
import tempfile
from pathlib import Path

import gguf
import models
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The settings that a file has no key for take the values that llama.cpp assumes.
NO_WINDOW = {"sliding_window": None}
MODELS = {
    "llama": {},
    "llama-biased": {},
    "llama-linear": {},
    "llama-llama3": {},
    "llama-yarn": {},
    "mistral": NO_WINDOW,
    "mixtral": NO_WINDOW,
    "smollm3": {"use_sliding_window": False},
    "granite": {},
    "granitemoe": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen4_moe_text": {"output_gate_type": "sigmoid"}
    | models.rope("default", partial_rotary_factor=0.25),
    "phi3": {},
    "phi3-longrope": {},
    "gemma2": {"query_pre_attn_scalar": 14},
    "gemma3_text": {"query_pre_attn_scalar": 22},
    "gemma4_text": {},
    "gemma4-mixed": {},
    "gemma4_unified_text": {},
    "gpt2": {},
    "bloom": {},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "glm4_moe": {},
    "glm4_moe_lite": {"rope_interleave": True},
    "deepseek_v3": models.rope(
        "yarn", factor=4.0, original_max_position_embeddings=64, mscale=0.8, mscale_all_dim=0.8
    ),
}
ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen4_moe_text": "qwen4exp",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "olmo3": "olmo2",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v3": "deepseek2",
}
LIKE_LLAMA = ("llama", "smollm3", "granite", "granitemoe", "mistral3")
ADDING_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen4exp")

# ---- Metadata

KEYS = {
    "vocab_size": "vocab_size",
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions hidden_size",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
ROTARY_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
}


def picked(names, settings):
    return {
        key: next((settings[n] for n in spellings.split() if settings.get(n) is not None), None)
        for key, spellings in names.items()
    }


def full_rotary(settings):
    rotary = settings.get("rope_parameters") or {}
    return rotary.get(models.FULL, rotary)


def rotary_keys(settings, head_size):
    rotary = full_rotary(settings)
    if not rotary:
        return {}
    kind, keys = rotary["rope_type"], picked(ROTARY_KEYS, rotary)
    share = 1 if kind == "proportional" else rotary.get("partial_rotary_factor", 1)
    keys["rope.dimension_count"] = int(head_size * share)
    keys["rope.freq_base_swa"] = (
        settings["rope_parameters"].get(models.SLIDING, {}).get("rope_theta")
    )
    keys["rope.scaling.type"] = kind if kind in ("linear", "yarn") else None
    if kind == "llama3":
        keys["rope.scaling.factor"] = None
    if kind == "longrope":
        original = keys["rope.scaling.original_context_length"]
        stretch = settings["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
    if "mscale_all_dim" in rotary:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rotary["mscale_all_dim"]
    return keys


def gemma4_keys(model):
    layers = model.model.layers
    sizes = {layer.self_attn.is_sliding: layer.self_attn.head_dim for layer in layers}
    heads = model.config.num_attention_heads
    return {
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "attention.head_count_kv": [heads // x.self_attn.num_key_value_groups for x in layers],
        **{f"attention.{part}_length": sizes[False] for part in ("key", "value")},
        **{f"attention.{part}_length_swa": sizes[True] for part in ("key", "value")},
        "rope.dimension_count_swa": sizes[True],
    }


def latent_keys(settings):
    rank, turned = settings["kv_lora_rank"], settings["qk_rope_head_dim"]
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": settings["qk_nope_head_dim"] + turned,
        "attention.value_length_mla": settings["v_head_dim"],
        "rope.dimension_count": turned,
    }


def qwen4_keys(model, settings):
    (number,) = settings["ple_layer_ids"]
    table = model.model.layers[number - 1].ple.ple_embedding
    ratio = settings["indexer_compress_ratio"]
    return {
        "attention.compress_ratios": [
            ratio * (t != models.LINEAR) for t in settings["layer_types"]
        ],
        "ple.layers": [number - 1],
        "ple.eos_token_id": settings["eos_token_id"],
        "ple.layer_multipliers": table.layer_multipliers.tolist(),
        "ple.head_offsets": table.ngram_heads_offsets.tolist(),
        "ple.head_vocab_sizes": table.ngram_heads_vocab_sizes.tolist(),
        "embedding_length_per_layer_input": table.ngram_embedding.embedding_dim,
    }


def metadata(model, architecture):
    """The architecture's keys, without its name."""
    settings = model.config.to_dict()
    keys, types = picked(KEYS, settings), settings.get("layer_types") or []
    if architecture == "gemma4":
        keys |= gemma4_keys(model)
    size = keys["attention.key_length"] or keys["embedding_length"] // keys["attention.head_count"]
    keys |= rotary_keys(settings, size)
    if models.SLIDING in types:
        keys["attention.sliding_window_pattern"] = [each == models.SLIDING for each in types]
    if models.SLIDING in types or architecture == "phi3":
        keys["attention.sliding_window"] = settings["sliding_window"]
    if models.LINEAR in types:
        keys["attention.recurrent_layers"] = [each == models.LINEAR for each in types]
        keys["full_attention_interval"] = 1 + [each == models.LINEAR for each in types].index(False)
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
        keys["ssm.inner_size"] = settings["linear_value_head_dim"] * keys["ssm.time_step_rank"]
    if architecture in ("deepseek2", "glm4moe"):
        keys["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
        keys["expert_weights_norm"] = settings["norm_topk_prob"]
        keys["leading_dense_block_count"] = settings["first_k_dense_replace"]
    if architecture == "deepseek2":
        keys |= latent_keys(settings)
    if architecture == "qwen4exp":
        keys |= qwen4_keys(model, settings)
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = [bool(each) for each in settings["no_rope_layers"]]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = settings["intermediate_size"]
    return {key: value for key, value in keys.items() if value is not None}


# ---- Tensors

# What the converter does to a name before it looks it up, and the names that `gguf` lacks.
RENAMES = {
    r"(mlp|block_sparse_moe)\.router\.weight": "mlp.gate.weight",
    r"(\d)\.(block_sparse_moe\.)?experts\.": r"\1.mlp.experts.",
    r"(experts\.\w+_proj|sinks|layer_scalar)$": r"\1.weight",
    r"_bias$": ".bias",
    r"\.dt\.": ".dt_proj.",
    r".*(\d)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r".*(\d)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"hc_norm|input_mix_weight_(down|up)|block_(inject)_weight": lambda m: m[1] or m[2] or "norm",
    r".*(\d)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r".*(\d)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r".*hyper_connection_mixer\.": "output_hc_",
    r".*(\d)\.self_attn\.indexer\.(\w_)(layer)?": r"blk.\1.indexer.\2",
    r".*ngram_embedding": "per_layer_token_embd",
    r".*(\d)\.ple\.(\w+?)(_proj)?\.": r"blk.\1.ple_\2.",
}


def ggml_name(name, architecture):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if name.startswith(("blk.", "output_hc", "per_layer_token")):
        return name
    known = {text: kind for kind, text in gguf.MODEL_ARCH_NAMES.items()}
    names = name_map(known.get(architecture, gguf.MODEL_ARCH.QWEN35MOE))
    for each in (name, name.removeprefix("transformer.")):
        if found := names.get_name(each, try_suffixes=[".weight", ".bias"]):
            return found
    raise KeyError(name)


@functools.cache
def name_map(kind):
    return gguf.get_tensor_name_map(kind, 8)


def swapped(values, *sizes):
    """Rows that were counted as [..., outer, inner, size] are then [..., inner, outer, size]."""
    return values.reshape(-1, *sizes, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def convert_delta_net(config, name, values):
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    group = config.linear_num_value_heads // keys
    if "qkv" in name or "conv1d" in name:
        both, rest = np.split(values.squeeze(), [2 * keys * config.linear_key_head_dim])
        return np.concatenate([both, swapped(rest, keys, group, size)])
    if "out_proj" in name:
        return swapped(values.T, keys, group, size).T
    if "norm" in name:
        return values
    values = swapped(values, keys, group, size if "proj_z" in name else 1)
    return -np.exp(values) if "A_log" in name else values


def convert_experts(architecture, name, values):
    if architecture == "gpt-oss" and values.ndim == 3:
        values = values.swapaxes(1, 2)
    if "gate_up" not in name or architecture == "gemma4":
        return {name: values}
    halves = [values[:, ::2], values[:, 1::2]]
    halves = halves if architecture == "gpt-oss" else np.split(values, 2, axis=1)
    return {
        name.replace("gate_up", x): half for x, half in zip(("gate", "up"), halves, strict=True)
    }


def convert(config, architecture, name, values):
    """What becomes of one tensor, still under transformers' names."""
    heads = config.num_attention_heads
    if "linear_attn" in name:
        return {name: convert_delta_net(config, name, values)}
    if ".experts." in name:
        return convert_experts(architecture, name, values)
    if "kv_b_proj" in name:
        by_head = values.reshape(heads, -1, values.shape[1])
        keys, rest = np.split(by_head, [config.qk_nope_head_dim], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}
    if "index_qk" in name:
        parts = np.split(values, [config.indexer_n_heads * config.indexer_head_dim])
        return {name.replace("index_qk", x): part for x, part in zip("qk", parts, strict=True)}
    if architecture in LIKE_LLAMA and re.search(r"\.[qk]_proj", name):
        count = heads if "q_proj" in name else config.num_key_value_heads
        values = swapped(values, 2, len(values) // count // 2, 1)
    if "query_key_value" in name:
        values = swapped(values, heads, 3, config.hidden_size // heads)
    if architecture in ADDING_ONE and "norm" in name:
        values = values + 1
    return {name: values.T if ".c_" in name else values.squeeze() if "conv1d" in name else values}


def rotary_tensors(model):
    rotary = full_rotary(model.config.to_dict())
    kind = rotary.get("rope_type")
    if kind == "longrope":
        return {
            f"rope_factors_{x}.weight": np.array(rotary[f"{x}_factor"]) for x in ("long", "short")
        }
    if kind == "proportional":
        turns = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        return {"rope_freqs.weight": np.where(turns, 1, 1e30)}
    if kind == "llama3":
        scaled = ROPE_INIT_FUNCTIONS[kind](model.config)[0].numpy()
        plain = rotary["rope_theta"] ** (-np.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": plain / scaled}
    return {}


# ---- Random blocks

# Where a block has its scales in f16, if not at its start alone.
SCALES_AT = {
    Type.Q4_1: [0, 2],
    Type.Q5_1: [0, 2],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
}


def random_blocks(shape, kind, deviation, generator):
    """The bytes of a tensor whose values are of about that size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (np.prod(shape) // weights, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = generator.integers(0, 2, len(blocks)) + int(125.5 + np.log2(deviation))
        return blocks.reshape(*shape[:-1], -1)
    scales = generator.uniform(0.5, 1, (len(blocks), 1)) * generator.choice(
        [-1, 1], (len(blocks), 1)
    )
    for _ in range(2):  # the first time tells by how much they are too large
        for at in SCALES_AT.get(kind, [0]):
            blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
        scales *= deviation / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*shape[:-1], -1)


def encode(values, kind, generator):
    if kind in (Type.F32, Type.F16, Type.BF16):
        return gguf.quantize(np.ascontiguousarray(values, np.float32), kind)
    return random_blocks(values.shape, kind, values.std(), generator)


# ---- Files


def stored_tensors(model, architecture, choose_type):
    """By ggml's name, the data and the type. A matrix's type is choose_type(name, shape)."""
    generator, stored = np.random.default_rng(5), {}
    state = {n: t.numpy() for n, t in model.state_dict().items() if t.is_floating_point()}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for name, values in state.items():
        # Matrices are only rearranged, so their elements' numbers show where each one went.
        numbers = np.arange(values.size, dtype=np.float64).reshape(values.shape)
        is_matrix = values.ndim > 1 and not re.search("conv1d|_bias", name)
        places = convert(model.config, architecture, name, numbers) if is_matrix else {}
        for part, converted in convert(model.config, architecture, name, values.copy()).items():
            own = ggml_name(part, architecture)
            kind = choose_type(own, converted.shape) if is_matrix else Type.F32
            stored[own] = encode(converted, kind, generator), kind
            if kind != Type.F32:
                values.flat[places[part].astype(int)] = gguf.dequantize(*stored[own])
    extra = {n: (v.astype(np.float32), Type.F32) for n, v in rotary_tensors(model).items()}
    return stored | extra


def add_value(writer, key, value):
    kinds = gguf.GGUFValueType
    item = value[0] if isinstance(value, list) else value
    kind = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}[
        type(item)
    ]
    if isinstance(value, list):
        wide = kinds.UINT64 if ".ple." in key else kinds.INT32
        writer.add_key_value(key, value, kinds.ARRAY, wide if kind == kinds.UINT32 else kind)
    else:
        writer.add_key_value(key, value, kind)


def write(model, path, choose_type=None, keys=None, edit=None, architecture=None, **options):
    """`keys` replace or, with None, remove some; "ARCH" in one stands for the architecture. `edit`
    may change the tensors, and `options` go to the writer."""
    model_type = model.config.model_type
    usual = ARCHITECTURES.get(model_type, model_type)
    architecture = architecture or usual
    with torch.no_grad():
        tensors = stored_tensors(model, usual, choose_type or (lambda *_: Type.F32))
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(path, architecture, **options)
    own = {f"ARCH.{key}": value for key, value in metadata(model, usual).items()}
    for key, value in (own | {"tokenizer.ggml.model": "none"} | (keys or {})).items():
        if value is not None:
            add_value(writer, key.replace("ARCH", architecture), value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_scratch = tempfile.TemporaryDirectory(prefix="overspill-gguf-")


def folder(name):
    return models.folder(name, **MODELS[name])


@functools.cache
def pair(name):
    """A model's folder, and its file in F32. Both are shared between tests."""
    return folder(name), write(models.load(folder(name)), Path(_scratch.name, f"{name}.gguf"))
