"""Small random models of every family, made by transformers and kept until the process ends.

    folder = models.folder("llama", dtype="bf16", layout="sharded")
    reference = models.load(folder)

The folders are shared between tests: change only a `models.copy`. They hold no tokenizer.
"""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from command import json_lines
from safetensors.torch import load_file, save_file
from vocabularies import byte_tokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 211
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
GATED = {
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GPT2 = {"n_embd": 54, "n_head": 3, "n_layer": 2, "n_positions": 256}
GPT2_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
DROPOUTS = (*GPT2_DROPOUTS, "attention_dropout", "dropout", "hidden_dropout")  # of any family
OPT = {
    "hidden_size": 54,
    "ffn_dim": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 256,
    "pad_token_id": 3,
    "dropout": 0.0,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
MSCALES = {"mscale": 1.3, "mscale_all_dim": 0.8}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 21,
    "first_k_dense_replace": 1,
}
SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = "linear_attention"
QWEN3_5 = GATED | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 11,
    "rms_norm_eps": 1e-3,  # or the norm of a head that recalls little magnifies rounding
}
QWEN4 = QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 13,
    "indexer_n_heads": 19,  # with few, groups tie at zero, and torch.topk takes any of those
    "indexer_head_dim": 20,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
GEMMA4 = GATED | {
    "head_dim": 10,
    "global_head_dim": 24,
    "sliding_window": 11,
    "pad_token_id": 3,
    "final_logit_softcapping": 3.0,
}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


# Each name gives a model_type and its settings. No model has dropout unless a test asks for it.
FAMILIES = {
    "llama": ("llama", GATED),
    "gpt2": ("gpt2", GPT2 | dict.fromkeys(GPT2_DROPOUTS, 0.0)),
    "mistral": ("mistral", GATED | {"sliding_window": 19, "head_dim": 14}),
    "qwen2": (
        "qwen2",
        GATED | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GATED | {"head_dim": 18, "tie_word_embeddings": True}),
    "phi3": ("phi3", GATED | {"pad_token_id": 3, "sliding_window": 90}),
    "gemma3_text": (
        "gemma3_text",
        GATED
        | {
            "head_dim": 22,
            "query_pre_attn_scalar": 17,
            "sliding_window": 11,
            "layer_types": [SLIDING, FULL],
            "pad_token_id": 3,
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
                FULL: {"rope_type": "linear", "rope_theta": 3000.0, "factor": 8.0},
            },
        },
    ),
    "opt": ("opt", OPT),
    "bloom": ("bloom", {"hidden_size": 66, "n_head": 6, "n_layer": 2}),
    "granitemoe": ("granitemoe", GATED | GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "glm4_moe": (
        "glm4_moe",
        GATED | GROUPED_EXPERTS | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        GATED
        | GROUPED_EXPERTS
        | {"num_key_value_heads": 6, "q_lora_rank": 23, "kv_lora_rank": 29, "rms_norm_eps": 0.01}
        | {"qk_nope_head_dim": 11, "qk_rope_head_dim": 6, "v_head_dim": 14, "attention_bias": True}
        | rope("yarn", factor=4.0, original_max_position_embeddings=64, **MSCALES),
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        GATED
        | GROUPED_EXPERTS
        | {"num_key_value_heads": 6, "q_lora_rank": None, "kv_lora_rank": 40}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 10, "v_head_dim": 16}
        | {"rope_interleave": False, "n_group": 1, "topk_group": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        GATED | EXPERTS | {"head_dim": 12, "sliding_window": 19, "swiglu_limit": 1.3},
    ),
    "gemma2": (
        "gemma2",
        GATED
        | {"head_dim": 14, "query_pre_attn_scalar": 17, "sliding_window": 11, "pad_token_id": 3}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 14, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4-mixed": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 21},
    ),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen4_text": ("qwen4_text", QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_moe_text": (
        "qwen4_moe_text",
        {key: value for key, value in QWEN4.items() if key != "intermediate_size"}
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
        | {"shared_expert_intermediate_size": 23, "ple_layer_ids": [1], "ple_embed_dim": 54}
        | {"heads_per_ngram": 3, "ngram_vocab_size_base": 50, "split_ngram_parts": 5},
    ),
}
# These only combine what those have, so the tests of budgets, ranks and back ends leave them out.
RELATIVES = {
    "qwen3_moe": (
        "qwen3_moe",
        GATED
        | {"num_experts": 40, "num_experts_per_tok": 5, "moe_intermediate_size": 19}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"}
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
        | {"shared_expert_intermediate_size": 23, "linear_conv_kernel_dim": 3},
    ),
    "mixtral": ("mixtral", GATED | EXPERTS | {"sliding_window": 19}),
    "olmoe": ("olmoe", GATED | {"num_experts": 7, "num_experts_per_tok": 3, "pad_token_id": 3}),
    "granite": ("granite", GATED | GRANITE | {"mlp_bias": True}),
    "smollm3": (
        "smollm3",
        GATED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 19},
    ),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "olmo2": ("olmo2", GATED | {"pad_token_id": 3}),
    "olmo3": ("olmo3", GATED | {"sliding_window": 19, "layer_types": [SLIDING, FULL]}),
    "ministral": (
        "ministral",
        GATED | {"head_dim": 14, "sliding_window": 19, "layer_types": [FULL, SLIDING]},
    ),
}
ALL_FAMILIES = FAMILIES | RELATIVES
MODELS = ALL_FAMILIES | {
    "opt-350m": ("opt", OPT | {"word_embed_proj_dim": 37, "do_layer_norm_before": False}),
    "llama-biased": (
        "llama",
        GATED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-linear": ("llama", GATED | rope("linear", factor=2.5)),
    "llama-llama3": (
        "llama",
        GATED
        | rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=100,
        ),
    ),
    "llama-yarn": ("llama", GATED | rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "phi3-longrope": (
        "phi3",
        GATED
        | {"original_max_position_embeddings": 48}
        | rope(
            "longrope",
            partial_rotary_factor=0.6,
            short_factor=[1.0, 1.3, 1.7],
            long_factor=[1.5, 4.0, 9.0],
        ),
    ),
    # 9 million parameters, in tensors of several tiles: the smallest budget has to stream it.
    "large": (
        "llama",
        GATED
        | {
            "vocab_size": 9001,
            "hidden_size": 348,
            "intermediate_size": 1571,
            "num_hidden_layers": 3,
            "tie_word_embeddings": True,
        },
    ),
}
SMALL = [name for name in MODELS if name != "large"]

_scratch = tempfile.TemporaryDirectory(prefix="overspill-models-")


def keep_gates_from_zero(model):
    """An n-gram layer takes the root of key . stream, whose slope has no bound near zero. In the
    first layer, a common part of all keys and embeddings keeps that far away, on either side."""
    layer, width = model.layers[0].ple, model.config.hidden_size
    for module in (model.embed_tokens, layer.ple_embedding.ngram_embedding):
        module.weight.data += module.weight.data.std()
    layer.key_proj.weight.data += 2 / layer.key_proj.in_features
    layer.norm_key.weight.data[:width] -= 2


def randomize(model):
    """Gives every parameter a part in the result; transformers starts many at 0 or 1."""
    generator = torch.Generator().manual_seed(7)
    add_one = ("gemma2", "gemma3", "qwen3_5", "qwen4")
    norms_start_at = 0 if model.config.model_type.startswith(add_one) else 1
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            values *= 1.2 * parameter.shape[0 if ".c_" in name else -1] ** -0.5
        else:
            values = 0.25 * values + (norms_start_at if name.endswith("weight") else 0)
        if model.config.model_type.startswith("gemma4"):
            # Its unscaled scores and normalized branches would magnify the last bit a thousandfold.
            damped = "q_norm" in name or "post_per_layer" in name
            values = values / 4 if damped else values + name.endswith("scale")
        if name.endswith("linear_attn.norm.weight"):
            values += 1
        if name.endswith("A_log"):  # some heads forget within a few tokens, and some in hundreds
            values = torch.linspace(-5, 0, len(values))
        parameter.data = values
    if 1 in getattr(model.config, "ple_layer_ids", ()):
        keep_gates_from_zero(model.model)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1, generator=generator)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9, generator=generator)


def build(name, **changes):
    model_type, settings = MODELS[name]
    settings = json.loads(json.dumps(COMMON | settings | changes))  # configs edit what they get
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    return model


def folder(name, dtype="f32", layout="single", **changes):
    """A saved model. `layout` is single, sharded or bin; `changes` go to the config's class."""
    return _folder(name, dtype, layout, json.dumps(changes, sort_keys=True))


@functools.cache
def _folder(name, dtype, layout, changes):
    path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_scratch.name))
    model = build(name, **json.loads(changes)).to(DTYPES[dtype])
    whole = model.get_memory_footprint()
    model.save_pretrained(path, max_shard_size=whole // 3 if layout == "sharded" else 2 * whole)
    if layout == "bin":
        (path / "model.safetensors").unlink()
        torch.save(model.state_dict(), path / "pytorch_model.bin")
    return path


@functools.cache
def multimodal_folder():
    """A saved Gemma 3 with a vision tower."""
    path = Path(tempfile.mkdtemp(prefix="gemma3-", dir=_scratch.name))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=json.loads((folder("gemma3_text") / "config.json").read_text()),
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    randomize(model)
    model.save_pretrained(path)
    return path


def edit_tensors(file, change):
    """Rewrites a safetensors file with what `change` makes of its tensors."""
    tensors = change(load_file(file))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def copy(source, target, without=(), **changes):
    """A private copy of a folder, whose config.json lacks the keys `without` and has `changes`."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in without} | changes
    (target / "config.json").write_text(json.dumps(config))
    return target


def with_byte_tokens(target):
    """A private Llama whose tokenizer has a token for each byte, and no other."""
    copy(folder("llama", vocab_size=256), target)
    byte_tokenizer().save(str(target / "tokenizer.json"))
    return target


def load(path):
    """The reference: transformers' plainest code, in f32."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def rows(lengths, seed=0, vocabulary=VOCABULARY):
    """Rows of random `input_ids`."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {"input_ids": torch.randint(vocabulary, (length,), generator=generator).tolist()}
        for length in lengths
    ]


def write_rows(path, some_rows):
    path.write_text(json_lines(some_rows))
    return path
