"""Configs of full size, read by us and by transformers: shapes, defaults, spellings, refusals."""

import json
import subprocess

import models
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}
FP8 = {"quant_method": "fp8"}
FACTORS = {
    "short_factor": [1 + i / 37 for i in range(48)],
    "long_factor": [1 + i * 1.3 for i in range(48)],
}


def config(model_type, **values):
    return {"model_type": model_type, "num_hidden_layers": 7, **values}


CONFIGS = {f"{kind} defaults": {"model_type": kind} for kind, _ in models.ALL_FAMILIES.values()} | {
    "ministral defaults": config("ministral", head_dim=128),  # which transformers cannot derive
    "qwen experts in some layers": config("qwen3_moe", decoder_sparse_step=2, mlp_only_layers=[3]),
    "deepseek as published": config(
        "deepseek_v3",
        max_position_embeddings=163840,
        rope_theta=10000,
        rope_scaling={"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
        | {"beta_fast": 32, "beta_slow": 1, ORIGINAL: 4096},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
    ),
    "deepseek with whole queries": config(
        "deepseek_v3", q_lora_rank=None, attention_bias=True, first_k_dense_replace=1
    ),
    "glm lite by layer": config("glm4_moe_lite", mlp_layer_types=["sparse"] * 5 + ["dense"] * 2),
    "glm lite ignores a key": config("glm4_moe_lite", first_k_dense_replace=3, head_dim=32),
    "olmo3 of version 4": config("olmo3", rope_theta=2e6, rope_scaling=YARN),
    "smollm3 with its list": config("smollm3", no_rope_layers=[0, 1, 1, 0, 0, 1, 1]),
    "first llama": config(
        "llama", architectures=["LLaMAForCausalLM"], pad_token_id=-1, max_sequence_length=2048
    ),
    "theta of version 4": config("llama", rope_theta=1e6, rope_scaling=None),
    "theta of version 5": config("llama", rope_parameters={"rope_theta": 1e6}),
    "theta beside version 5": config(
        "llama", rope_theta=5e5, rope_parameters={"rope_type": "linear", "factor": 3.0}
    ),
    "linear by type": config("llama", rope_scaling={"type": "linear", "factor": 4.0}),
    "llama3": config(
        "llama",
        head_dim=64,
        rope_theta=5e5,
        max_position_embeddings=131072,
        rope_scaling={"rope_type": "llama3", **LLAMA3},
    ),
    "yarn": config("qwen2", rope_theta=1e6, rope_scaling=YARN),
    "yarn without original": config("qwen3", rope_scaling={"type": "yarn", "factor": 2.0}),
    "yarn tuned": config(
        "qwen3",
        rope_parameters=YARN
        | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.7},
    ),
    "yarn with its scale": config("llama", rope_scaling=YARN | {"attention_factor": 0.9}),
    **{
        f"phi3 {kind}": config(
            "phi3", max_position_embeddings=131072, rope_scaling={"type": kind, **FACTORS}
        )
        for kind in ("longrope", "su", "yarn")
    },
    "phi4 mini": config(
        "phi3",
        num_attention_heads=24,
        num_key_value_heads=8,
        partial_rotary_factor=0.75,
        max_position_embeddings=131072,
        sliding_window=262144,
        tie_word_embeddings=True,
        rope_scaling={"type": "longrope", **FACTORS},
        **{ORIGINAL: 2048},
    ),
    "mistral without window": config("mistral", sliding_window=None, head_dim=None),
    "mistral with layer types": config(
        "mistral", head_dim=128, layer_types=[models.FULL] + [models.SLIDING] * 6
    ),
    "qwen window unused": config("qwen2", sliding_window=99, max_window_layers=2),
    "qwen window used": config(
        "qwen3", use_sliding_window=True, max_window_layers=2, attention_bias=True
    ),
    "qwen null key heads": config("qwen2", num_attention_heads=16, num_key_value_heads=None),
    "gemma of version 4": config(
        "gemma3_text",
        sliding_window_pattern=3,
        sliding_window=512,
        rope_theta=2e6,
        rope_local_base_freq=3e4,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        query_pre_attn_scalar=168,
        pad_token_id=None,
    ),
    "gpt-oss of version 4": config(
        "gpt_oss", rope_theta=1e5, rope_scaling=YARN, experts_per_token=4
    ),
    "gemma4 like e2b": config(
        "gemma4_text",
        layer_types=[models.SLIDING, models.FULL] * 3 + [models.SLIDING],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        num_global_key_value_heads=2,  # which counts only where keys are values
    ),
    "gemma4 like 26b": config(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        global_head_dim=384,
        num_global_key_value_heads=2,
        use_bidirectional_attention="vision",
        enable_moe_block=True,
        num_experts=9,
        top_k_experts=2,
        moe_intermediate_size=704,
    ),
    "gemma4 by layer": config(
        "gemma4_text",
        per_layer_config={key: {"head_dim": 128, "num_key_value_heads": 1} for key in ("05", "6")},
        rope_parameters={
            models.SLIDING: {"rope_type": "linear", "rope_theta": 3e4, "factor": 2.0},
            models.FULL: {"rope_type": "proportional", "rope_theta": 2e6, "factor": 8.0}
            | {"partial_rotary_factor": 0.3},
        },
    ),
    "gemma4 with layers alike": config("gemma4_text", per_layer_config={}),
    "qwen4 with n-grams": config("qwen4_moe_text", ple_layer_ids=[5, 2, 2], eos_token_id=7),
    "qwen4 by an older name": config(
        "qwen4_moe_text", layer_types=["qwen_sparse_attention"] * 2 + [models.LINEAR] * 5
    ),
    "gemma with vision": {"model_type": "gemma3", "text_config": config("gemma3_text")},
    "gpt2 by common names": config(
        "gpt2", hidden_size=320, num_attention_heads=5, max_position_embeddings=77, n_inner=99
    ),
    "gpt2 scaled by depth": config(
        "gpt2", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True
    ),
    "bloom 176b": config("bloom", n_embed=14336, num_attention_heads=112),
    "opt 350m": config("opt", do_layer_norm_before=False, word_embed_proj_dim=512),
    "opt bare": config(
        "opt", enable_bias=False, _remove_final_layer_norm=True, tie_word_embeddings=False
    ),
}


@pytest.fixture
def read(build, tmp_path):
    def run(values, refused=False):
        (tmp_path / "config.json").write_text(json.dumps(values))
        command = [build / "tests" / "drive_architecture", tmp_path / "config.json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == refused, done.stderr
        return done.stderr if refused else json.loads(done.stdout)

    return run


def assert_last_bits(ours, theirs):
    """Two libraries' powf may differ in the last bit, and a few roundings follow it."""
    torch.testing.assert_close(torch.tensor(ours), theirs, rtol=4e-7, atol=0)


def stored_buffers(model):
    stored = model.state_dict()
    buffers = model.named_buffers()
    return [(name, each) for name, each in buffers if name in stored and each.is_floating_point()]


def check_rotary(layer, config, rotary, layer_type):
    prefix = f"{layer_type}_" if isinstance(rotary.rope_type, dict) else ""
    frequencies = getattr(rotary, prefix + "inv_freq")
    assert_last_bits(layer["short"], frequencies)
    if rotary.rope_type == "longrope":
        frequencies = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=10**6)[0]
    assert_last_bits(layer["long"], frequencies)
    assert layer["rotary_scale"] == pytest.approx(getattr(rotary, prefix + "attention_scaling"))


@pytest.mark.parametrize("name", CONFIGS)
def test_config_means_what_it_means_to_transformers(read, tmp_path, name):
    ours = read(CONFIGS[name])
    config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    assert ours["parameters"] == {
        name: {"shape": list(parameter.shape), "decayed": name in decayed}
        for name, parameter in [*model.named_parameters(), *stored_buffers(model)]
    }
    padding_id = model.get_input_embeddings().padding_idx
    assert ours["padding_id"] == (-1 if padding_id is None else padding_id)
    norm = next(
        module
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and "_a_layernorm" not in name  # whose epsilon is fixed
    )
    assert ours["epsilon"] == pytest.approx(getattr(norm, "eps", 0) or norm.variance_epsilon)

    attentions = [module for module in model.modules() if "Attention" in type(module).__name__]
    rotary = getattr(model.base_model, "rotary_emb", None)
    for index, (layer, attention) in enumerate(zip(ours["layers"], attentions, strict=True)):
        layer_type = config.layer_types[index] if hasattr(config, "layer_types") else models.SLIDING
        window = getattr(config, "sliding_window", None) if layer_type == models.SLIDING else None
        assert layer["window"] == (window or 0)
        scale = getattr(attention, "scaling", None) or attention.inv_norm_factor
        assert layer["scale"] == pytest.approx(scale)
        assert ("short" in layer) == bool(rotary and getattr(attention, "use_rope", True))
        if "short" in layer:
            check_rotary(layer, config, type(rotary)(config), layer_type)
        if config.model_type == "bloom":
            slopes = build_alibi_tensor(torch.ones(1, 2), config.n_head, torch.float32)[:, 0, 1]
            assert_last_bits(layer["slopes"], slopes)


@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("gpt2 defaults", 1024),
        ("opt defaults", 2048),
        ("linear by type", 4 * 2048),
        ("llama3", 131072),
        ("yarn", 4 * 32768),
        ("phi4 mini", 131072),
        ("gemma of version 4", 131072),
    ],
)
def test_context_counts_scaling_once(read, name, context):
    assert read(CONFIGS[name])["context"] == context


def test_weight_type_is_found_in_every_spelling(read):
    assert read(config("llama"))["dtype"] == "f32"
    assert read(config("llama", torch_dtype="float16"))["dtype"] == "f16"
    assert read(config("llama", dtype="bfloat16"))["dtype"] == "bf16"
    assert read(config("gemma3", torch_dtype="bfloat16", text_config={}))["dtype"] == "bf16"


def test_default_never_replaces_a_value_spelled_another_way(read):
    mixed = config("qwen2", rope_parameters={"rope_theta": 1e6}, rope_scaling=YARN)
    assert read(mixed) == read(CONFIGS["yarn"])
    longrope = {"rope_type": "longrope", **FACTORS}
    nested = config("phi3", rope_parameters=longrope | {ORIGINAL: 1000})
    assert read(nested) == read(config("phi3", rope_parameters=longrope, **{ORIGINAL: 1000}))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "model_type is not set"),
        (config("mamba"), 'model_type is "mamba": run this one through overspill.torch'),
        (config("mixtral", num_experts_per_tok=9), "num_experts_per_tok is 9: there are only 8"),
        (
            config("mixtral", router_jitter_noise=0.1),
            "router_jitter_noise is 0.1: Overspill has no",
        ),
        (config("olmoe", clip_qkv=8), "clip_qkv is 8: Overspill has no clipping"),
        (config("glm4_moe", n_group=3), "n_group is 3: 128 experts do not make 3 equal groups"),
        (config("glm4_moe", n_group=64, topk_group=3), "topk_group is 3: a token cannot have"),
        (config("deepseek_v3", quantization_config=FP8 | {"expert_dtype": "fp4"}), '"fp4"'),
        (config("qwen3", quantization_config=FP8 | {"weight_block_size": [1, 32]}), "multiple of"),
        (config("deepseek_v3", num_key_value_heads=8), "a key for each of the 128 heads"),
        (config("deepseek_v3", qk_rope_head_dim=7), "qk_rope_head_dim is 7: an odd number"),
        (config("deepseek_v3", qk_rope_head_dim=400), "heads of at most 512 columns"),
        (config("deepseek_v3", qk_rope_head_dim=8, head_dim=64), "head_dim is 64: in this"),
        (config("deepseek_v3", kv_lora_rank=961), "kv_lora_rank is 961"),
        (config("deepseek_v3", scoring_func="softmax"), "it can only be sigmoid"),
        (config("deepseek_v3", moe_layer_freq=2), "moe_layer_freq is 2"),
        (config("glm4_moe_lite", mlp_layer_types=[None] * 7), "neither dense nor sparse"),
        (config("llama", hidden_size="4096"), 'hidden_size is "4096": it must be a whole number'),
        (config("llama", hidden_size=10**12), "hidden_size is 1000000000000"),
        (config("llama", num_hidden_layers=10**6), "from 1 to 1024"),
        (config("llama", num_attention_heads=0), "num_attention_heads is 0"),
        (config("llama", num_attention_heads=2), "heads of 2048 columns"),
        (config("llama", num_key_value_heads=5), "5 key heads do not divide 32"),
        (config("llama", head_dim=7), "cannot turn in pairs"),
        (config("llama", rms_norm_eps=float("nan")), "rms_norm_eps is NaN"),
        (config("llama", mlp_bias=1), "mlp_bias is 1: it must be true or false"),
        (config("llama", hidden_act="relu2"), 'hidden_act is "relu2"'),
        (config("llama", rope_scaling={"type": "dynamic"}), 'rope_scaling.type is "dynamic"'),
        (config("llama", rope_scaling={"type": "linear"}), "rope_scaling.factor is not set"),
        (config("llama", rope_scaling={"factor": 2}), "rope_scaling.rope_type is not set"),
        (config("llama", rope_scaling="linear"), "it must be an object"),
        (config("llama", partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        (config("llama", quantization_config={"quant_method": "awq"}), "use the original model"),
        (config("llama", is_causal=False), "is_causal is false"),
        (config("phi3", rope_scaling={"type": "su", "short_factor": [1]}), "must have 48 items"),
        (config("qwen2", layer_types=["linear_attention"] * 7), "layer 0 is linear_attention"),
        (config("qwen3_5_text", layer_types=["indexed_attention"] * 7), "nor full_attention"),
        (config("qwen2", layer_types=[models.SLIDING] * 7), "needs a sliding_window"),
        (config("qwen2", layer_types=[models.FULL]), "must have 7 items"),
        (config("gemma3_text", final_logit_softcapping=30.0), "no soft-capping"),
        (config("gemma3_text", rope_parameters={"rope_theta": 9.0}), "under full_attention"),
        (config("gemma3", text_config={"head_dim": []}), "text_config.head_dim is"),
        (config("llama", per_layer_config={"1": {"head_dim": 8}}), "no settings for single"),
        (config("gemma2", attn_logit_softcapping=0), "attn_logit_softcapping is 0"),
        (config("gemma4_text", per_layer_config={"7": {}}), "the layers are 0 to 6"),
        (config("gemma4_text", per_layer_config={"1": {"skip": ["mlp"]}}), "lets only head_dim"),
        (config("gemma4_text", per_layer_config={"1": {"head_dim": 8}}), "layer 1 differs"),
        (config("gemma4_text", num_kv_shared_layers=2), "no full layer is left"),
        (config("gemma4_text", enable_moe_block=True), "num_experts is not set"),
        (config("gemma4_text", vocab_size_per_layer_input=9), "262144 tokens needs a row"),
        (config("gemma4_text", use_bidirectional_attention="all"), "no bidirectional"),
        (config("gpt2", n_head=7), "7 heads do not divide a width of 768"),
        (config("gpt2", add_cross_attention=True), "no cross-attention"),
        (config("gpt2", resid_pdrop=1.5), "resid_pdrop is 1.5"),
        (config("opt", layerdrop=0.1), "set it to 0"),
        (config("opt", layer_norm_elementwise_affine=False), "norms without weights"),
        (config("bloom", apply_residual_connection_post_layernorm=True), "normalized residuals"),
    ],
)
def test_refusal_names_the_key(read, values, words):
    assert words in read(values, refused=True)
